"""Checks whether an encoder is the one that made a cache's streams, by its recipe and canary."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from latentcache._util import text
from latentcache._util.hashing import DigestCache, digest
from latentcache._util.types import Json
from latentcache.encoders.base import COUNTS
from latentcache.encoders.canary import CanaryOutput
from latentcache.encoders.code_files import has_other_code, with_files
from latentcache.encoders.foreign import require_usable_args
from latentcache.encoders.kinds import ClipEncoder
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.encoders.recipes import HELD, has_withheld_args, recipe_differences
from latentcache.encoders.settings import Settings, Size
from latentcache.encoders.spec import EncoderLike, EncoderSpec, describe_encoder
from latentcache.errors import CacheError, EncoderError, MismatchError, SourceError
from latentcache.pipeline import edited_code
from latentcache.pipeline.plan import Binding, Task
from latentcache.pipeline.stored_canaries import StoredCanaries
from latentcache.pipeline.worker.task_loop import run_tasks
from latentcache.scan.freshness import diff_against_source
from latentcache.scan.location import source_path
from latentcache.scan.scanner import SourceChanged
from latentcache.store import parts
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import EncoderEntry, Manifest, Stream
from latentcache.store.shards import RowSpec, tensor_name, variants_of
from latentcache.store.tables import RECORD, RECORD_SPEC

if TYPE_CHECKING:
    import torch


class EncoderVerifier:
    """Compares a loaded encoder with what a cache holds under `name`, and sets up its streams."""

    def __init__(self, folder: CacheDir, name: str, loaded: LoadedEncoder, where: Json) -> None:
        """`where` is the encoder's location, from which its `hint` is made."""
        self.folder, self.name, self.loaded, self.hint = folder, name, loaded, where
        if not loaded.spec.checkpoint:
            self.hint = with_files(where, loaded.code_files, folder.path, loaded.digests)
        self._canaries = StoredCanaries(folder, loaded)
        self._unsaved_canaries: dict[str, CanaryOutput] = {}
        """The canaries that the next binding passes on to be stored, by their digest."""

    def differences(self, manifest: Manifest | None, requested: Mapping[str, Stream]) -> list[str]:
        """Say how this encoder differs from the one that has its name. Empty if it does not."""
        if manifest is None or self.name not in manifest.encoders:
            return []
        entry = manifest.encoders[self.name]
        own = {n: stream for n, stream in manifest.streams.items() if stream.encoder == self.name}
        if found := self._recipe_differences(entry.recipe, own.values()):
            return found
        # Texts come last, so that their model stays loaded for the work, where they come first.
        for name, stream in sorted(own.items(), key=lambda item: item[1].kind == "texts"):
            current = _as_requested(stream, requested.get(name))
            if found := recipe_differences(self._inputs(stream), self._inputs(current)):
                return found
            try:
                if found := self._canary_differences(current, stream.canary, entry.hint):
                    return found
            except EncoderError:
                if name not in requested or requested[name].reads == current.reads:
                    raise
                self._canaries.output(requested[name])  # This raises if the new labels fail too.
                return ["the canary: the model no longer takes the labels that it took then"]
        return []

    def bind(
        self,
        base: Manifest | None,
        requested: Mapping[str, Stream],
        rejected: Mapping[str, list[str]],
        *,
        may_replace: bool,
    ) -> Binding:
        """Find or make a complete stream for each requested one. `rejected` is `CodeCheck`'s."""
        if self.loaded.settings.dtype is None:
            self.loaded.choose_dtype(self._canaries.output(next(iter(requested.values()))))
        own = {n: s for n, s in (base.streams if base else {}).items() if s.encoder == self.name}
        recorded = (base and base.encoders.get(self.name)) or EncoderEntry(recipe={}, hint={})
        of_code = (line for stream in own.values() for line in rejected.get(stream.lineage, ()))
        differences = self.differences(base, requested) or list(dict.fromkeys(of_code))
        if differences and not may_replace:
            raise MismatchError(
                f"{self.folder.path} already holds {self.name!r}, made by another recipe. "
                f"What changed:{text.bullets(differences)}\n"
                "Keep both with --as ANOTHER_NAME, or encode everything again with --replace."
            )
        streams = {}
        for name, wanted in requested.items():
            old = own.get(name)
            keeps = old and not differences
            new = old if old and keeps else self._new_stream(name, wanted, old, recorded, rejected)
            # Even another recipe may leave this stream as it is.
            streams[name] = (
                _as_requested(old, wanted) if old and old.lineage == new.lineage else new
            )
        canaries, self._unsaved_canaries = list(self._unsaved_canaries.values()), {}
        recipe, staying = self.loaded.recipe(), streams if differences else own | streams
        if "runtime" in recorded.recipe and not differences:  # The lineages still cover it.
            recipe["runtime"] = recorded.recipe["runtime"]
        hint = self.hint | self._canaries.record(list(staying.values()), recorded.hint)
        entry = EncoderEntry(recipe=recipe, hint=hint)
        return Binding(self.name, entry, streams, differences, canaries)

    def differences_from(self, bound: EncoderEntry, streams: Iterable[Stream]) -> list[str]:
        """Say how this encoder differs from the one that was bound, perhaps by another worker."""
        self.loaded.settings = replace(self.loaded.settings, dtype=bound.recipe["dtype"])
        self.loaded.observe(bound.hint.get("precision", {}))
        if found := self._recipe_differences(bound.recipe, streams):
            return found
        return next(filter(None, (self._canary_differences(s, s.canary, {}) for s in streams)), [])

    def _recipe_differences(self, stored: Json, streams: Iterable[Stream]) -> list[str]:
        stored = self.loaded.spec.respell(stored, self.loaded.digests)
        found = recipe_differences(stored, self.loaded.recipe())
        if found and all(line.startswith(HELD) for line in found):
            with suppress(EncoderError):  # Only a call shows which of these are weights.
                self._canaries.output(next(iter(streams)))
            return recipe_differences(stored, self.loaded.recipe())
        return found

    def _canary_differences(self, stream: Stream, canary: str | None, recorded: Json) -> list[str]:
        return self._canaries.differences(stream, canary, recorded, self.hint) if canary else []

    def _inputs(self, stream: Stream) -> Json:
        """Describe what affects one stream's rows, besides the recipe that all streams share."""
        size = self._size(stream)
        return {
            f"the frames of {stream.input}": size and "x".join(map(str, size)),
            "the parent": stream.ancestors or None,
        }

    def _size(self, stream: Stream) -> Size | None:
        """Return the size of the frames that the encoder gets."""
        return self.loaded.settings.size_for(stream.reads) or stream.frame_size

    def _new_stream(
        self,
        name: str,
        stream: Stream,
        old: Stream | None,
        recorded: EncoderEntry,
        rejected: Mapping[str, object],
    ) -> Stream:
        """Complete a requested stream with its canary, lineage and tensors.

        If this encoder reproduces a stored canary that this recipe made, the stream adopts it. It
        then has the same lineage as in that run, whose rows are reused.
        """
        self._canaries.require_repeatable(stream)
        output, recipes = self._canaries.output(stream), [self.loaded.recipe(stream.kind)]
        stream = replace(stream, tensors=self._tensors(stream, output))
        # The released spelling leaves out held weights, so it cannot tell whether they changed.
        if recorded.recipe.get(HELD) is None:
            recipes.append(self.loaded.released_recipe(stream.kind, recorded.recipe.get("runtime")))

        def lineage_for(recipe: Json, canary: str) -> str:
            size, parent = stream.camera and self._size(stream), filter(None, [stream.parent])
            lineage = digest(name, recipe, size, canary, *parent)
            # Rejected rows have this recipe and this canary too, and yet must never be found again.
            lineage = digest(lineage, old.lineage) if old and old.lineage in rejected else lineage
            while lineage in rejected:
                lineage = digest(lineage)
            return lineage

        earlier = {old.lineage: old.canary} if old else {}
        earlier |= {key: owner.canary for key, owner in parts.read_owners(self.folder).items()}
        for lineage, canary in earlier.items():
            if canary and any(lineage == lineage_for(recipe, canary) for recipe in recipes):
                with suppress(CacheError):
                    if not self._canary_differences(stream, canary, recorded.hint):
                        self._unsaved_canaries[canary] = self.folder.read_table(canary)
                        return replace(stream, lineage=lineage, canary=canary)
        canary = self._canaries.digest(stream)
        self._unsaved_canaries[canary] = output
        return replace(stream, lineage=lineage_for(recipes[0], canary), canary=canary)

    def _tensors(self, stream: Stream, output: CanaryOutput) -> dict[str, RowSpec]:
        """Return the type and row shape of each tensor that a stream stores."""
        tensors = {}
        for name, rows in output.items():
            if name != COUNTS:
                dtype = self.loaded.settings.dtype if rows.dtype.kind == "f" else rows.dtype.name
                tensors[tensor_name(name)] = RowSpec(str(dtype), rows.shape[1:])
        if variants := self.loaded.settings.variants:
            for name, spec in list(tensors.items()):
                tensors[variants_of(name)] = RowSpec(spec.dtype, (variants, *spec.shape))
        return tensors | {RECORD: RECORD_SPEC} if stream.kind == "clips" else tensors

    def count_rows(self, task: Task) -> int:
        """Return the number of rows that a task will give.

        This is exact for the built-in models. For a user's own encoder of clips, it is extrapolated
        from the rows that the canary gives.
        """
        if task.stream.kind == "texts":
            return self.loaded.text_encoder().count_rows(task.text)
        if not (task.clips and isinstance(encoder := self.loaded.encoder("clips"), ClipEncoder)):
            return task.items
        rows = len(next(iter(self._canaries.output(task.stream).values())))
        frames = encoder.canary_frames
        if frames == 1:
            return rows * len(task.clips)
        return sum(1 + (clip.length - 1) * (rows - 1) // (frames - 1) for clip in task.clips)


def _as_requested(old: Stream, wanted: Stream | None) -> Stream:
    """Return a published stream with the frame size, options and parent that are requested now.

    A stream of labelled samples stays as it is, so as to keep the example that its canary imitates.
    """
    if wanted is None or "example" in wanted.reads:
        return old
    return replace(old, frame_size=wanted.frame_size, reads=wanted.reads, parent=wanted.parent)


def load_verified_encoder(
    folder: CacheDir,
    manifest: Manifest,
    name: str,
    *,
    encoder: EncoderLike | None,
    args: Json | None,
    device: "str | torch.device",
    trust_code: bool,
    source: Path | None = None,
) -> LoadedEncoder:
    """Load the encoder that made the streams of `name`, and check its recipe and canary.

    If its code has changed, some episodes are also encoded again and compared.

    `encoder` stands in for the one at the recorded location, and `args` override the recorded
    arguments. Code that only the cache names is not run without `trust_code`. `source` is the
    dataset's path, if that has moved.
    """
    entry = manifest.encoders[name]
    if encoder is not None:
        spec: EncoderSpec | None = EncoderSpec.parse_with_stored_args(
            entry.hint, folder.path, encoder
        )
    else:
        spec = EncoderSpec.from_location(entry.hint, folder.path, fetch=True, trust_code=trust_code)
    if spec is None and entry.is_foreign:
        may_import = ", or pass --trust-code to import it" if "module" in entry.hint else ""
        raise EncoderError(
            f"The encoder of {name!r} was {describe_encoder(entry.hint)} on another machine. Give "
            f"your own copy with --encoder (in Python, encoder=){may_import}."
        )
    if spec is None:
        raise EncoderError(
            f"The encoder of {name!r} was a Python object, or is no longer where it was. "
            "Give it with --encoder (in Python, encoder=). To encode it all again instead, run "
            f"`latentcache drop CACHE {name}`, and then the command that made it."
        )
    if spec.factory and encoder is None and not trust_code:
        raise EncoderError(
            f"The cache says that {name!r} was made by the code in {spec.label}. To run that "
            "code, pass --trust-code (in Python, trust_code=True), or name it with --encoder."
        )
    if spec.factory and entry.is_foreign:
        require_usable_args(name, entry.hint, args or {}, trust_code)
    spec = replace(spec, args={**spec.args, **(args or {})})
    digest_cache = DigestCache(folder.read_note("digests"))
    where = spec.location(folder.path, digest_cache)
    loaded = LoadedEncoder(spec, Settings.from_recipe(entry.recipe), device, digest_cache)
    verifier = EncoderVerifier(folder, name, loaded, where)
    differences = verifier.differences(manifest, {})
    may_differ = has_other_code(entry.hint, verifier.hint) or has_withheld_args(entry.recipe)
    if may_differ and not differences:
        differences = _row_differences(folder, manifest, name, loaded, source)
    if differences:
        raise MismatchError(
            f"{spec.label} is not the encoder that made {name!r}. What changed:"
            f"{text.bullets(differences)}\nGive the original with --encoder, or encode again "
            "with --replace."
        )
    return loaded


def _row_differences(
    folder: CacheDir, manifest: Manifest, name: str, loaded: LoadedEncoder, source: Path | None
) -> list[str]:
    """Encode some cached episodes again, and say where they differ. Warn if none can be read."""
    streams = {key: stream for key, stream in manifest.streams.items() if stream.encoder == name}
    path = source or source_path(folder, manifest, None)
    with (
        suppress(SourceError, SourceChanged),
        diff_against_source(folder, manifest, path, progress=False) as diff,
    ):
        comparer = edited_code.expect_stored_rows(folder, edited_code.choose_tasks(diff, streams))
        run_tasks(loaded, diff, list(comparer.errors), comparer, progress=False)
        if comparer.errors:
            return edited_code.describe_differences(comparer, loaded.rounding_error, manifest.unit)
    edited_code.warn_not_compared(name)
    return []
