"""Passing items through an encoder, in batches that fit its device."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from latentcache._util import text
from latentcache._util.arrays import to_array
from latentcache._util.kinds import Reads
from latentcache._util.types import Array
from latentcache.encoders.base import COUNTS, Batch, Encoder, Outputs, join
from latentcache.encoders.kinds import ClipEncoder
from latentcache.errors import EncoderError, warn
from latentcache.pipeline.tasks import Task
from latentcache.pipeline.worker.inputs import InputChunk, Items, wanted_frames
from latentcache.scan.clip_spans import ClipSpan
from latentcache.store.clips import RECORD
from latentcache.store.shards import tensor_name, variants_of

_VALUES_PER_FRAME = 3 * 224 * 224
_FRAMES_PER_ACCELERATOR_BATCH = 128
_MOST_ITEMS_PER_BATCH = {"cpu": 64, "accelerator": 512}
_TEXTS_OR_SAMPLES_PER_BATCH = 8


class TaskRows(NamedTuple):
    """The next rows of a task's block."""

    task: Task
    tensors: dict[str, Array]
    items: int
    """How many of the task's items gave them."""


PendingBatch = Callable[[], Iterable[TaskRows]]
"""Waits for work that has been started on the device. Any thread may call it."""


class Batcher:
    """Fills batches across episodes and cameras."""

    _frames_per_cpu_batch = 8
    """Of the usual size. With twice as many, a ViT's activations keep faulting in fresh pages."""

    def __init__(self, encoder: Encoder, batch_size: int | None) -> None:
        self.encoder, self._limit = encoder, batch_size
        self.passes_per_item = 1 + (encoder.settings.variants or 0)
        self.on_cpu, self._cuda = (encoder.device.type == kind for kind in ("cpu", "cuda"))

    def launches(self, pieces: Iterator[InputChunk]) -> Iterator[PendingBatch]:
        for batch in self._batches(pieces):
            try:
                wait = self._fetch(self._encode(self._stack([piece.items for piece in batch])))
            except EncoderError:
                for task, items in batch:  # Find out whom the model fails on.
                    with naming(task):
                        self._encode(self._stack([items]))
                raise
            yield partial(_share_out, [(task, len(items)) for task, items in batch], wait)

    def seconds_per_item(self, first: Items) -> float:
        """Time the model on copies of one item."""
        batch, count = self._trial(first)
        self.encoder.model()
        for _ in range(1 if self.on_cpu else 2):  # An accelerator needs warming up.
            started = time.perf_counter()
            self._fetch(self._encode(batch))()
        return (time.perf_counter() - started) / count

    def _trial(self, first: Items) -> tuple[Batch, int]:
        few = 4 if isinstance(first, np.ndarray) else 1  # These keep a CPU busy.
        count = few if self.on_cpu else self._batch_size(first)
        return self._stack([first[:1]] * count), count

    def _batch_size(self, items: Items) -> int:
        if not isinstance(items, np.ndarray):
            return self._limit or _TEXTS_OR_SAMPLES_PER_BATCH
        kind = "cpu" if self.on_cpu else "accelerator"
        usual = self._frames_per_cpu_batch if self.on_cpu else _FRAMES_PER_ACCELERATOR_BATCH
        fitting = usual * _VALUES_PER_FRAME // items[0].size
        return self._limit or max(1, min(fitting, _MOST_ITEMS_PER_BATCH[kind]))

    def _batches(self, pieces: Iterator[InputChunk]) -> Iterator[list[InputChunk]]:
        filling: dict[object, list[InputChunk]] = {}
        for task, items in pieces:
            alike = (items.shape[1:], items.dtype) if isinstance(items, np.ndarray) else None
            while len(items):
                batch = filling.setdefault(alike, [])
                room = max(1, self._batch_size(items) - sum(len(piece.items) for piece in batch))
                batch.append(InputChunk(task, items[:room]))
                if room <= len(items):
                    yield filling.pop(alike)
                items = items[room:]
        yield from filling.values()

    def _stack(self, pieces: Sequence[Items]) -> Batch:
        if not isinstance(first := pieces[0], np.ndarray):
            return [item for piece in pieces for item in piece]
        shape = (sum(map(len, pieces)), *first.shape[1:])
        batch = torch.empty(shape, dtype=getattr(torch, first.dtype.name), pin_memory=self._cuda)
        np.concatenate(pieces, out=batch.numpy())
        return batch

    def _encode(self, batch: Batch) -> Outputs:
        parts, done = [], 0
        while done < len(batch):
            part = batch[done : done + (self._limit or len(batch))]
            if outputs := self._try(partial(self.encoder.encode, part), len(part), least=1):
                parts.append(outputs)
                done += len(part)
        return join(parts) if len(parts) > 1 else parts[0]

    def _try(self, encode: Callable[[], Outputs], count: int, *, least: int) -> Outputs | None:
        """None if the device ran out of memory, which halves the batch size for good."""
        try:
            return encode()
        except EncoderError as error:
            if count <= least or not isinstance(error.__cause__, torch.OutOfMemoryError):
                raise
        # Only here, outside the handler, has the traceback let go of the activations.
        torch.cuda.empty_cache()
        self._limit = count // 2
        warn(f"{self.encoder.device} ran out of memory. Going on with batches of {self._limit}.")
        return None

    def _fetch(self, outputs: Outputs) -> Callable[[], dict[str, Array]]:
        """Start copying outputs to the CPU. The returned function waits for them."""
        copies = {name: rows.to("cpu", non_blocking=self._cuda) for name, rows in outputs.items()}
        copied = (
            torch.cuda.current_stream(self.encoder.device).record_event() if self._cuda else None
        )

        def wait() -> dict[str, Array]:
            if copied is not None:
                copied.synchronize()
            return {tensor_name(name): to_array(rows) for name, rows in copies.items()}

        return wait


