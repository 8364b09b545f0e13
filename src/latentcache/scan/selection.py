"""Which of a source's episodes a command is about."""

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
    """Single numbers and the names of splits must exist. Ranges take whatever lies in them."""

    numbers: frozenset[int] = frozenset()
    ranges: tuple[range, ...] = ()
    splits: frozenset[str] = frozenset()

    @classmethod
    def parse(cls, episodes: EpisodesLike | None) -> "Selection":
        if episodes is None:
            return cls(ranges=(range(_NO_END),))
        try:
            if isinstance(episodes, slice | range) and episodes.step in (None, 1):
                episodes = ":".join(
                    "" if end is None else str(end) for end in (episodes.start, episodes.stop)
                )
            if not isinstance(episodes, str):
                given = episodes if isinstance(episodes, Iterable) else [episodes]
                return cls(frozenset(map(operator.index, given)))  # type: ignore[arg-type]
            numbers, ranges, splits = set(), [], set()
            for term in episodes.replace(" ", "").split(","):
                if bounds := re.fullmatch(r"([0-9]*):([0-9]*)", term):
                    ranges.append(range(int(bounds[1] or 0), int(bounds[2] or _NO_END)))
                elif re.fullmatch(r"[\w.-]*[^\W\d][\w.-]*", term):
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
        known = {split for episode in episodes for split in episode.splits}
        if odd := self.splits - known:
            own = f", or the source's splits: {text.listing(known)}" if known else ""
            raise UsageError(
                f"episodes cannot be {text.listing(odd)!r}. Give numbers and ranges, such as 0:50 "
                f"or 3,7,20:{own}."
            )
        picked = [
            episode
            for episode in episodes
            if episode.number in self.numbers
            or self.splits & {*episode.splits}
            or any(episode.number in r for r in self.ranges)
        ]
        unknown = self.numbers - {episode.number for episode in picked}
        if unknown or not picked:
            what = text.episode_list(unknown) if unknown else "episodes in that selection"
            raise NotFoundError(
                f"The source has no {what}. Choose among: {text.spans(e.number for e in episodes)}."
            )
        return picked

    def __str__(self) -> str:
        ranges = (f"{r.start}:{'' if r.stop == _NO_END else r.stop}" for r in self.ranges)
        return ",".join([*map(str, sorted(self.numbers)), *ranges, *sorted(self.splits)])


def parse_cameras(cameras: str | Sequence[str] | None) -> list[str] | None:
    if isinstance(cameras, str):
        return [name.strip() for name in cameras.split(",")]
    return list(cameras) if cameras else None
