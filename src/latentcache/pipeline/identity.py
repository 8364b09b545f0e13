"""Checks whether an encoder is the one that made a cache's streams, by its recipe and canary."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from latentcache._util import text
from latentcache._util.hashing import DigestCache, Hasher, digest
from latentcache._util.types import Json
from latentcache.encoders.base import COUNTS
from latentcache.encoders.canary import Canary, CanaryOutput
from latentcache.encoders.compare import CANARY_TOLERANCE
from latentcache.encoders.kinds import ClipEncoder
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.encoders.recipes import recipe_differences
from latentcache.encoders.settings import Settings, Size
from latentcache.encoders.spec import EncoderLike, EncoderSpec
from latentcache.errors import CacheError, EncoderError, MismatchError
from latentcache.pipeline.plan import Binding, Task
from latentcache.store import parts, tensorfile
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import EncoderEntry, Manifest, Stream
from latentcache.store.shards import RowSpec, tensor_name, variants_of
from latentcache.store.tables import RECORD, RECORD_SPEC

if TYPE_CHECKING:
    import torch


class EncoderVerifier:
    """Compares a loaded encoder with what a cache holds under `name`, and sets up its streams."""

    def __init__(self, folder: CacheDir, name: str, loaded: LoadedEncoder) -> None:
        self.folder, self.name, self.loaded = folder, name, loaded
        self._canary = Canary(loaded)
        self._repeatable_kinds: set[str] = set()
        self._unsaved_canaries: dict[str, CanaryOutput] = {}
        """The canaries that the next binding passes on to be stored, by their digest."""

    def differences(self, manifest: Manifest | None, requested: Mapping[str, Stream]) -> list[str]:
        """Say how this encoder differs from the one that has its name. Empty if it does not."""
        if manifest is None or self.name not in manifest.encoders:
            return []
        if found := recipe_differences(manifest.encoders[self.name].recipe, self.loaded.recipe()):
            return found
        own = {n: stream for n, stream in manifest.streams.items() if stream.encoder == self.name}
        # Texts come last, so that their model stays loaded for the work, where they come first.
        for name, stream in sorted(own.items(), key=lambda item: item[1].kind == "texts"):
            current = _as_requested(stream, requested.get(name))
            if found := recipe_differences(self._inputs(stream), self._inputs(current)):
                return found
            try:
                error = self._canary_error(current, stream.canary) if stream.canary else 0.0
            except EncoderError:
                if name not in requested or requested[name].reads == current.reads:
                    raise
                self._run_canary(requested[name])  # This raises if the new labels fail too.
                return ["the canary: the model no longer takes the labels that it took then"]
            if found := _canary_differences(error):
                return found
        return []

    def bind(
        self, base: Manifest | None, requested: Mapping[str, Stream], where: Json, may_replace: bool
    ) -> Binding:
        """Find or make a complete stream for each requested one.

        `where` is the encoder's location, which the manifest records.
        """
        if self.loaded.settings.dtype is None:
            self.loaded.choose_dtype(self._run_canary(next(iter(requested.values()))))
        differences = self.differences(base, requested)
        if differences and not may_replace:
            raise MismatchError(
                f"{self.folder.path} already holds {self.name!r}, made by another recipe. "
                f"What changed:{text.bullets(differences)}\n"
                "Keep both with --as ANOTHER_NAME, or encode everything again with --replace."
            )
        streams = {}
        for name, wanted in requested.items():
            old = base.streams.get(name) if base else None
            streams[name] = old if old and not differences else self._new_stream(name, wanted, old)
            if old and old.lineage == streams[name].lineage:  # A new recipe may not affect it.
                streams[name] = _as_requested(old, wanted)
        canaries, self._unsaved_canaries = list(self._unsaved_canaries.values()), {}
        entry = EncoderEntry(recipe=self.loaded.recipe(), hint=where)
        return Binding(self.name, entry, streams, differences, canaries)

    def differences_from(self, recipe: Json, streams: Iterable[Stream]) -> list[str]:
        """Say how this encoder differs from the one that was bound, perhaps by another worker."""
        self.loaded.settings = replace(self.loaded.settings, dtype=recipe["dtype"])
        if found := recipe_differences(recipe, self.loaded.recipe()):
            return found
        errors = (self._canary_error(stream, stream.canary) for stream in streams if stream.canary)
        return _canary_differences(max(errors, default=0))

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

    def _new_stream(self, name: str, stream: Stream, old: Stream | None) -> Stream:
        """Complete a requested stream with its canary, lineage and tensors."""
        output = self._run_canary(stream)
        if stream.kind not in self._repeatable_kinds:
            self._canary.require_repeatable(stream.kind, stream.frame_size, stream.reads)
            self._repeatable_kinds.add(stream.kind)
        canary = self._earlier_canary(name, stream, old)
        if canary is None:
            canary = Hasher(tensorfile.serialize(output)).hexdigest()
            self._unsaved_canaries[canary] = output
        lineage, tensors = self._lineage(name, stream, canary), self._tensors(stream, output)
        return replace(stream, lineage=lineage, tensors=tensors, canary=canary)

    def _earlier_canary(self, name: str, stream: Stream, old: Stream | None) -> str | None:
        """Return the digest of a stored canary that this recipe made and this encoder reproduces.

        Adopting it gives the stream the same lineage as in that run, whose rows are then reused.
        """
        canaries = {old.lineage: old.canary} if old else {}
        canaries |= {key: owner.canary for key, owner in parts.read_owners(self.folder).items()}
        for lineage, canary in canaries.items():
            if canary and lineage == self._lineage(name, stream, canary):
                with suppress(CacheError):
                    if self._canary_error(stream, canary) <= CANARY_TOLERANCE:
                        self._unsaved_canaries[canary] = self.folder.read_table(canary)
                        return canary
        return None

    def _lineage(self, name: str, stream: Stream, canary: str) -> str:
        size, parent = stream.camera and self._size(stream), filter(None, [stream.parent])
        return digest(name, self.loaded.recipe(stream.kind), size, canary, *parent)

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
        rows = len(next(iter(self._run_canary(task.stream).values())))
        frames = encoder.canary_frames
        if frames == 1:
            return rows * len(task.clips)
        return sum(1 + (len(clip.frames) - 1) * (rows - 1) // (frames - 1) for clip in task.clips)

    def _run_canary(self, stream: Stream) -> CanaryOutput:
        return self._canary.output(stream.kind, stream.frame_size, stream.reads)

    def _canary_error(self, stream: Stream, canary: str) -> float:
        """Return the relative error against the stored canary that has this digest."""
        stored = self.folder.read_table(canary)
        return self._canary.error(stored, stream.kind, stream.frame_size, stream.reads)


def _canary_differences(error: float) -> list[str]:
    how = "in shape" if error == float("inf") else f"by a relative error of {error:.2g}"
    line = (
        f"the canary: its output for fixed input differs {how}, so the encoder's code, a file "
        "that it reads or a library has changed"
    )
    return [line] if error > CANARY_TOLERANCE else []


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
) -> LoadedEncoder:
    """Load the encoder that made the streams of `name`, and check its recipe and canary.

    `encoder` stands in for the one at the recorded location, and `args` override the recorded
    arguments. Code that only the cache names is not run without `trust_code`.
    """
    entry = manifest.encoders[name]
    if encoder is not None:
        spec: EncoderSpec | None = EncoderSpec.parse_with_stored_args(
            entry.hint, folder.path, encoder
        )
    else:
        spec = EncoderSpec.from_location(entry.hint, folder.path, fetch=True)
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
    spec = replace(spec, args={**spec.args, **(args or {})})
    digest_cache = DigestCache(folder.read_note("digests"))
    loaded = LoadedEncoder(spec, Settings.from_recipe(entry.recipe), device, digest_cache)
    if differences := EncoderVerifier(folder, name, loaded).differences(manifest, {}):
        raise MismatchError(
            f"{spec.label} is not the encoder that made {name!r}. What changed:"
            f"{text.bullets(differences)}\nGive the original with --encoder, or encode again "
            "with --replace."
        )
    return loaded