class VariantBatcher(Batcher):
    """Variants pass through the model as frames, each after its own, and are then set apart."""

    def launches(self, pieces: Iterator[InputChunk]) -> Iterator[PendingBatch]:
        waiting: dict[Task, dict[str, Array]] = {}
        each = self.passes_per_item

        def regroup(launch: PendingBatch) -> Iterator[TaskRows]:
            for task, tensors, _ in launch():
                if early := waiting.pop(task, None):
                    tensors = {n: np.concatenate([early[n], rows]) for n, rows in tensors.items()}
                frames, rest = divmod(len(next(iter(tensors.values()))), each)
                if rest:  # The batch ended among a frame's variants.
                    waiting[task] = {name: rows[-rest:] for name, rows in tensors.items()}
                apart: dict[str, Array] = {}
                for name, rows in tensors.items():
                    grouped = rows[: frames * each].reshape(frames, each, *rows.shape[1:])
                    apart |= {name: grouped[:, 0], variants_of(name): grouped[:, 1:]}
                if frames:
                    yield TaskRows(task, apart, frames)

        return (partial(regroup, launch) for launch in super().launches(pieces))


@contextmanager
def naming(task: Task) -> Iterator[None]:
    try:
        yield
    except EncoderError as error:
        number, kind = task.episode.number, task.stream.kind
        what = {"texts": f"the text {text.quote(task.text)}", "samples": f"sample {number}"}
        raise EncoderError(f"On {what.get(kind, f'episode {number}')}: {error}") from error


def _share_out(
    owners: list[tuple[Task, int]], wait: Callable[[], dict[str, Array]]
) -> Iterator[TaskRows]:
    tensors, item, start = wait(), 0, 0
    counts = tensors.pop(tensor_name(COUNTS), None)
    for task, items in owners:
        stop = start + (items if counts is None else int(counts[item : item + items].sum()))
        yield TaskRows(task, {name: rows[start:stop] for name, rows in tensors.items()}, items)
        item, start = item + items, stop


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
