"""Whether an encoder is the one that made a cache's streams."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from latentcache import text
from latentcache.encoders import canary
from latentcache.encoders.frame import FrameEncoder
from latentcache.encoders.origin import EncoderLike, Origin
from latentcache.encoders.settings import Settings, Size
from latentcache.errors import CacheError, EncoderError, MismatchError
from latentcache.hashing import Hasher, Memo, digest
from latentcache.pipeline.plan import Binding
from latentcache.pipeline.recipes import recipe_differences
from latentcache.store import parts, tensorfile
from latentcache.store.folder import Folder
from latentcache.store.manifest import Encoder, Json, Manifest, Stream
from latentcache.store.shards import RowSpec, tensor_name

if TYPE_CHECKING:
    import torch


class Candidate:
    """A loaded encoder that asks for a name in a cache."""

    def __init__(self, folder: Folder, name: str, encoder: FrameEncoder) -> None:
        self.folder, self.name, self.encoder = folder, name, encoder
        self._answers: dict[Size | None, canary.Answer] = {}
        self._repeatable = False
        self._unsaved: dict[str, canary.Answer] = {}

    def differences(self, manifest: Manifest | None, sizes: Mapping[str, Size]) -> list[str]:
        """How this encoder differs from the one that has the name. Empty if it is the same."""
        if manifest is None or self.name not in manifest.encoders:
            return []
        if found := recipe_differences(manifest.encoders[self.name].recipe, self.encoder.recipe()):
            return found
        for stream in manifest.streams.values():
            if stream.encoder != self.name or not (stream.canary and stream.frame_size):
                continue
            size = sizes.get(stream.input, stream.frame_size)
            if self.encoder.settings.size is None and size != stream.frame_size:
                return [f"the frames of {stream.input}: {stream.frame_size} -> {size}"]
            if (error := self._canary_error(size, stream.canary)) > canary.TOLERANCE:
                how = "in shape" if error == float("inf") else f"by a relative error of {error:.2g}"
                return [
                    f"the canary: its output for fixed frames differs {how}, so the encoder's "
                    "code, a file that it reads or a library has changed"
                ]
        return []

    def bind(
        self, base: Manifest | None, sizes: Mapping[str, Size], hint: Json, *, may_replace: bool
    ) -> Binding:
        """Find or make a stream for each camera, given the size of its frames."""
        self.encoder.choose_dtype(self._answer(next(iter(sizes.values()))))
        differences = self.differences(base, sizes)
        if differences and not may_replace:
            raise MismatchError(
                f"{self.folder.path} already holds {self.name!r}, made by another recipe. "
                f"What changed:{text.bullets(differences)}\n"
                "Keep both with --as ANOTHER_NAME, or encode everything again with --replace."
            )
        published = base.streams if base and not differences else {}
        streams = {}
        for camera, size in sizes.items():
            name = f"{self.name}/{camera}"
            stream = published.get(name) or self._new_stream(name, camera, size)
            streams[name] = replace(stream, frame_size=size)
        entry = Encoder(recipe=self.encoder.recipe(), hint=hint)
        return Binding(name=self.name, encoder=entry, streams=streams, differences=differences)

    def save_canaries(self) -> None:
        while self._unsaved:
            self.folder.write_table(self._unsaved.popitem()[1])

    def _new_stream(self, name: str, camera: str, size: Size) -> Stream:
        answer, settings = self._answer(size), self.encoder.settings
        if not self._repeatable:
            canary.require_repeatable(self.encoder, size, answer)
            self._repeatable = True

        def lineage(table: str) -> str:
            return digest(name, self.encoder.recipe(), settings.size or size, table)

        # An interrupted run's parts are ours if it had this recipe and its canary agrees.
        table = None
        for found, label in parts.read_labels(self.folder).items():
            if label.canary and found == lineage(label.canary):
                with suppress(CacheError):
                    if self._canary_error(size, label.canary) <= canary.TOLERANCE:
                        table = label.canary
                        self._unsaved[table] = self.folder.read_table(table)
                        break
        if table is None:
            table = Hasher(tensorfile.serialize(answer)).hexdigest()
            self._unsaved[table] = answer
        tensors = {
            tensor_name(output): RowSpec(
                str(settings.dtype) if rows.dtype.kind == "f" else rows.dtype.name, rows.shape[1:]
            )
            for output, rows in answer.items()
        }
        return Stream(
            encoder=self.name, input=camera, lineage=lineage(table), tensors=tensors, canary=table
        )

    def _answer(self, frame_size: Size) -> canary.Answer:
        key = None if self.encoder.settings.size else frame_size
        if key not in self._answers:
            self._answers[key] = canary.ask(self.encoder, frame_size)
        return self._answers[key]

    def _canary_error(self, frame_size: Size, table: str) -> float:
        return canary.relative_error(self._answer(frame_size), self.folder.read_table(table))


def restore_encoder(
    folder: Folder,
    manifest: Manifest,
    name: str,
    *,
    encoder: EncoderLike | None,
    args: Json | None,
    device: "str | torch.device",
    trust_code: bool,
) -> FrameEncoder:
    """Load the encoder that made a name's streams, and prove that it is the same."""
    entry = manifest.encoders[name]
    if encoder is not None:
        origin: Origin | None = Origin.like(entry.hint, folder.path, encoder)
    else:
        origin = Origin.from_hint(entry.hint, folder.path, fetch=True)
    if origin is None:
        raise EncoderError(
            f"The encoder of {name!r} was a Python object, or is no longer where it was. "
            "Give it with --encoder (in Python, encoder=)."
        )
    if origin.factory and encoder is None and not trust_code:
        raise EncoderError(
            f"The cache says that {name!r} was made by the code in {origin.label}. To run that "
            "code, pass --trust-code (in Python, trust_code=True), or name it with --encoder."
        )
    origin = replace(origin, args={**origin.args, **(args or {})})
    memo = Memo(folder.read_note("digests"))
    loaded = FrameEncoder(origin, Settings.from_recipe(entry.recipe), device, memo)
    if differences := Candidate(folder, name, loaded).differences(manifest, {}):
        raise MismatchError(
            f"{origin.label} is not the encoder that made {name!r}. What changed:"
            f"{text.bullets(differences)}\nGive the original with --encoder, or encode again "
            "with --replace."
        )
    return loaded
