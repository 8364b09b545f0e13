"""Whether an encoder is the one that made a cache's streams."""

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
from latentcache.pipeline.plan import Binding
from latentcache.pipeline.tasks import Task
from latentcache.store import parts, tensorfile
from latentcache.store.clips import RECORD, RECORD_SPEC
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import EncoderEntry, Manifest, Stream
from latentcache.store.shards import RowSpec, tensor_name, variants_of

if TYPE_CHECKING:
    import torch


class EncoderVerifier:
    """A loaded encoder that asks for a name in a cache."""

    def __init__(self, folder: CacheDir, name: str, loaded: LoadedEncoder) -> None:
        self.folder, self.name, self.loaded = folder, name, loaded
        self._canary = Canary(loaded)
        self._repeatable: set[str] = set()
        self._unsaved: dict[str, CanaryOutput] = {}

    def differences(self, manifest: Manifest | None, requested: Mapping[str, Stream]) -> list[str]:
        """How this encoder differs from the one that has the name. Empty if it is the same."""
        if manifest is None or self.name not in manifest.encoders:
            return []
        if found := recipe_differences(manifest.encoders[self.name].recipe, self.loaded.recipe()):
            return found
        own = {n: stream for n, stream in manifest.streams.items() if stream.encoder == self.name}
        for name, stream in sorted(own.items(), key=lambda item: item[1].kind == "texts"):
            asked = _as_asked(stream, requested.get(name))
            if found := recipe_differences(self._intake(stream), self._intake(asked)):
                return found
            try:
                error = self._error(asked, stream.canary) if stream.canary else 0.0
            except EncoderError:
                if name not in requested or requested[name].reads == asked.reads:
                    raise
                self._answer(requested[name])
                return ["the canary: the model no longer takes the labels that it took then"]
            if found := _canary_differences(error):
                return found
        return []

    def bind(
        self,
        base: Manifest | None,
        requested: Mapping[str, Stream],
        hint: Json,
        *,
        may_replace: bool,
    ) -> Binding:
        """Find or make a stream for each draft."""
        if self.loaded.settings.dtype is None:
            self.loaded.choose_dtype(self._answer(next(iter(requested.values()))))
        differences = self.differences(base, requested)
        if differences and not may_replace:
            raise MismatchError(
                f"{self.folder.path} already holds {self.name!r}, made by another recipe. "
                f"What changed:{text.bullets(differences)}\n"
                "Keep both with --as ANOTHER_NAME, or encode everything again with --replace."
            )
        published, streams = base.streams if base else {}, {}
        for name, draft in requested.items():
            old = published.get(name)
            stream = old if old and not differences else self._new(name, draft, old)
            # A new recipe need not touch every stream.
            streams[name] = (
                _as_asked(old, draft) if old and old.lineage == stream.lineage else stream
            )
        return Binding(
            name=self.name,
            encoder=EncoderEntry(recipe=self.loaded.recipe(), hint=hint),
            streams=streams,
            differences=differences,
            canaries=[self._unsaved.pop(table) for table in list(self._unsaved)],
        )

    def differences_from(self, recipe: Json, streams: Iterable[Stream]) -> list[str]:
        """How it differs from the encoder that a job has bound, which may be in another process."""
        self.loaded.settings = replace(self.loaded.settings, dtype=recipe["dtype"])
        if found := recipe_differences(recipe, self.loaded.recipe()):
            return found
        errors = (self._error(stream, stream.canary) for stream in streams if stream.canary)
        return _canary_differences(max(errors, default=0))

    def _intake(self, stream: Stream) -> Json:
        """What shapes one stream's rows, besides the recipe that all share."""
        size = self._size(stream)
        return {
            f"the frames of {stream.input}": size and "x".join(map(str, size)),
            "the parent": stream.ancestors or None,
        }

    def _size(self, stream: Stream) -> Size | None:
        """Of the frames that the encoder gets."""
        return self.loaded.settings.size_for(stream.reads) or stream.frame_size

    def _new(self, name: str, draft: Stream, old: Stream | None) -> Stream:
        answer = self._answer(draft)
        if draft.kind not in self._repeatable:
            self._canary.require_repeatable(draft.kind, draft.frame_size, draft.reads)
            self._repeatable.add(draft.kind)

        def lineage(table: str) -> str:
            size = draft.camera and self._size(draft)
            recipe = self.loaded.recipe(draft.kind)
            return digest(name, recipe, size, table, *filter(None, [draft.parent]))

        # An earlier run's rows are ours if it had this recipe and its canary agrees.
        known = {found: label.canary for found, label in parts.read_labels(self.folder).items()}
        table = None
        for found, earlier in (({old.lineage: old.canary} if old else {}) | known).items():
            if earlier and found == lineage(earlier):
                with suppress(CacheError):
                    if self._error(draft, earlier) <= CANARY_TOLERANCE:
                        table = earlier
                        self._unsaved[table] = self.folder.read_table(table)
                        break
        if table is None:
            table = Hasher(tensorfile.serialize(answer)).hexdigest()
            self._unsaved[table] = answer
        stored = str(self.loaded.settings.dtype)
        tensors = {
            tensor_name(output): RowSpec(
                stored if rows.dtype.kind == "f" else rows.dtype.name, rows.shape[1:]
            )
            for output, rows in answer.items()
            if output != COUNTS
        }
        if count := self.loaded.settings.variants:
            tensors |= {
                variants_of(n): RowSpec(s.dtype, (count, *s.shape)) for n, s in tensors.items()
            }
        tensors |= {RECORD: RECORD_SPEC} if draft.kind == "clips" else {}
        return replace(draft, lineage=lineage(table), tensors=tensors, canary=table)

    def count_rows(self, task: Task) -> int:
        """Exact for the built-in models. For the user's own clips, a guess from the canary's."""
        if task.stream.kind == "texts":
            return self.loaded.text_encoder().count_rows(task.text)
        if not (task.cuts and isinstance(encoder := self.loaded.encoder("clips"), ClipEncoder)):
            return task.items
        rows, frames = len(next(iter(self._answer(task.stream).values()))), encoder.canary_frames
        if frames == 1:
            return rows * len(task.cuts)
        return sum(1 + (len(cut.frames) - 1) * (rows - 1) // (frames - 1) for cut in task.cuts)

    def _answer(self, stream: Stream) -> CanaryOutput:
        return self._canary.output(stream.kind, stream.frame_size, stream.reads)

    def _error(self, stream: Stream, table: str) -> float:
        stored = self.folder.read_table(table)
        return self._canary.error(stored, stream.kind, stream.frame_size, stream.reads)


def _canary_differences(error: float) -> list[str]:
    how = "in shape" if error == float("inf") else f"by a relative error of {error:.2g}"
    line = (
        f"the canary: its output for fixed input differs {how}, so the encoder's code, a file "
        "that it reads or a library has changed"
    )
    return [line] if error > CANARY_TOLERANCE else []


def _as_asked(published: Stream, draft: Stream | None) -> Stream:
    """A stream as a command sees it now. Samples keep the example that their canary imitates."""
    if draft is None or "example" in draft.reads:
        return published
    return replace(published, frame_size=draft.frame_size, reads=draft.reads, parent=draft.parent)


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
    """Load the encoder that made a name's streams, and prove that it is the same."""
    entry = manifest.encoders[name]
    if encoder is not None:
        spec: EncoderSpec | None = EncoderSpec.like(entry.hint, folder.path, encoder)
    else:
        spec = EncoderSpec.from_location(entry.hint, folder.path, fetch=True)
    if spec is None:
        raise EncoderError(
            f"The encoder of {name!r} was a Python object, or is no longer where it was. "
            "Give it with --encoder (in Python, encoder=)."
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
