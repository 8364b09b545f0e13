"""The streams that an `encode` command asks for, as far as they are known without its model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from latentcache._util import text
from latentcache._util.kinds import Kind, Parent, Reads, StreamKind
from latentcache.encoders.defaults import fill_defaults
from latentcache.encoders.settings import Settings, Size
from latentcache.encoders.spec import EncoderSpec
from latentcache.errors import NotFoundError, SourceError, UsageError, warn
from latentcache.sources import Source
from latentcache.sources.names import resolve_camera
from latentcache.store.manifest import Manifest, Stream

_TEXT_INPUT = "task"


@dataclass(frozen=True, kw_only=True)
class Request:
    name: str
    spec: EncoderSpec
    given: Settings
    kind: Kind | None
    cameras: Sequence[str] | None
    sizes: Mapping[str, Size]
    """Of the cameras that have their own."""
    fps: float | None

    def settings(self, source: Source, base: Manifest | None) -> Settings:
        """Fill the open choices, some of which depend on the source."""
        settings = replace(self.given, kind=self._kind(source))
        if self.sizes and settings.kind != "clips":
            raise UsageError("Only clips take a size for each camera. Give --size one size.")
        if self.fps is not None:
            settings = replace(settings, stride=_stride(source, self.fps, settings))
        settings = fill_defaults(settings, self.spec, resized=bool(self.sizes))
        if settings.kind != "rows":
            return settings
        if not settings.parent:
            raise UsageError("A head is given the rows of a cached key. Name it with --parent.")
        return replace(settings, parent=self._parent(settings.parent, base)[0])

    def requested(self, source: Source, base: Manifest | None, s: Settings) -> dict[str, Stream]:
        """By name, with texts last. They still lack their lineage and tensors."""
        if self.cameras and s.kind in ("rows", "texts"):
            raise UsageError(f"--cameras does not apply to an encoder of {s.kind}. Leave it out.")
        requested = []
        if s.parent:
            requested.append(self._head(s.parent, base))
        elif s.kind != "texts" and s.kind != "rows":
            sizes = {_camera(source, name): size for name, size in self.sizes.items()}
            for camera in self._cameras(source):
                requested.append(self._draft(s.kind, camera, self._reads(s, sizes.get(camera))))
        if s.kind == "texts" or s.max_tokens:
            requested.append(self._draft("texts", _TEXT_INPUT, {}))
        return {f"{self.name}/{draft.input}": draft for draft in requested}

    def _kind(self, source: Source) -> Kind:
        checkpoint, labelled = self.spec.checkpoint, source.unit == "sample"
        usual: Kind = "samples" if labelled else "frames"
        usual = self.spec.family.kinds[0] if checkpoint else usual
        kind = self.kind or ("rows" if self.given.parent else usual)
        if kind != "rows" and labelled != (kind == "samples"):
            remedy = "a vision-language model, or your own" if labelled else "a label file"
            raise UsageError(
                f"{source.path} holds {source.unit}s, which an encoder of {kind} cannot take. "
                f"Name {remedy}."
            )
        return kind

    def _draft(self, kind: StreamKind, input: str, reads: Reads) -> Stream:
        return Stream(
            kind=kind, encoder=self.name, input=input, reads=reads, lineage="", tensors={}
        )

    def _reads(self, s: Settings, own_size: Size | None) -> Reads:
        reads = {
            "stride": s.stride,
            "window": s.clip_frames,
            "step": self.spec.geometry.frames,
            "size": list(own_size) if own_size and own_size != s.size else None,
            "prompt": s.prompt,
        }
        return cast(Reads, {name: value for name, value in reads.items() if value is not None})

    def _head(self, key: str, base: Manifest | None) -> Stream:
        """It follows its parent's input, so whatever outdates the one outdates the other."""
        _, name, parent, tensor = self._parent(key, base)
        reads: Reads = parent.reads | {"row": list(parent.tensors[tensor].shape)}
        link: Parent = {
            "stream": name,
            "tensor": tensor,
            "lineages": parent.ancestors | {name: parent.lineage},
        }
        return replace(self._draft(parent.kind, parent.input, reads), parent=link)

    def _parent(self, key: str, base: Manifest | None) -> tuple[str, str, Stream, str]:
        """The full key, its stream's name, that stream, and the tensor."""
        known = {
            full: (full, name, stream, tensor)
            for name, stream in (base.streams if base else {}).items()
            if stream.encoder and stream.kind in ("frames", "samples")
            if not any(each.startswith(f"{self.name}/") for each in (name, *stream.ancestors))
            for full, tensor in stream.keys(name).items()
        }
        if not known:
            raise NotFoundError(
                "--parent names another encoder's latents of frames or samples, and the cache has "
                "none. Encode those first, and give the head a name of its own with --as."
            )
        own = [full for full in known if full.partition("/")[0] == key]
        if len(own) > 1:
            raise NotFoundError(
                f"The parent {key!r} is ambiguous. Use one of: {text.listing(own)}."
            )
        return known[own[0] if own else text.resolve(key, known, "parent")]

    def _cameras(self, source: Source) -> list[str]:
        chosen = [_camera(source, name) for name in self.cameras or source.cameras]
        refused = (
            [name for name in chosen if name in source.left_out] if chosen else source.left_out
        )
        if refused or not chosen:
            reasons = text.bullets(f"{name}: {source.left_out[name]}" for name in refused)
            others = f", or choose among: {text.listing(source.cameras)}" if source.cameras else ""
            raise SourceError(
                f"{source.path} has no frames to encode{' for' if refused else '.'}{reasons}\n"
                f"Fetch the dataset's RGB frames{others}."
            )
        return sorted(set(chosen))


def _camera(source: Source, name: str) -> str:
    return resolve_camera(name, [*source.cameras, *source.left_out])


def _stride(source: Source, fps: float, settings: Settings) -> int:
    if settings.kind != "clips" or settings.stride:
        raise UsageError("--fps chooses the stride of clips. Give it for clips, without --stride.")
    if source.fps is None:
        raise UsageError(f"{source.path} states no frame rate. Give --stride in place of --fps.")
    if not (isinstance(fps, int | float) and 0 < fps <= source.fps * 1.01):
        raise UsageError(f"fps cannot be {fps!r}. Give a rate up to the source's {source.fps:g}.")
    stride = round(source.fps / fps)
    if not math.isclose(source.fps / stride, fps, rel_tol=0.01):
        warn(
            f"No even stride gives {fps:g} fps from {source.fps:g}. Using stride {stride}, which "
            f"gives {source.fps / stride:g} fps."
        )
    return stride
