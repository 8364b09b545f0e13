"""The choices that `save_bundle` and a set file share."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, Literal

from latentcache.encoders.spec import EncoderLike
from latentcache.errors import UsageError, require_choice, require_whole

Output = Literal["normalized", "raw"]


@dataclass(frozen=True, kw_only=True)
class Options:
    build: str
    args: Mapping[str, Any] = field(default_factory=dict)
    call: str | None = None
    files: Sequence[str | Path] = ()
    ignore: Sequence[str] = ()
    output: Output | None = None
    exec_n: int = 1
    action_hz: float | None = None
    hold: int | None = None
    """The source frames that an action lasts, where the target has one offset and cannot say."""
    encoder: EncoderLike | Mapping[str, EncoderLike] | None = None
    source: str | os.PathLike[str] | None = None
    trust_code: bool = False

    def __post_init__(self) -> None:
        require_choice("output", self.output or "raw", ("normalized", "raw"))
        require_whole(1, exec_n=self.exec_n or 0)
        hz = self.action_hz
        if hz is not None and not (isinstance(hz, Real) and 0 < hz < math.inf):
            raise UsageError(f"action_hz cannot be {hz!r}. Give a rate above 0.")
        if not isinstance(self.args, Mapping):
            raise UsageError(f"args cannot be {self.args!r}. Give a dict of `build`'s arguments.")
        for name in ("files", "ignore"):
            if isinstance(value := getattr(self, name), str | os.PathLike):
                object.__setattr__(self, name, [value])
