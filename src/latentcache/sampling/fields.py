"""The fields that make up a training sample.

Users pickle fields, and a saved sampler state digests their class names and options. So this
module's path, the class names and the attribute names must not change. A new option needs a plain
default, which an older pickle then finds on the class.
"""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, get_args

from latentcache._util.types import to_builtin
from latentcache.errors import UsageError, require_choice, require_whole
from latentcache.sampling.row_builder import Join
from latentcache.sampling.stats import Method, Stats

GoalKind = Literal["uniform", "geometric", "final", "current", "random"]
Dims = Iterable[int | str] | slice | int | str


@dataclass(frozen=True)
class RowField:
    """The options that `Window`, `Goal` and `Clip` have in common. `Window` explains them."""

    key: str | Sequence[str]
    """The key to read, or a tuple of keys whose rows are joined."""
    _: KW_ONLY
    normalize: Method | Stats | None = None
    """The method or the statistics to normalise with, if any."""
    draw: bool = False
    """Whether training samples are drawn from the posterior that the key names."""
    nan: Literal["drop", "mask"] | float = "drop"
    """What happens to NaN and infinity."""
    dims: Dims | None = field(default=None, hash=False)  # Python 3.11 cannot hash a slice.
    """The dimensions to take, as a slice or as a tuple of numbers and names, if not all."""
    join: Join = "views"
    """How the rows of several keys are joined."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", _keys("key", self.key))
        object.__setattr__(self, "dims", _dims("dims", self.dims))
        require_choice("join", self.join, get_args(Join))
        if not (self.normalize is None or isinstance(self.normalize, Stats)):
            require_choice("normalize", self.normalize, (*get_args(Method), "lc.Stats(mean, std)"))
        if not (str(self.nan) in ("drop", "mask") or _is_between(self.nan, -math.inf, math.inf)):
            raise UsageError(f'nan cannot be {self.nan!r}. Use "drop", "mask" or a finite number.')


@dataclass(frozen=True, kw_only=True)
class OffsetField(RowField):
    """The further options that `Window` and `Goal` have in common. `Window` explains them."""

    relative_to: str | Sequence[str] | None = None
    """The key, or the tuple of keys, whose row at the sample's own frame is subtracted, if any."""
    absolute: Dims | None = field(default=None, hash=False)
    """The dimensions from which nothing is subtracted, if any."""

    def __post_init__(self) -> None:
        super().__post_init__()
        given = to_builtin(self.absolute)
        absolute = None if isinstance(given, Sized) and not len(given) else _dims("absolute", given)
        object.__setattr__(self, "absolute", absolute)
        if self.relative_to is not None:
            object.__setattr__(self, "relative_to", _keys("relative_to", self.relative_to))
        elif absolute is not None:
            raise UsageError(
                "absolute lists the dimensions that relative_to leaves alone, and there is no "
                'relative_to. Add one, such as relative_to="state", or leave out absolute.'
            )


