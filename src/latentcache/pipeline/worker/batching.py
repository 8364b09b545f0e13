"""Passes items through an encoder, in batches that fit its device.

A batcher only starts work on the device, and leaves it to another thread to wait for the rows. So
an accelerator never idles while rows are written.
"""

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
from latentcache.encoders.base import COUNTS, Encoder, EncoderBatch, Outputs, concatenate
from latentcache.encoders.devices import is_out_of_memory, release_memory
from latentcache.encoders.kinds import ClipEncoder
from latentcache.errors import EncoderError, warn
from latentcache.pipeline.plan import Task
from latentcache.pipeline.worker.inputs import InputChunk, Items, wanted_frames
from latentcache.scan.clip_spans import ClipSpan
from latentcache.store.shards import tensor_name, variants_of
from latentcache.store.tables import RECORD

_VALUES_PER_FRAME = 3 * 224 * 224
_FRAMES_PER_ACCELERATOR_BATCH = 128
_MOST_ITEMS_PER_BATCH = {"cpu": 64, "accelerator": 512}
_TEXTS_OR_SAMPLES_PER_BATCH = 8


class TaskRows(NamedTuple):
    """The next rows of one task's block."""

    task: Task
    tensors: dict[str, Array]
    items: int
    """The number of the task's items that gave these rows."""


PendingBatch = Callable[[], Iterable[TaskRows]]
"""Waits for a batch that runs on the device, and returns its rows. Any thread may call it."""
_Wait = Callable[[], dict[str, Array]]


class Batcher:
    """Encodes items that are independent of each other, in batches that span tasks."""

    _frames_per_cpu_batch = 8
    """For frames of 224x224. With twice as many, a ViT's activations cause constant page faults."""

    def __init__(self, encoder: Encoder, batch_size: int | None) -> None:
        self.encoder, self._limit = encoder, batch_size
        self.passes_per_item = 1 + (encoder.settings.variants or 0)
        self.on_cpu, self._cuda = encoder.device.type == "cpu", encoder.device.type == "cuda"

    def start_batches(self, chunks: Iterator[InputChunk]) -> Iterator[PendingBatch]:
        """Start a batch whenever one is full, and yield a function that waits for its rows."""
        for batch in self._batches(chunks):
            try:
                wait = self._fetch(self._encode(self._stack([chunk.items for chunk in batch])))
            except EncoderError:
                for task, items in batch:  # Find the task that the model fails on.
                    with _naming_errors(task):
                        self._encode(self._stack([items]))
                raise
            yield partial(_split_by_task, [(task, len(items)) for task, items in batch], wait)

    def seconds_per_item(self, first: Items) -> float:
        """Time the model on a batch of copies of the first item."""
        batch, count = self._timing_batch(first)
        self.encoder.model()
        for _ in range(1 if self.on_cpu else 2):  # An accelerator needs warming up.
            started = time.perf_counter()
            self._fetch(self._encode(batch))()
        return (time.perf_counter() - started) / count

    def _timing_batch(self, first: Items) -> tuple[EncoderBatch, int]:
        """Return a batch to time the model on, and the number of items in it."""
        enough_for_a_cpu = 4 if isinstance(first, np.ndarray) else 1
        count = enough_for_a_cpu if self.on_cpu else self._batch_size(first)
        return self._stack([first[:1]] * count), count

    def _batch_size(self, items: Items) -> int:
        """Return the user's batch size, or else one that is smaller for larger frames."""
        if not isinstance(items, np.ndarray):
            return self._limit or _TEXTS_OR_SAMPLES_PER_BATCH
        kind = "cpu" if self.on_cpu else "accelerator"
        usual = self._frames_per_cpu_batch if self.on_cpu else _FRAMES_PER_ACCELERATOR_BATCH
        fitting = usual * _VALUES_PER_FRAME // items[0].size
        return self._limit or max(1, min(fitting, _MOST_ITEMS_PER_BATCH[kind]))

    def _batches(self, chunks: Iterator[InputChunk]) -> Iterator[list[InputChunk]]:
        """Regroup chunks into batches. Only arrays of one shape and type can share a batch."""
        filling: dict[object, list[InputChunk]] = {}
        for task, items in chunks:
            group = (items.shape[1:], items.dtype) if isinstance(items, np.ndarray) else None
            while len(items):
                batch = filling.setdefault(group, [])
                room = max(1, self._batch_size(items) - sum(len(chunk.items) for chunk in batch))
                batch.append(InputChunk(task, items[:room]))
                if room <= len(items):
                    yield filling.pop(group)
                items = items[room:]
        yield from filling.values()

    def _stack(self, chunks: Sequence[Items]) -> EncoderBatch:
        if not isinstance(first := chunks[0], np.ndarray):
            return [item for chunk in chunks for item in chunk]
        shape = (sum(map(len, chunks)), *first.shape[1:])
        batch = torch.empty(shape, dtype=getattr(torch, first.dtype.name), pin_memory=self._cuda)
        np.concatenate(chunks, out=batch.numpy())
        return batch

    def _encode(self, batch: EncoderBatch) -> Outputs:
        """Encode a batch, in several slices if it has to be smaller to fit in memory."""
        results, done = [], 0
        while done < len(batch):
            items = batch[done : done + (self._limit or len(batch))]
            if outputs := self._try(partial(self.encoder.encode, items), len(items), least=1):
                results.append(outputs)
                done += len(items)
        return concatenate(results) if len(results) > 1 else results[0]

    def _try(self, encode: Callable[[], Outputs], count: int, *, least: int) -> Outputs | None:
        """Encode `count` items. If memory runs out, halve the batch size for good, and return None.

        A batch of only `least` items cannot be made smaller, so then the error is raised.
        """
        try:
            return encode()
        except EncoderError as error:
            if count <= least or not is_out_of_memory(error.__cause__):
                raise
        # The traceback refers to the activations, so they can be freed only outside the handler.
        release_memory(self.encoder.device)
        self._limit = count // 2
        warn(f"{self.encoder.device} ran out of memory. Going on with batches of {self._limit}.")
        return None

    def _fetch(self, outputs: Outputs) -> _Wait:
        """Start copying outputs to the CPU. The returned function waits for them."""
        copies = {name: rows.to("cpu", non_blocking=self._cuda) for name, rows in outputs.items()}
        device = self.encoder.device
        copied = torch.cuda.current_stream(device).record_event() if self._cuda else None

        def wait() -> dict[str, Array]:
            if copied is not None:
                copied.synchronize()
            return {tensor_name(name): to_array(rows) for name, rows in copies.items()}

        return wait


