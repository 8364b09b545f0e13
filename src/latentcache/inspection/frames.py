"""What only decoding shows: damage, black and frozen cameras, and duplicate episodes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from latentcache._util import text
from latentcache._util.hashing import Hasher, raw
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.scan.scanner import EpisodeScan, Problem
from latentcache.sources import Source
from latentcache.sources.base import explain_read_errors

_CELLS = (32, 32)
"""Frames are judged by the means of these, in which noise and compression average out."""
_BLACK = 12
_STILL = 3
"""Both in levels of 255."""
_LEAST_FRAMES, _LEAST_SECONDS = 8, 5


class Seen(NamedTuple):
    digest: str
    black: int
    """Frames."""
    still: range
    """The longest run of frames that all look like its first, and are not black."""


Entry = dict[str, Seen | Problem]
"""By camera."""


def examine(source: Source, found: EpisodeScan) -> Entry:
    entry: Entry = {}
    for camera in found.cameras:
        try:
            with explain_read_errors():
                entry[camera] = _watch(source.frames(found.episode, camera))
        except SourceError as error:
            entry[camera] = Problem(camera, str(error))
    return entry


def _watch(pieces: Iterable[Array]) -> Seen:
    hasher, black, longest = Hasher(), 0, range(0)
    start, held = 0, None
    for at, frame in enumerate(frame for piece in pieces for frame in piece):
        hasher.update(raw(frame))
        cells = np.asarray(Image.fromarray(frame).resize(_CELLS, Image.Resampling.BOX), np.int16)
        if cells.max() <= _BLACK:
            black, held = black + 1, None
        elif held is None or np.abs(cells - held).max() > _STILL:
            start, held = at, cells
        elif at + 1 - start > len(longest):
            longest = range(start, at + 1)
    return Seen(hasher.hexdigest(), black, longest)


class FrameChecks:
    def __init__(self, source: Source) -> None:
        self._fps, self._unit = source.fps, source.unit
        self._black: dict[str, dict[int, int]] = defaultdict(dict)
        self._frozen: dict[str, dict[int, range]] = defaultdict(dict)
        self._same_frames: dict[object, list[int]] = defaultdict(list)
        self._same_rows: dict[object, list[int]] = defaultdict(list)

    def add(self, found: EpisodeScan, entry: Entry) -> None:
        number, digests = found.episode.number, []
        least = min(found.episode.length / 2, _LEAST_SECONDS * (self._fps or np.inf))
        for camera, seen in sorted(entry.items()):
            if isinstance(seen, Problem):
                found.problems[camera] = seen
                continue
            digests.append((camera, seen.digest))
            if seen.black:
                self._black[camera][number] = seen.black
            if len(seen.still) >= max(least, _LEAST_FRAMES):
                self._frozen[camera][number] = seen.still
        if digests and None not in found.problems:
            # Samples often ask several questions of one picture.
            self._same_frames[*digests, found.labels].append(number)
        if found.distinctive:
            self._same_rows[found.content].append(number)

    def warnings(self) -> Iterator[str]:
        remedy = "Leave it out with --cameras, or those with --episodes."
        for camera, counts in sorted(self._black.items()):
            frames = text.count(sum(counts.values()), "frame")
            where = text.some_episodes(counts, self._unit)
            yield f"{camera} is black in {frames} of {where}. {remedy}"
        for camera, runs in sorted(self._frozen.items()):
            worst = max(sorted(runs), key=lambda number: len(runs[number]))
            yield (
                f"{camera} is frozen, or nothing moves, in {text.some_episodes(runs)}: longest in "
                f"frames {text.spans(runs[worst])} of episode {worst}. {remedy}"
            )
        twins = {tuple(sorted(numbers)) for numbers in self._same_frames.values()}
        alike = {tuple(sorted(numbers)) for numbers in self._same_rows.values()} - twins
        for groups, what in ((twins, "frames"), (alike, "columns")):
            for numbers in sorted(group for group in groups if len(group) > 1):
                yield (
                    f"The same {what} are in {text.some_episodes(numbers, self._unit)}. Keep one, "
                    "or a split may put a copy on each side."
                )