@dataclass(frozen=True)
class Window(OffsetField):
    """A field that reads rows at fixed offsets from the sample's frame.

    In a batch it has the shape `[B, len(offsets), ...]`, where `B` is the batch size and `...` is
    the shape of one row. A window never crosses into another episode: see `edges` in
    `Cache.samples`. Action t is the one taken after observing frame t.

    Args:
        key: The key of the latents or the column to read, or a list of keys to `join`.
        offsets: The offsets in frames of the dataset. `[-10, -5, 0]` means ten frames ago, five
            frames ago and the sample's own frame. A single number gives `[B, ...]`, without a time
            axis. The default is the sample's own frame.
        normalize: `"zscore"`, `"minmax"` or `"quantile"`, as `Cache.stats` explains, or your own
            `Stats`. The default leaves the values as they are.
        draw: Whether to draw from a VAE's posterior. `key` then names its mean (`vae/top/mu`) or
            its stream (`vae/top`). Training samples get `mu + eps * exp(logvar / 2)`, with new
            noise `eps` each time, and validation samples get `mu`.
        nan: What happens to NaN and infinity. `"drop"` leaves out every sample that could contain
            one. A number replaces them. `"mask"` replaces them with 0, and marks them in
            `<field>_is_nan`.
        dims: The dimensions to take from the last axis of the row, after any joining. Give a slice,
            or a list of numbers or of the dataset's own names, in the order that you want. A
            single dimension keeps its axis. The default takes all.
        join: How to join a list of keys. `"views"` is for cameras: rows of shape `[P, D]` become
            `[views * P, D]`, with all of the first camera's patches before the second's, and rows
            of shape `[D]` become `[views, D]`. `"concat"` joins along the last axis, so rows of
            shape `[6]` and `[1]` become `[7]`.
        relative_to: A key, or a list of keys, whose row at the sample's own frame is subtracted at
            every offset. The same `join` and `dims` apply to it. The result is floating-point, and
            `normalize` uses the statistics of these differences over all offsets.
        absolute: The dimensions that `relative_to` leaves alone, such as a gripper. They are
            numbered or named as for `dims`, so their numbers do not depend on what `dims` takes.
        block: The number of consecutive rows to read from each offset on, joined into one vector.
            With rows of width `A`, the shape is `[B, len(offsets), block * A]`. The default reads
            one row and keeps its shape.

    Raises:
        UsageError: An argument has a value that cannot be used.

    Example:
        fields = {
            "context": lc.Window(["dino/top", "dino/wrist"], [-1, 0]),
            "action": lc.Window("action", range(5), normalize="zscore"),
            "move": lc.Window("action", range(5), dims=[0], relative_to="state"),
        }
        batch = next(lc.open("cache").samples(fields).batches(8))
        batch["context"].shape  # [8, 2, 32, D]
        batch["action"].shape  # [8, 5, 2]
        batch["move"].shape  # [8, 5, 1]
    """

    offsets: Iterable[int] | int = 0
    """The offsets in frames, as a tuple or as a single number."""
    _: KW_ONLY
    block: int | None = None
    """The number of consecutive rows that are joined at each offset, if any."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole(1, block=self.block)
        given: Any = self.offsets
        has_time_axis = isinstance(given, Iterable)
        try:
            offsets = tuple(map(operator.index, given if has_time_axis else [given]))
        except TypeError:
            offsets = ()
        if not offsets:
            raise UsageError(
                f"The offsets of {self.key!r} cannot be {given!r}. Give one or more whole numbers "
                "of frames, such as [-10, -5, 0] or range(5)."
            )
        object.__setattr__(self, "offsets", offsets if has_time_axis else offsets[0])


@dataclass(frozen=True, kw_only=True)
class Goal(OffsetField):
    """A field that reads the row of a randomly drawn goal frame.

    In a batch it has the shape `[B, ...]`, where `...` is the shape of one row. The goal lies k
    steps of `stride` frames ahead, and the batch holds k in `<field>_offset`. By default, k is
    drawn uniformly from 1 to a limit: `max_steps`, or the steps left in the episode if those are
    fewer.

    Goals with the same `max_steps`, `stride`, `mix` and `discount` pick the same frame, so you can
    read both the image and the state of one goal.

    Args:
        key: The key to read, or a list of keys to join, as for `Window`.
        normalize: The method or the `Stats` to normalise with, as for `Window`.
        draw: Whether to draw from a VAE's posterior, as for `Window`.
        nan: What happens to NaN and infinity, as for `Window`.
        dims: The dimensions to take, as for `Window`.
        join: How to join a list of keys, as for `Window`.
        relative_to: A key whose row at the sample's own frame is subtracted from the goal's row,
            as for `Window`. `normalize` then uses the statistics of one goal drawn for each frame.
        absolute: The dimensions that `relative_to` leaves alone, as for `Window`.
        max_steps: The largest k. The default allows any step up to the episode's end. For a
            curriculum, map the epoch at which each stage begins to its largest k, as in
            `{0: 2, 10: 3, 20.5: 5}`. Validation samples always use the last stage.
        stride: The number of frames in one step.
        mix: Another kind of goal, or a mapping from kinds to fractions that add up to 1.
            `"uniform"` is the default described above. `"geometric"` starts at k = 1 and takes each
            further step with probability `discount`, up to the limit. `"final"` is the episode's
            last frame, with k rounded up. `"current"` is the sample's own frame, with k = 0.
            `"random"` is any frame of the same split, with k = -1, or 0 if it is the sample's own.
            With `mix`, a batch also has `<field>_reward` and `<field>_mask`. Both are 0 where the
            goal is the sample's own frame. Elsewhere the reward is -1 and the mask is 1.
        discount: The probability that a geometric goal lies one more step ahead. It is above 0 and
            below 1.

    Raises:
        UsageError: An argument has a value that cannot be used.

    Example:
        fields = {"goal": lc.Goal("dino/top", max_steps=5, stride=5)}
        batch = next(lc.open("cache").samples(fields).batches(8))
        batch["goal"].shape  # [8, 16, D]
        batch["goal_offset"]  # from 1 to 5, which means 5 to 25 frames ahead
    """

    max_steps: int | Mapping[float, int] | None = None
    """The largest number of steps, or a curriculum of them by epoch."""
    stride: int = 1
    """The number of frames in one step."""
    mix: GoalKind | Mapping[GoalKind, float] | None = None
    """The fraction of samples that get each kind of goal, if given."""
    discount: float = 0.99
    """The probability that a geometric goal lies one more step ahead."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole(1, stride=self.stride or 0)
        if not _is_between(self.discount, 0, 1):
            raise UsageError(f"discount cannot be {self.discount!r}. Give one between 0 and 1.")
        if isinstance(stages := self.max_steps, Mapping):
            if 0 not in stages or not all(e == 0 or _is_between(e, 0, math.inf) for e in stages):
                raise UsageError(
                    f"max_steps cannot be {stages!r}. Map epochs, from 0 on, to steps, as in "
                    "{0: 2, 10: 5}."
                )
            require_whole(1, **{f"max_steps at epoch {e}": n or 0 for e, n in stages.items()})
            object.__setattr__(self, "max_steps", dict(sorted(stages.items())))
        else:
            require_whole(1, max_steps=stages)
        if self.mix is not None:
            object.__setattr__(self, "mix", _mix_fractions(to_builtin(self.mix)))


