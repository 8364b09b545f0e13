"""Reads one episode in several threads, for when there are too few episodes to fill the cores."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress

import numpy as np

from latentcache._util.parallel import ParallelReader
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.pipeline.plan import Task
from latentcache.scan.scanner import SourceScanner, read_frames
from latentcache.sources.base import explain_read_errors
from latentcache.sources.runs import FrameRun, runs_of

_BYTES_PER_RUN = 32 << 20
"""The size of a run's prepared frames. Each run opens its video again, so it must not be short."""
_BYTES_AHEAD_PER_THREAD = 2 * _BYTES_PER_RUN


def read_in_threads(
    scanner: SourceScanner,
    task: Task,
    prepare: Callable[[Array], Array],
    wanted: Array,
    threads: int,
) -> Iterator[Array]:
    """Yield what `read_frames` does for a task's camera, while `threads` each decode a run."""
    episode, camera = task.episode, task.stream.input
    assert task.stream.frame_size
    frame_bytes = prepare(np.zeros((1, *task.stream.frame_size, 3), np.uint8)).nbytes
    passed_on = 0

    def read(run: FrameRun) -> Iterator[tuple[int, Array]]:
        """Yield prepared chunks, each after the number of wanted frames up to its end."""
        count = run.start
        with explain_read_errors():
            for frames in run.frames:
                first, stop = np.searchsorted(wanted, (count, count + len(frames)))
                kept = frames if stop - first == len(frames) else frames[wanted[first:stop] - count]
                count += len(frames)
                if first < stop:
                    yield stop, prepare(kept)

    # Some videos cannot be decoded from each of their keyframes. So after an error, it is left to
    # `read_frames` to find out whether the episode is bad.
    with suppress(SourceError):
        with explain_read_errors():
            runs = runs_of(scanner.source, episode, camera, max(1, _BYTES_PER_RUN // frame_bytes))
        if len(runs) > 1:
            reader = ParallelReader(
                runs,
                read,
                frames=None,
                threads=min(threads, len(runs)),
                ahead=_BYTES_AHEAD_PER_THREAD,
                size_of=lambda piece: piece[1].nbytes,
            )
            with closing(reader.pieces()) as pieces:
                for stop, chunk in pieces:
                    if stop < len(wanted):
                        passed_on = stop
                        yield chunk
            scanner.require_unchanged(episode, camera)
            yield chunk  # Like `read_frames`, this holds the last chunk back until all is well.
            return
    yield from read_frames(scanner, episode, camera, prepare, wanted[passed_on:])