class VariantBatcher(Batcher):
    """Encodes frames together with their variants.

    The model gets each frame followed by its variants, as if all were frames. The variants' rows
    are then moved to tensors of their own, of shape `[frames, variants, ...]`.
    """

    def start_batches(self, chunks: Iterator[InputChunk]) -> Iterator[PendingBatch]:
        leftovers: dict[Task, dict[str, Array]] = {}
        passes = self.passes_per_item

        def regroup(pending: PendingBatch) -> Iterator[TaskRows]:
            for task, tensors, _ in pending():
                if early := leftovers.pop(task, None):
                    tensors = {n: np.concatenate([early[n], rows]) for n, rows in tensors.items()}
                frames, rest = divmod(len(next(iter(tensors.values()))), passes)
                if rest:  # The batch ended among a frame's variants.
                    leftovers[task] = {name: rows[-rest:] for name, rows in tensors.items()}
                separated: dict[str, Array] = {}
                for name, rows in tensors.items():
                    grouped = rows[: frames * passes].reshape(frames, passes, *rows.shape[1:])
                    separated |= {name: grouped[:, 0], variants_of(name): grouped[:, 1:]}
                if frames:
                    yield TaskRows(task, separated, frames)

        return (partial(regroup, pending) for pending in super().start_batches(chunks))


@contextmanager
def _naming_errors(task: Task) -> Iterator[None]:
    """Add to an `EncoderError` which episode, sample or text it occurred on."""
    try:
        yield
    except EncoderError as error:
        number, kind = task.episode.number, task.stream.kind
        what = {"texts": f"the text {text.quote(task.text)}", "samples": f"sample {number}"}
        raise EncoderError(f"On {what.get(kind, f'episode {number}')}: {error}") from error


def _split_by_task(owners: list[tuple[Task, int]], wait: _Wait) -> Iterator[TaskRows]:
    """Divide a batch's rows among its tasks. `owners` has each task's number of items.

    An item gives one row, unless the output `COUNTS` says otherwise, as it does for tokens.
    """
    tensors, item, start = wait(), 0, 0
    counts = tensors.pop(tensor_name(COUNTS), None)
    for task, items in owners:
        stop = start + (items if counts is None else int(counts[item : item + items].sum()))
        yield TaskRows(task, {name: rows[start:stop] for name, rows in tensors.items()}, items)
        item, start = item + items, stop


