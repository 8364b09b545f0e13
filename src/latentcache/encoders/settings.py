"""The options that decide an encoder's output. Their names are keys of a cache's recipes.

Each option is declared once, with its type, its group in `--help`, its default and its docstring.
The keyword of `lc.encode`, the command's flag and the recipe's entry all follow from that.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Annotated, Any, Literal, get_args

from latentcache._util.kinds import Kind, Reads
from latentcache.errors import UsageError, require_choice, require_whole

Fit = Literal["stretch", "crop", "pad"]
Interpolation = Literal["bilinear", "bicubic", "aliased", "area"]
Flip = Literal["vertical", "horizontal"]
Precision = Literal["float16", "bfloat16", "float32"]
Padding = Literal["zero", "model"]
Size = tuple[int, int]
"""A height and a width, in pixels."""
SizeLike = int | str | tuple[int, int]

ENCODER, PIXELS, CLIPS = "The encoder", "Preparing frames", "Video clips"
TEXTS, VARIANTS = "Texts and prompts", "Augmented variants"
_IN_EVERY_RECIPE = ("size", "fit", "interpolation", "pool", "precision", "dtype")


@dataclass(frozen=True, kw_only=True)
class RecipeOptions:
    """The options of `encode` that change the latents, as the user gives them."""

    kind: Annotated[Kind | None, ENCODER] = None
    """What the encoder takes as input. A pretrained model has its own default. Your own encoder
    takes frames by default, or samples if the source is a label file."""
    size: Annotated[SizeLike | Mapping[str, SizeLike] | None, PIXELS] = None
    """Resize frames to this many pixels: one side, such as `224`, or height and width, such as
    `240x320`. For clips, a camera may have its own size, as in `256x320,wrist=128x160`. By
    default, a vision backbone uses the size that it was trained at, and other encoders get frames
    as they are."""
    fit: Annotated[Fit, PIXELS] = "stretch"
    """How to resize a frame of another shape: stretch all of it (the default), crop its centre,
    or pad it with black."""
    interpolation: Annotated[Interpolation | None, PIXELS] = None
    """The resize filter. The default is `aliased` for Wan, `bicubic` for a vision backbone
    unless its preprocessor says bilinear, and `bilinear` for all other encoders."""
    flip: Annotated[Flip | None, PIXELS] = None
    """Flip frames upside down (`vertical`) or mirror them (`horizontal`). Live frames on the
    robot are flipped in the same way."""
    rotate: Annotated[int | None, PIXELS] = None
    """Rotate frames anticlockwise by 90, 180 or 270 degrees, after the flip and before the
    resize."""
    tile: Annotated[str | Sequence[str] | None, PIXELS] = None
    """Join these cameras side by side, such as `top,wrist`, and encode the joined frames under the
    key `NAME/tile`. `size` is then that of the joined frame, and the cameras share its width."""
    pool: Annotated[str | None, ENCODER] = None
    """Which features to keep. A vision backbone takes a grid such as `4x4` (the default), `cls`,
    `mean` or `patches`. A text model takes `tokens` (the default), `cls` or `mean`. A
    vision-language model takes `last` (the default) or `mean`."""
    layer: Annotated[int | None, ENCODER] = None
    """Take the features that this layer of a pretrained model returns, such as `9`. The first
    layer is 1, and `-2` is the last but one. The default is the model's final output."""
    precision: Annotated[Precision, ENCODER] = "float32"
    """The type that the model computes in. The default is float32."""
    dtype: Annotated[Precision | None, ENCODER] = None
    """The type that latents are stored in. The default is float16 for features, bfloat16 for Wan
    and for texts, and float32 for posteriors, beliefs and heads."""
    stride: Annotated[int | None, CLIPS] = None
    """Put every Nth frame of the source into a clip. The default is 1."""
    clip_frames: Annotated[int | None, CLIPS] = None
    """Divide each segment into clips of this many frames. By default, a segment is one clip,
    except for V-JEPA 2, which takes the length that it was trained on. A segment is a part of an
    episode with its own text, or the whole episode if it has no such parts."""
    clip_step: Annotated[int | None, CLIPS] = None
    """Start a clip at every Nth frame of the source, so that clips may overlap. This needs
    `clip_frames`. By default, each clip starts where the one before it ends."""
    max_tokens: Annotated[int | None, TEXTS] = None
    """Truncate texts to this many tokens. The default is the model's limit, or 512 for T5."""
    text_padding: Annotated[Padding | None, TEXTS] = None
    """What the rows after a text's last token hold. With `zero`, the default, they are zeros and
    take no disk space. With `model`, they are what the model returns for its padding."""
    prompt: Annotated[str | None, TEXTS] = None
    """The prompt of a vision-language model, as a template that is filled from each sample's
    labels, such as "Goal: {goal}"."""
    parent: Annotated[str | None, ENCODER] = None
    """Run the encoder as a head: give it another encoder's cached latents in place of frames. The
    value is their key, such as `dino/top`."""
    variants: Annotated[int | None, VARIANTS] = None
    """Also encode this many augmented copies of each episode, each with its own seeded crop and
    colour shift."""
    variant_crop: Annotated[float | None, VARIANTS] = None
    """The smallest fraction of each side that a variant's crop keeps. The default is 0.85."""
    variant_color: Annotated[float | None, VARIANTS] = None
    """The largest fraction by which a variant's brightness and saturation change. The default is
    0.2."""

    def non_default(self) -> dict[str, Any]:
        """Return the options whose values differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}


@dataclass(frozen=True, kw_only=True)
class Settings(RecipeOptions):
    """One encoder's options, checked. An option that is None is left to the encoder's family.

    The attributes are those options of `lc.encode` that change the latents, such as `pool`.
    """

    kind: Kind = "frames"
    """What the encoder takes as input."""
    size: Size | None = None
    """The height and width of the frames that the encoder gets."""
    tile: str | None = None
    """The cameras that are joined side by side, with commas between them."""

    def __post_init__(self) -> None:
        require_choice("kind", self.kind, get_args(Kind))
        require_choice("fit", self.fit, get_args(Fit))
        require_choice("interpolation", self.interpolation or "bilinear", get_args(Interpolation))
        require_choice("flip", self.flip or "vertical", get_args(Flip))
        if self.rotate not in (None, 90, 180, 270):
            raise UsageError(f"rotate cannot be {self.rotate!r}. Give 90, 180 or 270.")
        object.__setattr__(self, "rotate", self.rotate and int(self.rotate))
        if self.layer is not None:
            if not isinstance(self.layer, Integral) or not self.layer:
                raise UsageError(
                    f"layer cannot be {self.layer!r}. Count from 1 for the first layer, or from -1 "
                    "for the last."
                )
            object.__setattr__(self, "layer", int(self.layer))
        require_choice("precision", self.precision, get_args(Precision))
        require_choice("dtype", self.dtype or "float16", get_args(Precision))
        require_choice("text_padding", self.text_padding or "zero", get_args(Padding))
        require_whole(1, stride=self.stride, clip_frames=self.clip_frames, clip_step=self.clip_step)
        if self.clip_step and not self.clip_frames:
            raise UsageError("--clip-step needs clips of one length. Give --clip-frames with it.")
        if self.tile is not None:
            object.__setattr__(self, "tile", ",".join(parse_tile(self.tile)))
        require_whole(2, max_tokens=self.max_tokens)
        require_whole(1, variants=self.variants)
        for name, least in (("variant_crop", 0.1), ("variant_color", 0)):
            if (fraction := getattr(self, name)) is not None:
                if not (isinstance(fraction, Real) and least <= float(fraction) <= 1):
                    raise UsageError(
                        f"{name} cannot be {fraction!r}. Give a share from {least} to 1."
                    )
                object.__setattr__(self, name, float(fraction))

    @classmethod
    def from_recipe(cls, recipe: Mapping[str, Any]) -> "Settings":
        """Return the settings that a stored recipe was made with."""
        chosen = {field.name: recipe[field.name] for field in fields(cls) if field.name in recipe}
        chosen["size"] = parse_size(recipe["size"])
        return cls(**chosen)

    def size_for(self, reads: Reads) -> Size | None:
        """Return the size that one stream's frames are resized to, or None for no resize."""
        own = reads.get("size")
        return (own[0], own[1]) if own else self.size

    def rotated(self, size: Size) -> Size:
        """Return the size that a frame has after the rotation."""
        return (size[1], size[0]) if self.rotate in (90, 270) else size

    def recipe(self) -> dict[str, Any]:
        """Return the entries that these settings add to a recipe.

        Most options are left out while they have their default, so that adding an option does
        not change the recipes of existing caches.
        """
        return {name: getattr(self, name) for name in _IN_EVERY_RECIPE} | self.non_default()


def parse_tile(value: str | Sequence[str]) -> list[str]:
    """Read the cameras of a tile from text such as `top,wrist`, or from a sequence of names."""
    written = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    cameras = [name.strip() for name in written.split(",")]
    if len(cameras) < 2 or not all(cameras) or len(set(cameras)) < len(cameras):
        raise UsageError(
            f"tile cannot be {value!r}. Name two or more different cameras, such as top,wrist."
        )
    return cameras


def parse_grid(value: str) -> Size | None:
    """Read text such as `4x6` as `(4, 6)`. Returns None for any other text."""
    match = re.fullmatch(r"([1-9][0-9]{0,3})x([1-9][0-9]{0,3})", value)
    return (int(match[1]), int(match[2])) if match else None


def parse_size(value: SizeLike | None) -> Size | None:
    """Read one side, or a height and a width, from a number, text or a pair."""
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
    """Read sizes such as `256,wrist=128x160`, by camera. The key "" is for all other cameras."""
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
    """Write sizes as `parse_sizes` reads them."""
    return ",".join(f"{camera}={h}x{w}".removeprefix("=") for camera, (h, w) in sizes.items())
