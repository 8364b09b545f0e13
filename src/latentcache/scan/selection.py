"""Reads `--episodes` and `--cameras`, which choose the part of a source that a command uses."""

import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from latentcache._util import text
from latentcache.errors import NotFoundError, UsageError
from latentcache.sources import Episode

EpisodesLike = str | int | slice | Iterable[int]

_NO_END = 1 << 62


@dataclass(frozen=True)
class Selection:
    """A choice of episodes, by single numbers, ranges and the names of the source's splits.

    Each single number and each split must exist. A range takes whichever episodes lie in it.
    """

    numbers: frozenset[int] = frozenset()
    ranges: tuple[range, ...] = ()
    splits: frozenset[str] = frozenset()

    @classmethod
    def parse(cls, episodes: EpisodesLike | None) -> "Selection":
        """Read text such as `3,7,20:` or `train`, a number, a slice or numbers. None means all."""
        if episodes is None:
            return cls(ranges=(range(_NO_END),))
        try:
            if isinstance(episodes, slice | range) and episodes.step in (None, 1):
                ends = episodes.start, episodes.stop
                episodes = ":".join("" if end is None else str(end) for end in ends)
            if not isinstance(episodes, str):
                given = episodes if isinstance(episodes, Iterable) else [episodes]
                return cls(frozenset(map(operator.index, given)))  # type: ignore[arg-type]
            numbers, ranges, splits = set(), [], set()
            for term in episodes.replace(" ", "").split(","):
                if bounds := re.fullmatch(r"([0-9]*):([0-9]*)", term):
                    ranges.append(range(int(bounds[1] or 0), int(bounds[2] or _NO_END)))
                elif re.fullmatch(r"[\w.-]*[^\W\d][\w.-]*", term):  # A word that has a letter.
                    splits.add(term)
                else:
                    numbers.add(int(term))
            return cls(frozenset(numbers), tuple(ranges), frozenset(splits))
        except (TypeError, ValueError):
            raise UsageError(
                f"episodes cannot be {episodes!r}. Give the source's numbers, and ranges that "
                "exclude their end, such as 0:50 or 3,7,20:."
            ) from None

    def pick(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Return the selected episodes. Raise if there are none, or if a named one is missing."""
        known = {split for episode in episodes for split in episode.splits}
        if unknown_splits := self.splits - known:
            choices = f", or the source's splits: {text.listing(known)}" if known else ""
            raise UsageError(
                f"episodes cannot be {text.listing(unknown_splits)!r}. Give numbers and ranges, "
                f"such as 0:50 or 3,7,20:{choices}."
            )
        picked = list(filter(self._includes, episodes))
        unknown = self.numbers - {episode.number for episode in picked}
        if unknown or not picked:
            what = text.episode_list(unknown) if unknown else "episodes in that selection"
            raise NotFoundError(
                f"The source has no {what}. Choose among: {text.spans(e.number for e in episodes)}."
            )
        return picked

    def _includes(self, episode: Episode) -> bool:
        by_number = any(episode.number in numbers for numbers in (self.numbers, *self.ranges))
        return by_number or not self.splits.isdisjoint(episode.splits)

    def __str__(self) -> str:
        """Write the selection as `parse` reads it. An empty one becomes an empty range."""
        ranges = (f"{r.start}:{'' if r.stop == _NO_END else r.stop}" for r in self.ranges)
        return ",".join([*map(str, sorted(self.numbers)), *ranges, *sorted(self.splits)]) or "0:0"


def parse_cameras(cameras: str | Sequence[str] | None) -> list[str] | None:
    """Read text such as `top,wrist`, or a sequence of names. None means all cameras."""
    if isinstance(cameras, str):
        return [name.strip() for name in cameras.split(",")]
    return list(cameras) if cameras else None
