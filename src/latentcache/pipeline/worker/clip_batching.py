"""Encoding all clips of an episode during one pass over its frames."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from latentcache._util.kinds import Reads
from latentcache._util.types import Array
from latentcache.encoders.base import Batch
from latentcache.encoders.kinds import ClipEncoder
from latentcache.pipeline.tasks import Task
from latentcache.pipeline.worker.batching import Batcher, PendingBatch, TaskRows, naming
from latentcache.pipeline.worker.inputs import InputChunk, Items, wanted_frames
from latentcache.scan.clip_spans import ClipSpan
from latentcache.store.clips import RECORD


@dataclass(eq=False)
class _ClipProgress:
    cut: ClipSpan
    done: int = 0
    """Frames encoded."""
    waiting: list[Array] = field(default_factory=list)
    state: list[Any] = field(default_factory=list)
    launched: list[PendingBatch] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return self.done == len(self.cut.frames)


class _Pass:
    """Segments may overlap or be out of order, so several clips can be under way."""

    def __init__(self, task: Task) -> None:
        self.unwritten = deque(map(_ClipProgress, task.cuts))
        self._unstarted = deque(sorted(self.unwritten, key=lambda clip: clip.cut.start))
        self._started: list[_ClipProgress] = []
        self._numbers = iter(wanted_frames(task).tolist())

    def deal(self, frames: Items) -> list[_ClipProgress]:
        """Hand each frame to the clips that hold it, and return all that are under way."""
        self._started = [clip for clip in self._started if not clip.finished]
        for frame, number in zip(frames, self._numbers, strict=False):
            while self._unstarted and self._unstarted[0].cut.start <= number:
                self._started.append(self._unstarted.popleft())
            for clip in self._started:
                if number in clip.cut.frames:
                    clip.waiting.append(frame[None])
        return self._started


class ClipBatcher(Batcher):
    """Each clip has a state of its own. For a causal model, a batch is its next few frames."""

    encoder: ClipEncoder
    _frames_per_cpu_batch = 16

    def launches(self, pieces: Iterator[InputChunk]) -> Iterator[PendingBatch]:
        passes: dict[Task, _Pass] = {}
        for task, frames in pieces:
            if task not in passes:
                passes[task] = _Pass(task)
            for clip in passes[task].deal(frames):
                with naming(task):
                    self._advance(task, clip)
            # A block holds its clips in the source's order.
            unwritten = passes[task].unwritten
            while unwritten:
                yield from unwritten[0].launched
                unwritten[0].launched.clear()
                if not unwritten[0].finished:
                    break
                unwritten.popleft()
            if not unwritten or not len(frames):
                del passes[task]

    def _advance(self, task: Task, clip: _ClipProgress) -> None:
        frames = clip.cut.frames
        while clip.waiting:
            count = self.encoder.next_chunk(
                clip.done, len(frames), self._batch_size(clip.waiting[0])
            )
            if count > len(clip.waiting):
                return
            encode = partial(
                self.encoder.encode_chunk, self._stack(clip.waiting[:count]), clip.state
            )
            least = self.encoder.next_chunk(clip.done, len(frames), 1)
            if outputs := self._try(encode, count, least=least):
                rows = len(next(iter(outputs.values())))
                record = _record(clip.cut, frames[clip.done :][:count], rows, task.stream.reads)
                clip.launched.append(partial(_share, task, self._fetch(outputs), record, count))
                del clip.waiting[:count]
                clip.done += count
        if clip.finished:
            clip.state.clear()

    def _trial(self, first: Items) -> tuple[Batch, int]:
        count = self.encoder.canary_frames
        return [self._stack([first[:1]] * count)], count


def _record(cut: ClipSpan, frames: range, rows: int, reads: Reads) -> Array:
    """Unless a model is known to be causal, any of its rows may depend on all the frames."""
    each = len(frames) // rows
    spans = [frames[r * each :][:each] for r in range(rows)] if "step" in reads else [frames] * rows
    return np.array([(*cut[:3], span[0], span[-1]) for span in spans], np.int64)


def _share(
    task: Task, wait: Callable[[], dict[str, Array]], record: Array, frames: int
) -> list[TaskRows]:
    return [TaskRows(task, wait() | {RECORD: record}, frames)]
