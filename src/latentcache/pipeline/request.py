"""Works out what an `encode` command asks for, as far as that is known without its model."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from latentcache._util import text
from latentcache._util.kinds import Kind, Parent, Reads, StreamKind
from latentcache._util.types import Json
from latentcache.encoders.defaults import fill_defaults
from latentcache.encoders.settings import Settings, Size, parse_sizes, parse_tile, write_sizes
from latentcache.encoders.spec import EncoderLike, EncoderSpec, write_value
from latentcache.errors import NotFoundError, SourceError, UsageError, warn
from latentcache.pipeline.options import EncodeOptions
from latentcache.scan.selection import Selection, parse_cameras
from latentcache.sources import Source
from latentcache.sources.names import resolve_camera
from latentcache.store.manifest import Manifest, Stream

TILE = "tile"
"""The input of the stream that `--tile` makes, with which its key ends."""


@dataclass(frozen=True)
class Request:
    """What one `encode` command asks for: which encoder, under which name, for which episodes."""

    name: str
    """The encoder's name in the cache."""
    spec: EncoderSpec
    selection: Selection
    options: EncodeOptions
    """The user's options, in forms that can be written as flags and sent to a worker."""
    padded: bool = False
    """Whether the clips are a trainer's samples, as `Reads` describes them."""

    @classmethod
    def parse(cls, encoder: EncoderLike, given: EncodeOptions) -> "Request":
        """Read the arguments of `encode`. This downloads a model that is named on the Hub."""
        selection = Selection.parse(given.episodes)
        spec = EncoderSpec.parse(encoder, given.args)
        name = spec.default_name if given.name is None else given.name
        if not re.fullmatch(r"\w[\w.+-]*", name):
            raise UsageError(
                f"An encoder cannot be named {name!r}. Give --as a name of letters, digits, dots, "
                "dashes and underscores."
            )
        episodes = None if given.episodes is None else str(selection)
        options = replace(given, episodes=episodes, cameras=parse_cameras(given.cameras))
        options = replace(options, args=spec.portable_args(), device=str(given.device))
        return cls(name, spec, selection, options)

    def command(self, source: str, source_args: Json) -> list[str | None]:
        """Write the command that asks for the same, without its runtime flags.

        None stands for the cache's path, so that the command stays right if the cache is moved.
        """
        options, cameras = self.options, ",".join(self.options.cameras or ())
        words = ["latentcache", "encode", source, None]
        words += text.flags({"encoder": self.spec.label, "as": self.name, "cameras": cameras})
        for flag, pairs in (("--arg", options.args or {}), ("--source-arg", source_args)):
            for key, value in pairs.items():
                words += [flag, f"{key}={write_value(value)}"]
        as_given = {"kind": options.kind, "size": write_sizes(parse_sizes(options.size))}
        words += text.flags(options.settings().non_default() | as_given)
        return words + options.flags(runtime=False)

    def settings(self, source: Source, base: Manifest | None) -> Settings:
        """Return the encoder's settings with all defaults filled in. Some depend on the source."""
        settings = replace(self.options.settings(), kind=self._kind(source))
        if self._camera_sizes and settings.kind != "clips":
            raise UsageError("Only clips take a size for each camera. Give --size one size.")
        if self.options.fps is not None:
            settings = replace(settings, stride=_stride(source, self.options.fps, settings))
        settings = fill_defaults(settings, self.spec, resized=bool(self._camera_sizes))
        if settings.tile:
            settings = replace(settings, tile=self._tile(source, settings))
        if settings.kind != "rows":
            return settings
        if not settings.parent:
            raise UsageError("A head is given the rows of a cached key. Name it with --parent.")
        full_key, *_ = self._find_parent(settings.parent, base)
        return replace(settings, parent=full_key)

    def streams(self, source: Source, base: Manifest | None, chosen: Settings) -> dict[str, Stream]:
        """Return the streams to fill by name, with texts last. `chosen` is from `settings`.

        Their lineage and tensors are still empty, because only the loaded model can tell those.
        """
        kind = chosen.kind
        if self.options.cameras and kind in ("rows", "texts"):
            raise UsageError(f"--cameras does not apply to an encoder of {kind}. Leave it out.")
        streams = []
        if chosen.parent:
            streams.append(self._head_stream(chosen.parent, base))
        elif chosen.tile and kind != "rows":
            reads: Reads = self._reads(chosen, None) | {"tile": parse_tile(chosen.tile)}
            streams.append(self._stream(kind, TILE, reads))
        elif kind != "texts" and kind != "rows":
            sizes = {_camera(source, name): size for name, size in self._camera_sizes.items()}
            for camera in sorted(set(_usable_cameras(source, self.options.cameras))):
                streams.append(self._stream(kind, camera, self._reads(chosen, sizes.get(camera))))
        if kind == "texts" or chosen.max_tokens:
            streams.append(self._stream("texts", "task", {}))
        return {f"{self.name}/{stream.input}": stream for stream in streams}

    @property
    def _camera_sizes(self) -> dict[str, Size]:
        """The sizes of the cameras that were given one of their own."""
        return {camera: size for camera, size in parse_sizes(self.options.size).items() if camera}

    def _kind(self, source: Source) -> Kind:
        is_labelled = source.unit == "sample"
        usual: Kind = "samples" if is_labelled else "frames"
        usual = self.spec.family.kinds[0] if self.spec.checkpoint else usual
        kind = self.options.kind or ("rows" if self.options.parent else usual)
        if kind != "rows" and is_labelled != (kind == "samples"):
            remedy = "a vision-language model, or your own" if is_labelled else "a label file"
            if not is_labelled and self.spec.checkpoint and "frames" in self.spec.family.kinds:
                remedy += ", or pass --kind frames to encode frames"
            raise UsageError(
                f"{source.path} holds {source.unit}s, which an encoder of {kind} cannot take. "
                f"Name {remedy}."
            )
        return kind

    def _tile(self, source: Source, settings: Settings) -> str:
        """Check the options that go with `--tile`, and return it with the cameras' full names."""
        cameras = _usable_cameras(source, parse_tile(str(settings.tile)))
        if self._camera_sizes:
            raise UsageError("With --tile, --size is that of the joined frame. Give it one size.")
        if settings.variants:
            raise UsageError("Variants are made of single cameras. Give --variants or --tile.")
        if settings.size and (extra := settings.size[1] % len(cameras)):
            height, width = settings.size
            raise UsageError(
                f"The {len(cameras)} cameras of --tile cannot share a width of {width} equally. "
                f"Give a size such as --size {height}x{width - extra + len(cameras)}."
            )
        return ",".join(cameras)

    def _stream(self, kind: StreamKind, input: str, reads: Reads) -> Stream:
        name = self.name
        return Stream(kind=kind, encoder=name, input=input, reads=reads, lineage="", tensors={})

    def _reads(self, settings: Settings, camera_size: Size | None) -> Reads:
        reads = {
            "stride": settings.stride,
            "window": settings.clip_frames,
            "clip_step": settings.clip_step,
            "padded": self.padded or None,
            "step": self.spec.geometry.frames,
            "size": list(camera_size) if camera_size and camera_size != settings.size else None,
            "prompt": settings.prompt,
        }
        return cast(Reads, {name: value for name, value in reads.items() if value is not None})

    def _head_stream(self, key: str, base: Manifest | None) -> Stream:
        """Return a head's stream. It has its parent's input, so that both go stale together."""
        _, name, parent, tensor = self._find_parent(key, base)
        reads: Reads = parent.reads | {"row": list(parent.tensors[tensor].shape)}
        lineages = parent.ancestors | {name: parent.lineage}
        link = Parent(stream=name, tensor=tensor, lineages=lineages)
        return replace(self._stream(parent.kind, parent.input, reads), parent=link)

    def _find_parent(self, key: str, base: Manifest | None) -> tuple[str, str, Stream, str]:
        """Return the full form of `key`, its stream's name, that stream, and its tensor's name.

        `key` may also be an encoder's name. This encoder's own streams and their heads are no
        candidates, as they would form a cycle.
        """
        candidates = {
            full: (full, name, stream, tensor)
            for name, stream in (base.streams if base else {}).items()
            if stream.encoder and stream.kind in ("frames", "samples")
            if not any(each.startswith(f"{self.name}/") for each in (name, *stream.ancestors))
            for full, tensor in stream.keys(name).items()
        }
        if not candidates:
            raise NotFoundError(
                "--parent names another encoder's latents of frames or samples, and the cache has "
                "none. Encode those first, and give the head a name of its own with --as."
            )
        of_encoder = [full for full in candidates if full.partition("/")[0] == key]
        if len(of_encoder) > 1:
            choices = text.listing(of_encoder)
            raise NotFoundError(f"The parent {key!r} is ambiguous. Use one of: {choices}.")
        return candidates[of_encoder[0] if of_encoder else text.resolve(key, candidates, "parent")]


def _usable_cameras(source: Source, names: Sequence[str] | None) -> list[str]:
    """Return the full names of these cameras or of all, or say why the source left them out."""
    chosen = [_camera(source, name) for name in names or source.cameras]
    unusable = [name for name in chosen or source.left_out if name in source.left_out]
    if unusable or not chosen:
        reasons = text.bullets(f"{name}: {source.left_out[name]}" for name in unusable)
        others = f", or choose among: {text.listing(source.cameras)}" if source.cameras else ""
        raise SourceError(
            f"{source.path} has no frames to encode{' for' if unusable else '.'}{reasons}\n"
            f"Fetch the dataset's RGB frames{others}."
        )
    return chosen


def _camera(source: Source, name: str) -> str:
    return resolve_camera(name, [*source.cameras, *source.left_out])


def _stride(source: Source, fps: float, settings: Settings) -> int:
    """Return the stride that comes closest to `fps`, with a warning if it is off by over 1%."""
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
