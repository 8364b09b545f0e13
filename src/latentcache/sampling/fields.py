"""What a training sample is made of. Offsets count source frames."""

import operator
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from latentcache.errors import UsageError, require_whole
from latentcache.sampling.stats import Stats

Normalize = Literal["zscore"] | Stats | None


@dataclass(frozen=True, init=False)
class Window:
    """A key's rows around the sample's frame: `[B, len(offsets), ...]`.

    A single offset, not in a list, gives `[B, ...]`.
    """

    key: str
    offsets: tuple[int, ...] | int
    normalize: Normalize

    def __init__(
        self, key: str, offsets: Iterable[int] | int = 0, *, normalize: Normalize = None
    ) -> None:
        try:
            many = isinstance(offsets, Iterable)
            whole = tuple(
                map(operator.index, offsets if isinstance(offsets, Iterable) else [offsets])
            )
        except TypeError:
            whole = ()
        if not whole:
            raise UsageError(
                f"The offsets of {key!r} cannot be {offsets!r}. Give one or more whole numbers of "
                "frames, such as [-10, -5, 0] or range(5)."
            )
        _require_normalize(normalize)
        object.__setattr__(self, "key", key)
        object.__setattr__(self, "offsets", whole if many else whole[0])
        object.__setattr__(self, "normalize", normalize)


@dataclass(frozen=True)
class Goal:
    """A key's row `k * stride` frames ahead: `[B, ...]`, with k in `<field>_offset`.

    k is uniform from 1 to the lesser of `max_steps` and what the episode has left. Goals with
    the same `max_steps` and `stride` pick the same frame, so several cameras agree.
    """

    key: str
    _: KW_ONLY
    max_steps: int | None = None
    stride: int = 1
    normalize: Normalize = None

    def __post_init__(self) -> None:
        require_whole(1, max_steps=self.max_steps, stride=self.stride or 0)
        _require_normalize(self.normalize)


Field = Window | Goal


def _require_normalize(normalize: object) -> None:
    if not (normalize is None or isinstance(normalize, Stats) or str(normalize) == "zscore"):
        raise UsageError(f'normalize cannot be {normalize!r}. Use "zscore", or Stats(mean, std).')