@dataclass(frozen=True, kw_only=True)
class Clip(RowField):
    """A field that reads all the latents of a video clip, or a column's rows between them.

    With a `Clip` among the fields, each clip is one sample. `batch["clip"]` is its number within
    the episode, and `batch["frame"]` is its first frame, from which any `Window` counts.

    A key of clips gives `[B, latents, ...]`. A column gives `[B, latents, frames, ...]`: for each
    latent, the rows that lead from the previous latent to this one. That needs a causal encoder,
    such as Wan, and the first latent gets only padding. Padding is zero, and is marked in
    `<field>_is_pad`.

    Args:
        key: The key of a video encoder's latents or of a column, or a list of keys to join, as for
            `Window`. At least one `Clip` field must name a video encoder's latents.
        normalize: The method or the `Stats` to normalise with, as for `Window`.
        draw: Whether to draw from a VAE's posterior, as for `Window`.
        nan: What happens to NaN and infinity, as for `Window`.
        dims: The dimensions to take, as for `Window`.
        join: How to join a list of keys, as for `Window`.
        latents: The number of latents to pad each clip to. Longer clips are cut, which needs a
            causal encoder. The default is the length of the longest clip.

    Raises:
        UsageError: An argument has a value that cannot be used.

    Example:
        fields = {"video": lc.Clip("wan/top"), "action": lc.Clip("action")}
        batch = next(lc.open("video-cache").samples(fields).batches(2))
        batch["video"].shape  # [2, latents, channels, height, width]
        batch["action"].shape  # [2, latents, frames, action size]
    """

    latents: int | None = None
    """The number of latents that each clip is padded or cut to, if given."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole(1, latents=self.latents)


@dataclass(frozen=True)
class Text:
    """A field that reads the embedding of the frame's task, or of the clip's text.

    In a batch it has the shape `[B, tokens, D]`. Shorter texts are padded with zeros, which are
    marked in `<field>_is_pad`.

    Args:
        key: The key of a text encoder's output, such as `wan/task`.
        tokens: The number of tokens to pad to. The default is the length of the longest cached
            text, and it cannot be less than that.
        dropout: The fraction of training samples, from 0 to 1, that get the empty text instead of
            their own. Validation samples always get their own.

    Raises:
        UsageError: An argument has a value that cannot be used.

    Example:
        fields = {"video": lc.Clip("wan/top"), "text": lc.Text("wan/task", dropout=0.1)}
        batch = next(lc.open("video-cache").samples(fields).batches(2))
        batch["text"].shape  # [2, tokens, D]
        batch["text_is_pad"].shape  # [2, tokens]
    """

    key: str
    """The key to read."""
    _: KW_ONLY
    tokens: int | None = None
    """The number of tokens that each text is padded to, if given."""
    dropout: float = 0.0
    """The fraction of training samples that get the empty text."""

    def __post_init__(self) -> None:
        require_whole(1, tokens=self.tokens)
        if not (self.dropout in (0, 1) or _is_between(self.dropout, 0, 1)):
            raise UsageError(f"dropout cannot be {self.dropout!r}. Give a share from 0 to 1.")


@dataclass(frozen=True)
class Task:
    """A field with the text of the frame's task, or of the clip, for a policy that tokenises it.

    In a batch it is a list of `B` strings. A frame without a task gets the empty string. To read a
    cached embedding of the text instead, use `Text`.

    Example:
        batch = next(lc.open("cache").samples({"task": lc.Task()}).batches(8))
        batch["task"][0]  # "Push the T onto the target."
    """


@dataclass(frozen=True)
class Label:
    """A field that turns a labelled sample's label into a class index.

    In a batch it is int64 `[B]`, and holds the index of each sample's value in `classes`.

    Args:
        name: The label's name in the label file. Write a nested label as `outer.inner`.
        classes: Every value that the label takes, each once. A value is a string, an integer, or
            None, which stands for samples without the label.

    Raises:
        UsageError: `classes` is empty, repeats a value, or has a value of another type.

    Example:
        fields = {"belief": lc.Window("vlm/images"), "y": lc.Label("outcome", ["safe", "crash"])}
        batch = next(lc.open("beliefs").samples(fields).batches(4))
        batch["y"]  # 0 for "safe", and 1 for "crash"
    """

    name: str
    """The label's name."""
    classes: Sequence[str | int | None]
    """The label's values, as a tuple in the order of their indices."""

    def __post_init__(self) -> None:
        given = to_builtin(self.classes)
        classes = tuple(given) if isinstance(given, list | tuple | range) else ()
        has_valid_types = all(isinstance(each, str | int | None) for each in classes)
        if not (classes and has_valid_types and len(set(classes)) == len(classes)):
            raise UsageError(f"classes cannot be {given!r}. List each value of {self.name!r} once.")
        object.__setattr__(self, "classes", classes)


