"""Finds what only decoding shows: damage, black and frozen cameras, and duplicate episodes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from latentcache._util import text
from latentcache._util.hashing import Hasher, array_bytes
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.scan.scanner import EpisodeScan, Problem
from latentcache.sources import Source
from latentcache.sources.base import explain_read_errors

_GRID = (32, 32)
"""A frame is first averaged down to this many cells, which evens out noise and compression."""
_BLACK_LEVEL = 12
"""A frame is black if no cell is brighter than this, out of 255."""
_STILL_LEVEL = 3
"""Two frames look the same if no cell differs by more than this, out of 255."""
_FROZEN_FRAMES, _FROZEN_SECONDS = 8, 5
"""A camera is frozen if its frames look the same for this many seconds or for half the episode,
whichever is shorter, and for at least this many frames."""


class VideoSummary(NamedTuple):
    """What the frames of one camera in one episode look like."""

    digest: str
    """The digest of the decoded pixels."""
    black_frames: int
    still: range
    """The longest run of frames that are not black, and all look like the first of the run."""


ByCamera = dict[str, VideoSummary | Problem]
"""For each camera of an episode, the summary of its frames, or why they cannot be decoded."""


def summarise_frames(source: Source, scan: EpisodeScan) -> ByCamera:
    """Decode every frame of the cameras in which the scan of an episode found no problem."""
    summaries: ByCamera = {}
    for camera in scan.cameras:
        try:
            with explain_read_errors():
                summaries[camera] = _summarise_video(source.frames(scan.episode, camera))
        except SourceError as error:
            summaries[camera] = Problem(camera, str(error))
    return summaries


def _summarise_video(chunks: Iterable[Array]) -> VideoSummary:
    hasher = Hasher()
    black_frames = 0
    longest_run = range(0)
    run_start, run_cells = 0, None  # The first frame of the current run of similar frames.
    for at, frame in enumerate(frame for chunk in chunks for frame in chunk):
        hasher.update(array_bytes(frame))
        cells = np.asarray(Image.fromarray(frame).resize(_GRID, Image.Resampling.BOX), np.int16)
        if cells.max() <= _BLACK_LEVEL:
            black_frames += 1
            run_cells = None
        elif run_cells is None or np.abs(cells - run_cells).max() > _STILL_LEVEL:
            run_start, run_cells = at, cells
        elif at + 1 - run_start > len(longest_run):
            longest_run = range(run_start, at + 1)
    return VideoSummary(hasher.hexdigest(), black_frames, longest_run)


class FrameChecks:
    """Collects the summaries of the episodes' frames, in any order, and warns about them."""

    def __init__(self, source: Source) -> None:
        self._fps, self._unit = source.fps, source.unit
        # These two are keyed by camera, and then by episode number.
        self._black: dict[str, dict[int, int]] = defaultdict(dict)
        self._frozen: dict[str, dict[int, range]] = defaultdict(dict)
        # These two group the episodes' numbers by the digests of their content.
        self._by_frames: dict[object, list[int]] = defaultdict(list)
        self._by_columns: dict[object, list[int]] = defaultdict(list)

    def add(self, scan: EpisodeScan, summaries: ByCamera) -> None:
        """Add one episode. A camera that could not be decoded is added to `scan.problems`."""
        number = scan.episode.number
        frozen_length = min(scan.episode.length / 2, _FROZEN_SECONDS * (self._fps or np.inf))
        digests = []
        for camera, summary in sorted(summaries.items()):
            if isinstance(summary, Problem):
                scan.problems[camera] = summary
                continue
            digests.append((camera, summary.digest))
            if summary.black_frames:
                self._black[camera][number] = summary.black_frames
            if len(summary.still) >= max(frozen_length, _FROZEN_FRAMES):
                self._frozen[camera][number] = summary.still
        if digests and None not in scan.problems:
            # Labelled samples often ask several questions about one image, and are no duplicates.
            self._by_frames[*digests, scan.labels].append(number)
        if scan.distinctive:
            self._by_columns[scan.content].append(number)

    def warnings(self) -> Iterator[str]:
        """Yield the warnings about black cameras, frozen cameras and duplicate episodes."""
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
        same_frames = {tuple(sorted(numbers)) for numbers in self._by_frames.values()}
        same_columns = {tuple(sorted(numbers)) for numbers in self._by_columns.values()}
        for groups, what in ((same_frames, "frames"), (same_columns - same_frames, "columns")):
            for numbers in sorted(group for group in groups if len(group) > 1):
                yield (
                    f"The same {what} are in {text.some_episodes(numbers, self._unit)}. Keep one, "
                    "or a split may put a copy on each side."
                )
