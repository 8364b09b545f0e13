"""Check that an episode's columns are as long as those of the dataset's other episodes."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from latentcache.errors import SourceError
from latentcache.sources.io.arrays import LazyArrays


class UsualRows:
    """Learns from a few episodes which arrays are columns, and how many rows each should have.

    A column may have one row fewer than the episode has frames, but then it must in all episodes.
    Otherwise a lost frame or a lost row could pass unnoticed.
    """

    def __init__(self) -> None:
        self._seen: dict[str, Counter[int]] = defaultdict(Counter)
        self._reasons: dict[tuple[str, int], str | None] = {}
        self.shortfalls: dict[str, int] = {}
        """For each column, the usual number of frames minus its number of rows."""
        self.left_out: dict[str, str] = {}
        """For each other array, the reason why it is no column."""

    def add(self, arrays: LazyArrays, length: int, left_out: Mapping[str, str]) -> None:
        """Add an episode of `length` frames. `left_out` says which of its arrays are no columns."""
        for key, array in sorted(arrays.items()):
            name = key.replace("/", ".")
            counts = self._seen[name]
            counts[length - array.rows] += 1
            self._reasons[name, length - array.rows] = left_out.get(name)
            # In a tie, prefer a shortfall that a column is allowed to have.
            usual = max(counts, key=lambda rows: (counts[rows], rows in (0, 1), rows))
            if reason := self._reasons[name, usual]:
                self.left_out[name] = reason
                self.shortfalls.pop(name, None)
            else:
                self.shortfalls[name] = usual
                self.left_out.pop(name, None)

    def check(self, arrays: LazyArrays, length: int) -> None:
        """Raise `SourceError` if a column of an episode of `length` frames has unusual rows."""
        for key, array in sorted(arrays.items()):
            name = key.replace("/", ".")
            if name in self.shortfalls and array.rows != length - self.shortfalls[name]:
                raise SourceError(
                    array.fault
                    or f"it has {length} frames, so its {name} should have "
                    f"{length - self.shortfalls[name]} rows, and has {array.rows}"
                )
