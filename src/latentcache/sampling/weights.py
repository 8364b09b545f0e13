"""Evaluate a user's `where` and `weights` for every sample, and draw samples by weight."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.errors import UsageError
from latentcache.sampling.indexing import as_python
from latentcache.sampling.lookup import RangeLookup
from latentcache.sampling.query import SampleQuery
from latentcache.sampling.rng import RngContext

PerEpisode = Callable[[int], ArrayLike]
"""Takes an episode's number, and returns one value for the episode or one for each frame."""

_SLOT_BITS = 24
_CHUNK = 1 << 16


class SampleWeights:
    """Draws samples in proportion to their weights. docs/format.md defines the draws.

    The samples lie side by side on a line, each as wide as its weight. The line is also cut into
    one equal *slot* for each sample, and an epoch draws one random point in every slot. So each
    epoch follows the weights closely, and equal weights serve every sample once.
    """

    def __init__(self, ends: Array) -> None:
        """`ends` says where each sample ends on the line. Users' pickles hold it."""
        self.ends = ends
        self._samples = RangeLookup(ends, steps=2)

    def draw(self, slots: Array, context: RngContext) -> Array:
        """Return the number of the sample that is drawn in each slot."""
        points = context.draw("weights") >> 32 - _SLOT_BITS
        points += slots << _SLOT_BITS
        return self._samples.find(points)


def evaluate_where(where: PerEpisode, query: SampleQuery) -> Array:
    """Return, for each sample, whether `where` keeps it."""
    keep = np.empty(query.index.size, bool)
    for samples, values in _evaluate("where", where, query, _mask_problem):
        keep[samples] = values
    if not keep.any():
        raise UsageError(
            f"`where` removes all {text.count(len(keep), 'sample')}. It must return True for the "
            "episodes or frames to keep."
        )
    return keep


def evaluate_weights(weights: PerEpisode, query: SampleQuery) -> Array:
    """Return the `ends` that a `SampleWeights` is made of."""
    sums = np.empty(query.index.size, np.float64)
    for samples, values in _evaluate("weights", weights, query, _weight_problem):
        sums[samples] = values
    with np.errstate(over="ignore"):
        total = float(np.cumsum(sums, out=sums)[-1])
    if not 0 < total < math.inf:
        raise UsageError(
            f"The weights of the {text.count(len(sums), 'sample')} add up to {total:g}. Give "
            "weights whose sum is finite and above 0."
        )
    ends = sums.view(np.int64)  # Each chunk is converted in place, which halves the memory.
    for start in range(0, len(sums), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        ends[chunk] = np.rint(sums[chunk] / total * (len(sums) << _SLOT_BITS))
    return ends


def _evaluate(
    option: str, function: PerEpisode, query: SampleQuery, find_problem: Callable[[Array], str]
) -> Iterator[tuple[slice, Array]]:
    """Call `function` for each episode that has samples. Yield their numbers and their values."""
    if not callable(function):
        raise UsageError(
            f"`{option}` cannot be a {type(function).__name__}. Give a function of the episode's "
            f"number, such as `{option}=lambda episode: values[episode]`."
        )
    snapshot, done = query.spec.snapshot, 0
    columns = [stored for stored in query.stores if stored.stream.kind == "frames"]
    for position, frames in query.index.frames_by_episode():
        number, length = int(snapshot.numbers[position]), int(snapshot.lengths[position])
        result = function(number)
        try:
            values = np.asarray(result if isinstance(result, np.ndarray) else as_python(result))
        except (TypeError, ValueError):  # For example, lists of different lengths.
            values = np.asarray(None)
        if values.shape == (length - 1,) and any(c.counts[position] < length for c in columns):
            # The values are those of a column that is one row short.
            values = np.append(values, np.zeros(1, values.dtype))
        if values.dtype.kind not in "biuf":
            problem = f"{text.shorten(repr(result))}. Return bools or numbers"
        elif values.shape not in ((), (length,)):
            problem = (
                f"values of shape {list(values.shape)}. Return a single value, or one for each of "
                f"its {text.count(length, 'frame')}"
            )
        else:
            problem = find_problem(values)
        if problem:
            raise UsageError(
                f"For {snapshot.manifest.unit} {number}, `{option}` returned {problem}."
            )
        yield slice(done, done + len(frames)), values.take(frames) if values.ndim else values
        done += len(frames)


def _mask_problem(values: Array) -> str:
    if values.dtype == bool or (is_valid := (values == 0) | (values == 1)).all():
        return ""
    return f"{_first_invalid(values, is_valid)}. Return True to keep a sample, or False"


def _weight_problem(values: Array) -> str:
    if (is_valid := (values >= 0) & (values < math.inf)).all():
        return ""
    return f"{_first_invalid(values, is_valid)}. Return finite weights of 0 or more"


def _first_invalid(values: Array, is_valid: Array) -> str:
    """Describe the first invalid value, as in "nan at frame 3"."""
    frame = int(is_valid.argmin())
    return f"{values[frame]:g} at frame {frame}" if values.ndim else f"{values:g}"
