"""The options with which one policy is exported."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, Literal

from latentcache._util.types import Json
from latentcache.encoders.spec import EncoderLike
from latentcache.errors import UsageError, require_choice, require_whole

OutputUnits = Literal["normalized", "raw"]


@dataclass(kw_only=True)
class SaveOptions:
    """How to export one policy. `save_bundle` explains all but the last two attributes."""

    build: str
    args: Mapping[str, Any]
    call: str | None
    files: Sequence[str | Path]
    ignore: Sequence[str]
    output: OutputUnits | None
    exec_n: int
    action_hz: float | None
    encoder: EncoderLike | Mapping[str, EncoderLike] | None = None
    encoder_args: Mapping[str, Any] = field(default_factory=dict)
    encoder_build: str | Mapping[str, str] | None
    source: str | os.PathLike[str] | None
    trust_code: bool
    hold: int = 1
    """The source frames for which an action lasts, if the target has just one offset."""
    card: Json = field(default_factory=dict)
    """Entries that replace those of the policy's card."""

    def __post_init__(self) -> None:
        require_choice("output", self.output or "raw", ("normalized", "raw"))
        require_whole(1, exec_n=self.exec_n or 0)
        hz = self.action_hz
        if hz is not None and not (isinstance(hz, Real) and 0 < hz < math.inf):
            raise UsageError(f"action_hz cannot be {hz!r}. Give a rate above 0.")
        if not isinstance(self.args, Mapping):
            raise UsageError(f"args cannot be {self.args!r}. Give a dict of `build`'s arguments.")
        if not isinstance(self.encoder_args, Mapping):
            raise UsageError(f"encoder_args cannot be {self.encoder_args!r}. Give a dict.")
        for name in ("files", "ignore"):  # One item may be given without a list.
            if isinstance(value := getattr(self, name), str | os.PathLike):
                setattr(self, name, [value])
