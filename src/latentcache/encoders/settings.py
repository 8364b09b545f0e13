"""The choices that shape an encoder's output."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Real
from typing import Any, Literal, get_args

from latentcache._util.kinds import Kind, Reads
from latentcache.errors import UsageError, require_choice, require_whole

Fit = Literal["stretch", "crop", "pad"]
Interpolation = Literal["bilinear", "bicubic", "aliased", "area"]
Flip = Literal["vertical", "horizontal"]
Precision = Literal["float16", "bfloat16", "float32"]
Padding = Literal["zero", "model"]
Size = tuple[int, int]
SizeLike = int | str | tuple[int, int]

_IN_EVERY_RECIPE = ("size", "fit", "interpolation", "pool", "precision", "dtype")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None leaves a choice to the encoder."""

    kind: Kind = "frames"
    """What the encoder is given. A head is given the rows of another stream."""
    size: Size | None = None
    """Height and width."""
    fit: Fit = "stretch"
    interpolation: Interpolation | None = None
    flip: Flip | None = None
    rotate: int | None = None
    """Degrees anticlockwise, after the flip and before the resize."""
    pool: str | None = None
    precision: Precision = "float32"
    """What the model computes in."""
    dtype: Precision | None = None
    """What floating-point outputs are stored in."""
    stride: int | None = None
    """Source frames from one frame of a clip to the next."""
    clip_frames: int | None = None
    """Cut segments into clips of this many frames."""
    max_tokens: int | None = None
    text_padding: Padding | None = None
    """Whether a text's rows past its tokens are zero, and not stored, or the model's own."""
    prompt: str | None = None
    parent: str | None = None
    """The key whose rows a head is given."""
    variants: int | None = None
    """How many augmented copies of each frame are encoded beside it."""
    variant_crop: float | None = None
    """The least share of each side that a variant keeps."""
    variant_color: float | None = None
    """The most by which a variant's brightness and saturation change."""

    def __post_init__(self) -> None:
        require_choice("kind", self.kind, get_args(Kind))
        require_choice("fit", self.fit, get_args(Fit))
        require_choice("interpolation", self.interpolation or "bilinear", get_args(Interpolation))
        require_choice("flip", self.flip or "vertical", get_args(Flip))
        if self.rotate not in (None, 90, 180, 270):
            raise UsageError(f"rotate cannot be {self.rotate!r}. Give 90, 180 or 270.")
        object.__setattr__(self, "rotate", self.rotate and int(self.rotate))
        require_choice("precision", self.precision, get_args(Precision))
        require_choice("dtype", self.dtype or "float16", get_args(Precision))
        require_choice("text_padding", self.text_padding or "zero", get_args(Padding))
        require_whole(1, stride=self.stride, clip_frames=self.clip_frames)
        require_whole(2, max_tokens=self.max_tokens)
        require_whole(1, variants=self.variants)
        for name, least in (("variant_crop", 0.1), ("variant_color", 0)):
            if (share := getattr(self, name)) is not None:
                if not (isinstance(share, Real) and least <= float(share) <= 1):
                    raise UsageError(f"{name} cannot be {share!r}. Give a share from {least} to 1.")
                object.__setattr__(self, name, float(share))

    @classmethod
    def from_recipe(cls, recipe: Mapping[str, Any]) -> "Settings":
        chosen = {field.name: recipe[field.name] for field in fields(cls) if field.name in recipe}
        chosen["size"] = parse_size(recipe["size"])
        return cls(**chosen)

    def size_for(self, reads: Reads) -> Size | None:
        """What the frames of a stream that `reads` so are resized to."""
        own = reads.get("size")
        return (own[0], own[1]) if own else self.size

    def rotated(self, size: Size) -> Size:
        return (size[1], size[0]) if self.rotate in (90, 270) else size

    def non_default(self) -> dict[str, Any]:
        """The settings that are not at their defaults."""
        defaults = asdict(Settings())
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}

    def recipe(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _IN_EVERY_RECIPE} | self.non_default()


def parse_grid(value: str) -> Size | None:
    match = re.fullmatch(r"([1-9][0-9]{0,3})x([1-9][0-9]{0,3})", value)
    return (int(match[1]), int(match[2])) if match else None


def parse_size(value: SizeLike | None) -> Size | None:
    if value is None:
        return None
    written = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value).lower()
    if size := parse_grid(written if "x" in written else f"{written}x{written}"):
        return size
    raise UsageError(
        f"size cannot be {value!r}. Give one side, such as 224, or height and width, such as "
        "240x320."
    )


def parse_sizes(value: SizeLike | Mapping[str, SizeLike] | None) -> dict[str, Size]:
    """Read `256,wrist=128x160` by camera. The size for all other cameras is under ""."""
    if isinstance(value, str):
        terms = (term.replace(" ", "").rpartition("=") for term in value.split(","))
        pairs = [(camera, size) for camera, _, size in terms]
        if len(dict(pairs)) < len(pairs):
            raise UsageError(
                f"size cannot be {value!r}. Write height and width as 240x320, and a camera's own "
                "as wrist=128."
            )
        value = dict(pairs)
    given = value if isinstance(value, Mapping) else {"": value}
    return {camera: size for camera in given if (size := parse_size(given[camera]))}


def write_sizes(sizes: Mapping[str, Size]) -> str:
    return ",".join(f"{camera}={h}x{w}".removeprefix("=") for camera, (h, w) in sizes.items())