@dataclass(eq=False)
class _ClipProgress:
    """How far the encoding of one clip has got."""

    span: ClipSpan
    done: int = 0
    """The number of frames that the encoder has been given."""
    waiting: list[Array] = field(default_factory=list)
    """The frames that are decoded, but too few for the encoder's next chunk."""
    state: list[Any] = field(default_factory=list)
    """What a causal model carries over from one chunk to the next."""
    pending: list[PendingBatch] = field(default_factory=list)
    """The chunks that were started on the device, and have not been passed on to be written."""

    @property
    def finished(self) -> bool:
        return self.done == self.span.length


class _EpisodeClips:
    """The clips of one task, during a single pass over its episode's frames.

    Clips may overlap, and segments may be out of order, so several clips can be under way at once.
    """

    def __init__(self, task: Task) -> None:
        self.unwritten = deque(map(_ClipProgress, task.clips))
        self._unstarted = deque(sorted(self.unwritten, key=lambda clip: clip.span.start))
        self._started: list[_ClipProgress] = []
        self._numbers = iter(wanted_frames(task).tolist())

    def distribute(self, frames: Items) -> list[_ClipProgress]:
        """Give each frame to the clips that contain it, and return the clips that are under way."""
        self._started = [clip for clip in self._started if not clip.finished]
        for frame, number in zip(frames, self._numbers, strict=False):
            while self._unstarted and self._unstarted[0].span.start <= number:
                self._started.append(self._unstarted.popleft())
            for clip in self._started:
                if number in clip.span.frames:
                    clip.waiting.append(frame[None])
                if number == clip.span.end - 1:
                    clip.waiting += [frame[None]] * clip.span.padding
        return self._started


class ClipBatcher(Batcher):
    """Encodes all clips of an episode while its frames are decoded once.

    A batch never mixes clips. For a causal model, it is the next few frames of one clip.
    """

    encoder: ClipEncoder
    _frames_per_cpu_batch = 16

    def start_batches(self, chunks: Iterator[InputChunk]) -> Iterator[PendingBatch]:
        episodes: dict[Task, _EpisodeClips] = {}
        for task, frames in chunks:
            if task not in episodes:
                episodes[task] = _EpisodeClips(task)
            for clip in episodes[task].distribute(frames):
                with _naming_errors(task):
                    self._advance(task, clip)
            # A block holds its clips in the source's order, so a clip waits for those before it.
            unwritten = episodes[task].unwritten
            while unwritten:
                yield from unwritten[0].pending
                unwritten[0].pending.clear()
                if not unwritten[0].finished:
                    break
                unwritten.popleft()
            if not unwritten or not len(frames):
                del episodes[task]

    def _advance(self, task: Task, clip: _ClipProgress) -> None:
        """Start as many chunks of a clip as its waiting frames can fill."""
        frames, length = clip.span.frames, clip.span.length
        if "clip_step" in task.stream.reads and len(clip.waiting) < length:
            return  # A causal model's state for each of many clips would fill the device.
        while clip.waiting:
            batch_size = self._batch_size(clip.waiting[0])
            count = self.encoder.next_chunk(clip.done, length, batch_size)
            if count > len(clip.waiting):
                return
            chunk = self._stack(clip.waiting[:count])
            encode = partial(self.encoder.encode_chunk, chunk, clip.state)
            least = self.encoder.next_chunk(clip.done, length, 1)
            if outputs := self._try(encode, count, least=least):
                rows = len(next(iter(outputs.values())))
                record = _record(clip.span, frames[clip.done :][:count], rows, task.stream.reads)
                clip.pending.append(partial(_clip_rows, task, self._fetch(outputs), record, count))
                del clip.waiting[:count]
                clip.done += count
        if clip.finished:
            clip.state.clear()

    def _timing_batch(self, first: Items) -> tuple[EncoderBatch, int]:
        count = self.encoder.canary_frames
        return [self._stack([first[:1]] * count)], count


def _record(clip: ClipSpan, frames: range, rows: int, reads: Reads) -> Array:
    """Return each row's segment, its clip's start and end, and its own first and last frame.

    Unless the model is known to be causal, any row may depend on all of the frames.
    """
    each = len(frames) // rows
    spans = [frames[r * each :][:each] for r in range(rows)] if "step" in reads else [frames] * rows
    return np.array([(clip.segment, clip.start, clip.end, s[0], s[-1]) for s in spans], np.int64)


def _clip_rows(task: Task, wait: _Wait, record: Array, frames: int) -> list[TaskRows]:
    return [TaskRows(task, wait() | {RECORD: record}, frames)]