Field = Window | Goal | Clip | Text | Task | Label


def _keys(option: str, given: Any) -> str | tuple[str, ...]:
    """Check an option that names a key or several, and return several as a tuple."""
    if isinstance(given, str):
        return given
    keys = tuple(given) if isinstance(given, Iterable) else ()
    if not keys or not all(isinstance(key, str) for key in keys):
        raise UsageError(f"{option} cannot be {given!r}. Give a key, or a list of keys.")
    return keys


def _dims(option: str, given: Any) -> tuple[int | str, ...] | slice | None:
    """Check an option that names dimensions, and return a slice or a tuple."""
    if given is None:
        return None
    if isinstance(given, slice):
        parts = given.start, given.stop, given.step
        if all(part is None or _is_whole(part) for part in parts) and given.step != 0:
            return slice(*(None if part is None else int(part) for part in parts))
    else:
        listed = given.tolist() if hasattr(given, "tolist") else given
        is_list = isinstance(listed, Iterable) and not isinstance(listed, str)
        # The order of a set of names differs from one run to the next.
        dims = () if isinstance(listed, Set) else tuple(listed) if is_list else (listed,)
        if dims and all(isinstance(dim, str) or _is_whole(dim) for dim in dims):
            return tuple(str(dim) if isinstance(dim, str) else int(dim) for dim in dims)
    raise UsageError(
        f"{option} cannot be {given!r}. Give a slice, or a list of the dimensions' numbers or "
        'names, such as [0, 1] or ["gripper"].'
    )


def _is_whole(value: object) -> bool:
    """Tell whether `value` is an integer. A bool does not count, so a mask is not misread."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_between(value: object, low: float, high: float) -> bool:
    """Tell whether `value` is a number strictly between the bounds. A bool does not count."""
    return isinstance(value, Real) and not isinstance(value, bool) and low < float(value) < high


def _mix_fractions(mix: Any) -> dict[str, float]:
    """Check a goal's `mix`, and return the fraction of each kind that occurs.

    The kinds come in a fixed order, so that equal mixtures give the same random draws however the
    user wrote them.
    """
    given = mix if isinstance(mix, Mapping) else {str(mix): 1}
    for kind in given:
        require_choice("mix", kind, get_args(GoalKind))
    are_numbers = all(fraction == 0 or _is_between(fraction, 0, 2) for fraction in given.values())
    if not (are_numbers and math.isclose(sum(given.values()), 1, abs_tol=1e-6)):
        raise UsageError(f"mix cannot be {mix!r}. Give shares of 0 or more that add up to 1.")
    return {kind: float(given[kind]) for kind in get_args(GoalKind) if given.get(kind)}
