"""What a training sample is made of. Offsets count source frames."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal, get_args

from latentcache.errors import UsageError, require_choice, require_whole
from latentcache.sampling.stats import Method, Stats

GoalKind = Literal["uniform", "geometric", "final", "current", "random"]


@dataclass(frozen=True)
class RowField:
    """What all fields share that serve rows of latents or of a column."""

    key: str | Sequence[str]
    """Several keys are joined view-major: rows of `[P, D]` as `[views * P, D]`, and of `[D]` as
    `[views, D]`."""
    _: KW_ONLY
    normalize: Method | Stats | None = None
    draw: bool = False
    """Training draws from the posterior that the key names, and evaluation gets its mean."""
    nan: Literal["drop", "mask"] | float = "drop"
    """Drop the samples that could hold NaN or infinity, or serve such values as this number.
    "mask" serves 0, and marks it in `<field>_is_nan`."""

    def __post_init__(self) -> None:
        if not isinstance(self.key, str):
            keys = tuple(self.key) if isinstance(self.key, Iterable) else ()
            if not keys or not all(isinstance(key, str) for key in keys):
                raise UsageError(f"key cannot be {self.key!r}. Give a key, or a list of keys.")
            object.__setattr__(self, "key", keys)
        if not (self.normalize is None or isinstance(self.normalize, Stats)):
            require_choice("normalize", self.normalize, (*get_args(Method), "lc.Stats(mean, std)"))
        if not (str(self.nan) in ("drop", "mask") or _is_within(self.nan, -math.inf, math.inf)):
            raise UsageError(f'nan cannot be {self.nan!r}. Use "drop", "mask" or a finite number.')


@dataclass(frozen=True)
class Window(RowField):
    """A key's rows around the sample's frame: `[B, len(offsets), ...]`.

    A single offset, not in a list, gives `[B, ...]`.
    """

    offsets: Iterable[int] | int = 0
    _: KW_ONLY
    block: int | None = None
    """At each offset, this many consecutive rows as one vector."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole(1, block=self.block)
        given: Any = self.offsets
        many = isinstance(given, Iterable)
        try:
            whole = tuple(map(operator.index, given if many else [given]))
        except TypeError:
            whole = ()
        if not whole:
            raise UsageError(
                f"The offsets of {self.key!r} cannot be {given!r}. Give one or more whole numbers "
                "of frames, such as [-10, -5, 0] or range(5)."
            )
        object.__setattr__(self, "offsets", whole if many else whole[0])


@dataclass(frozen=True, kw_only=True)
class Goal(RowField):
    """A key's row `k * stride` frames ahead: `[B, ...]`, with k in `<field>_offset`.

    k is uniform from 1 to the lesser of `max_steps` and what the episode has left. Goals that
    choose by the same settings pick the same frame, so several keys agree.
    """

    max_steps: int | Mapping[float, int] | None = None
    """Or a curriculum, by the epoch at which each stage begins: `{0: 2, 10: 3, 20.5: 5}`."""
    stride: int = 1
    mix: GoalKind | Mapping[GoalKind, float] | None = None
    """Another kind of goal, or each kind's share. Adds `<field>_reward` and `<field>_mask`."""
    discount: float = 0.99
    """A geometric goal's chance of lying one more step ahead."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole(1, stride=self.stride or 0)
        if not _is_within(self.discount, 0, 1):
            raise UsageError(f"discount cannot be {self.discount!r}. Give one between 0 and 1.")
        if isinstance(stages := self.max_steps, Mapping):
            if 0 not in stages or not all(e == 0 or _is_within(e, 0, math.inf) for e in stages):
                raise UsageError(
                    f"max_steps cannot be {stages!r}. Map epochs, from 0 on, to steps, as in "
                    "{0: 2, 10: 5}."
                )
            require_whole(1, **{f"max_steps at epoch {e}": n or 0 for e, n in stages.items()})
            object.__setattr__(self, "max_steps", dict(sorted(stages.items())))
        else:
            require_whole(1, max_steps=stages)
        if self.mix is not None:
            object.__setattr__(self, "mix", _shares(self.mix))


@dataclass(frozen=True, kw_only=True)
class Clip(RowField):
    """Makes each clip a sample, whose frame is the clip's first. `<field>_is_pad` marks zeros.

    Of a clip stream, the clip's latents: `[B, latents, ...]`. Of a column, the rows that lead
    from each latent's predecessor up to it: `[B, latents, frames, ...]`, and none for the first.
    """

    latents: int | None = None
    """Pad or cut clips to this many. The default is the longest clip's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole(1, latents=self.latents)


@dataclass(frozen=True)
class Text:
    """The rows of the frame's task, or of the clip's text: `[B, tokens, ...]`.

    `<field>_is_pad` marks the zeros that follow a shorter text.
    """

    key: str
    _: KW_ONLY
    tokens: int | None = None
    """Pad to this many. The default is the longest text's."""
    dropout: float = 0.0
    """The share of training samples that get the empty text."""

    def __post_init__(self) -> None:
        require_whole(1, tokens=self.tokens)
        if not (self.dropout in (0, 1) or _is_within(self.dropout, 0, 1)):
            raise UsageError(f"dropout cannot be {self.dropout!r}. Give a share from 0 to 1.")


@dataclass(frozen=True)
class Label:
    """The place of a sample's label among `classes`: int64 `[B]`."""

    name: str
    classes: Sequence[str | int | None]

    def __post_init__(self) -> None:
        classes = tuple(self.classes) if isinstance(self.classes, list | tuple | range) else ()
        is_plain = all(isinstance(each, str | int | None) for each in classes)
        if not (classes and is_plain and len(set(classes)) == len(classes)):
            raise UsageError(
                f"classes cannot be {self.classes!r}. List each value of {self.name!r} once."
            )
        object.__setattr__(self, "classes", classes)


Field = Window | Goal | Clip | Text | Label


def _is_within(value: object, low: float, high: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and low < float(value) < high


def _shares(mix: Any) -> dict[str, float]:
    """In one order whatever the user's, so that equal mixtures draw alike."""
    given = mix if isinstance(mix, Mapping) else {str(mix): 1}
    for kind in given:
        require_choice("mix", kind, get_args(GoalKind))
    is_sound = all(share == 0 or _is_within(share, 0, 2) for share in given.values())
    if not (is_sound and math.isclose(sum(given.values()), 1, abs_tol=1e-6)):
        raise UsageError(f"mix cannot be {mix!r}. Give shares of 0 or more that add up to 1.")
    return {kind: float(given[kind]) for kind in get_args(GoalKind) if given.get(kind)}
