"""Pair an episode's rows and frames by their times, for `--source-arg align=time`.

Each row gets the nearest frame of each camera. A row is left out if some camera has no frame
within half of its usual step, so a lost frame is never replaced by one from another moment.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from latentcache._util.hashing import Hasher, array_bytes, digest
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources.base import (
    PIECE_BYTES,
    Episode,
    EpisodeData,
    FramesInfo,
    Location,
    Source,
    count_mismatch,
    explain_read_errors,
)
from latentcache.sources.clocks import Clock, read_clocks
from latentcache.sources.orientation import Orientation, orientations_of

_TOLERANCE = 0.55
"""The farthest that a frame may be from its row, in the camera's steps. It allows for jitter."""


class _Choice(NamedTuple):
    """The rows of an episode, or the frames of one camera, that remain after alignment."""

    episode: Episode
    """The episode as the unaligned source reads it: its length counts all such rows or frames."""
    numbers: Array
    """The number of the row or frame for each aligned row. They never fall, and may repeat."""

    @property
    def digest(self) -> str:
        """The digest of `numbers`, or "" if alignment changes nothing."""
        if np.array_equal(self.numbers, np.arange(self.episode.length)):
            return ""
        return Hasher(array_bytes(self.numbers.astype("<i8"))).hexdigest()


class _Alignment(NamedTuple):
    choices: dict[str | None, _Choice]
    """The choice for each camera, and under None for the rows."""
    clock: Clock | None
    """The times of the aligned rows."""


class AlignedSource:
    """A source whose rows and frames are paired by time. Episodes that agree keep their digests."""

    def __init__(self, unaligned: Source) -> None:
        self.unaligned = unaligned

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unaligned, name)

    @cached_property
    def episodes(self) -> Sequence[Episode]:
        """The episodes with their aligned lengths. Finding those reads all times of the dataset."""
        return [
            replace(episode, length=len(found.choices[None].numbers))
            if isinstance(found := self._alignments[episode.number], _Alignment)
            else episode
            for episode in self.unaligned.episodes
        ]

    def locate(self, episode: Episode, camera: str | None) -> Location:
        # The times in any of the episode's files decide which rows remain.
        choices = self._alignment(episode).choices
        places = {
            key: self.unaligned.locate(choice.episode, key) for key, choice in choices.items()
        }
        files = dict.fromkeys(file for place in places.values() for file in place.files)
        return Location(tuple(files), (camera, places[camera].selector, choices[camera].digest))

    def rows(self, episode: Episode) -> EpisodeData:
        whole, kept = self._alignment(episode).choices[None]
        data = self.unaligned.rows(whole)
        columns = {
            name: values[kept if len(values) == whole.length else kept[:-1]]
            for name, values in data.columns.items()
        }

        def row_at(frame: int) -> int:
            return int(np.searchsorted(kept, frame))

        tasks = {row_at(frame): task for frame, task in data.tasks if frame <= kept[-1]}
        segments = [(row_at(start), row_at(stop), words) for start, stop, words in data.segments]
        segments = [segment for segment in segments if segment[0] < segment[1]]
        return data._replace(columns=columns, tasks=list(tasks.items()), segments=segments)

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        choice = self._alignment(episode).choices[camera]
        info = self.unaligned.probe(choice.episode, camera)
        return info._replace(digest=digest(info.digest, choice.digest)) if choice.digest else info

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        whole, wanted = self._alignment(episode).choices[camera]
        count = 0
        for frames in self.unaligned.frames(whole, camera):
            first, stop = np.searchsorted(wanted, (count, count + len(frames)))
            piece = max(1, PIECE_BYTES // frames[0].nbytes)
            for start in range(first, stop, piece):
                yield frames[wanted[start : min(start + piece, stop)] - count]
            count += len(frames)
        if count != whole.length:
            raise count_mismatch(count, whole.length)

    def orientations(self, episode: Episode, camera: str) -> Sequence[Orientation]:
        whole, wanted = self._alignment(episode).choices[camera]
        found = orientations_of(self.unaligned, whole, camera)
        return [found[number] for number in wanted] if len(found) > 1 else found

    def row_clock(self, episode: Episode) -> Clock | None:
        """Return the times of an episode's aligned rows, if it has any times."""
        return self._alignment(episode).clock

    def _alignment(self, episode: Episode) -> _Alignment:
        if isinstance(found := self._alignments[episode.number], SourceError):
            raise type(found)(*found.args)
        return found

    @cached_property
    def _alignments(self) -> dict[int, _Alignment | SourceError]:
        """Each episode's alignment, or the reason why it has none, by number."""
        found: dict[int, _Alignment | SourceError] = {}
        for episode in self.unaligned.episodes:
            try:
                with explain_read_errors():
                    found[episode.number] = _align(self.unaligned, episode)
            except SourceError as error:
                found[episode.number] = type(error)(*error.args)  # This holds no traceback.
        return found


def _align(source: Source, episode: Episode) -> _Alignment:
    """Choose an episode's rows and frames. A camera without times has frame i in row i."""
    columns = source.rows(episode).columns if episode.length else {}
    clocks = read_clocks(source, episode, source.cameras, columns)
    for clock in clocks.values():
        if (np.diff(clock.seconds) < 0).any():
            raise SourceError(f"the times of {clock.name} run backwards, so it cannot be aligned")
    # Rows without times go with the first camera that has as many frames as there are rows.
    whole = (clock for clock in clocks.values() if len(clock.seconds) == episode.length)
    rows = clocks.pop(None, None) or next(whole, None)
    numbers = np.arange(len(rows.seconds) if rows else episode.length)
    choices = dict.fromkeys([None, *source.cameras], _Choice(episode, numbers))
    if rows is None:
        return _Alignment(choices, None)
    is_kept = np.ones(len(numbers), bool)
    for camera, clock in clocks.items():
        nearest = np.searchsorted((clock.seconds[:-1] + clock.seconds[1:]) / 2, rows.seconds)
        is_kept &= np.abs(clock.seconds[nearest] - rows.seconds) <= _TOLERANCE * clock.step
        choices[camera] = _Choice(replace(episode, length=len(clock.seconds)), nearest)
    if not is_kept.any():
        raise SourceError("at none of its rows' times do all cameras have a frame")
    choices = {key: c._replace(numbers=c.numbers[is_kept]) for key, c in choices.items()}
    return _Alignment(choices, rows._replace(seconds=rows.seconds[is_kept]))
