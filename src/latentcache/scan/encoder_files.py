"""Compares an encoder's files, such as its weights, with its recipe. No model is loaded.

A note for each encoder holds the digests of its files, so that untouched weights are not read. It
also holds a digest of a sample of each large file, by which a copy is recognised in milliseconds.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from latentcache._util.hashing import DigestCache, Hasher, digest, file_digest, file_states
from latentcache._util.types import Json
from latentcache.encoders import families
from latentcache.encoders.recipes import recipe_differences
from latentcache.encoders.spec import EncoderSpec
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import EncoderEntry

_MOST_BYTES_TO_READ = 512 << 20
_PIECES, _PIECE_BYTES = 256, 4096
_SMALL_FILE = _PIECES * _PIECE_BYTES


def encoder_changes(spec: EncoderSpec, recipe: Json, digests: DigestCache) -> list[str]:
    """Return a line for each difference between an encoder's files and a recipe."""
    recipe = spec.respell(recipe, digests)
    current = spec.identity(recipe.get("kind", "frames"), digests)
    return recipe_differences({key: recipe.get(key) for key in current}, current)


def known_digests(folder: CacheDir, name: str) -> Json:
    """Return the saved digests of an encoder's files. The scan's large note is the last resort."""
    note = folder.read_note(_note_name(name))
    return dict(note["digests"]) if "digests" in note else folder.read_note("digests")


def record_encoder_files(
    folder: CacheDir, name: str, spec: EncoderSpec, recipe: Json, known: Json
) -> None:
    """Save the note of an encoder's files if they match its recipe. `known` has their digests."""
    digests = _Sampling(known)
    if not encoder_changes(spec, recipe, digests):
        note = {"recipe": digest(recipe), "digests": digests.used, "samples": digests.samples}
        if note != folder.read_note(_note_name(name)):
            folder.write_note(_note_name(name), note)


def quick_encoder_changes(folder: CacheDir, name: str, entry: EncoderEntry) -> list[str]:
    """Return those differences between an encoder's files and its recipe that show quickly.

    Files that are not on this machine are no difference. No plugin is imported.
    """
    spec = EncoderSpec.from_location(entry.hint, folder.path, fetch=False)
    if spec is None or spec.lacks_files(entry.hint):
        return []
    note, recipe = folder.read_note(_note_name(name)), entry.recipe
    samples = note["samples"] if note.get("recipe") == digest(recipe) else {}
    digests = _Estimating(lambda: known_digests(folder, name), samples)
    with suppress(_TooMuchToRead):
        if not spec.checkpoint:
            return encoder_changes(spec, recipe, digests)
        family = families.registered().get(spec.checkpoint.model_type)
        if family and family.module.startswith("latentcache."):
            current = spec.identity(recipe.get("kind", "frames"), digests)
            # A part that is absent, such as Wan's text model, is not on this machine.
            absent = {key: value for key, value in current.items() if not value}
            return encoder_changes(spec, recipe | absent, digests)
        weights = spec.checkpoint.identity(digests)["weights"]
        return recipe_differences({"weights": recipe.get("weights", weights)}, {"weights": weights})
    return []


class _TooMuchToRead(Exception):
    """Only reading all of a large file could tell whether it has changed."""


class _Sampling(DigestCache):
    """Gives exact digests, and collects each large file's digest by that of its sample."""

    def __init__(self, known: Json) -> None:
        super().__init__(known)
        self.samples: dict[str, str] = {}

    def file(self, path: Path) -> str:
        whole = super().file(path)
        if path.stat().st_size > _SMALL_FILE:
            self.samples[_sample_digest(path)] = whole
        return whole


class _Estimating(DigestCache):
    """Reads touched files up to a total size, and judges the remaining ones by their samples."""

    def __init__(self, read_known: Callable[[], Json], samples: dict[str, str]) -> None:
        super().__init__()
        self._read_known, self._samples = read_known, samples
        self._bytes_left = _MOST_BYTES_TO_READ

    def file(self, path: Path) -> str:
        self.known = self.known or self._read_known()
        return self.get_or_compute(file_states([path]), "file", lambda: self._estimate(path))

    def _estimate(self, path: Path) -> str:
        if (size := path.stat().st_size) <= max(self._bytes_left, _SMALL_FILE):
            self._bytes_left -= size
            return file_digest(path)
        if not self._samples:
            raise _TooMuchToRead
        # An unknown sample stands in for the new content's digest, which cannot be the old one.
        sample = _sample_digest(path)
        return self._samples.get(sample, sample)


def _sample_digest(path: Path) -> str:
    """Return a digest of a large file's size, and of evenly spaced pieces from start to end."""
    size = path.stat().st_size
    hasher = Hasher(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for piece in range(_PIECES):
            file.seek(piece * (size - _PIECE_BYTES) // (_PIECES - 1))
            hasher.update(file.read(_PIECE_BYTES))
    return hasher.hexdigest()


def _note_name(name: str) -> str:
    return f"encoder-{digest(name)[:16]}"
