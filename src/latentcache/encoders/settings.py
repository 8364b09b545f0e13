"""The choices that shape an encoder's output."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from latentcache.errors import UsageError, require_choice

Fit = Literal["stretch", "crop", "pad"]
Interpolation = Literal["bilinear", "bicubic"]
Precision = Literal["float16", "bfloat16", "float32"]
Size = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None leaves a choice to the encoder."""

    size: Size | None = None
    """Height and width."""
    fit: Fit = "stretch"
    interpolation: Interpolation | None = None
    pool: str | None = None
    precision: Precision = "float32"
    """What the model computes in."""
    dtype: Precision | None = None
    """What floating-point outputs are stored in."""

    def __post_init__(self) -> None:
        require_choice("fit", self.fit, get_args(Fit))
        require_choice("interpolation", self.interpolation or "bilinear", get_args(Interpolation))
        require_choice("precision", self.precision, get_args(Precision))
        require_choice("dtype", self.dtype or "float16", get_args(Precision))
        if self.pool not in (None, "cls", "mean", "patches") and not parse_grid(str(self.pool)):
            raise UsageError(
                f"pool cannot be {self.pool!r}. Use cls, mean, patches, or a grid such as 4x4."
            )

    @classmethod
    def from_recipe(cls, recipe: Mapping[str, Any]) -> "Settings":
        chosen = {field.name: recipe[field.name] for field in fields(cls) if field.name in recipe}
        chosen["size"] = parse_size(recipe["size"])
        return cls(**chosen)


def parse_grid(value: str) -> Size | None:
    match = re.fullmatch(r"([1-9][0-9]{0,3})x([1-9][0-9]{0,3})", value)
    return (int(match[1]), int(match[2])) if match else None


def parse_size(value: int | str | tuple[int, int] | None) -> Size | None:
    if value is None:
        return None
    written = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value).lower()
    if size := parse_grid(written if "x" in written else f"{written}x{written}"):
        return size
    raise UsageError(
        f"size cannot be {value!r}. Give one side, such as 224, or height and width, such as "
        "240x320."
    )
