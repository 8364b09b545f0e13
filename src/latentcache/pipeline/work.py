"""Running an encoder: threads decode and resize ahead of it, and another writes behind it."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch

from latentcache.encoders.frame import FrameEncoder, Outputs
from latentcache.errors import EncoderError, SourceError, warn
from latentcache.pipeline.feed import Feed
from latentcache.pipeline.plan import Plan, Task
from latentcache.pipeline.sink import Sink
from latentcache.pipeline.survey import Problem, SourceChanged, Survey
from latentcache.progress import Advance
from latentcache.sources import Episode
from latentcache.sources.base import count_mismatch, explain_read_errors
from latentcache.store.shards import tensor_name
from latentcache.store.tensorfile import Array, numpy_dtype

_PIXELS_PER_BATCH = {"cpu": 16 * 224 * 224, "accelerator": 128 * 224 * 224}
_MOST_FRAMES_PER_BATCH = {"cpu": 64, "accelerator": 512}
_BYTES_AHEAD_PER_THREAD = 16 << 20
_BATCHES_BEHIND = 2


class Piece(NamedTuple):
    task: Task
    frames: Array


class Runner:
    """Encodes batches, and halves the batch size for good when the device runs out of memory."""

    def __init__(self, encoder: FrameEncoder, batch_size: int | None) -> None:
        self.encoder, self._limit = encoder, batch_size
        self._cuda = encoder.device.type == "cuda"

    def batch_size(self, frames: Array) -> int:
        kind = "cpu" if self.encoder.device.type == "cpu" else "accelerator"
        fitting = _PIXELS_PER_BATCH[kind] // (frames.shape[2] * frames.shape[3])
        return self._limit or max(1, min(fitting, _MOST_FRAMES_PER_BATCH[kind]))

    def launch(self, pieces: Sequence[Array]) -> Callable[[], dict[str, Array]]:
        """Start encoding. The returned function waits for the rows, from any thread."""
        shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
        batch = torch.empty(shape, dtype=torch.uint8, pin_memory=self._cuda)
        np.concatenate(pieces, out=batch.numpy())
        outputs = {
            tensor_name(name): output.to("cpu", non_blocking=self._cuda)
            for name, output in self._encode(batch).items()
        }
        copied = (
            torch.cuda.current_stream(self.encoder.device).record_event() if self._cuda else None
        )

        def wait() -> dict[str, Array]:
            if copied is not None:
                copied.synchronize()
            return {name: _to_numpy(output) for name, output in outputs.items()}

        return wait

    def _encode(self, batch: torch.Tensor) -> Outputs:
        if len(batch) <= (self._limit or len(batch)):
            try:
                return self.encoder.encode(batch)
            except EncoderError as error:
                if len(batch) == 1 or not isinstance(error.__cause__, torch.OutOfMemoryError):
                    raise
            # Only here, outside the handler, has the traceback let go of the activations.
            torch.cuda.empty_cache()
            self._limit = len(batch) // 2
            warn(
                f"{self.encoder.device} ran out of memory. Going on with batches of {self._limit}."
            )
        assert self._limit
        halves = [self._encode(half) for half in batch.split(self._limit)]
        return {name: torch.cat([half[name] for half in halves]) for name in halves[0]}


def encode_tasks(
    plan: Plan, tasks: Sequence[Task], runner: Runner, sink: Sink, advance: Advance
) -> None:
    survey = plan.census.survey

    def read(task: Task) -> Iterator[Piece | tuple[Task, Problem]]:
        camera = plan.streams[task.stream].input
        try:
            for frames in read_prepared(survey, task.episode, camera, runner.encoder):
                yield Piece(task, frames)
        except SourceError as error:
            survey.require_unchanged(task.episode, camera)
            yield task, Problem(camera, str(error))

    def store(pieces: list[tuple[Task, int]], wait: Callable[[], Mapping[str, Array]]) -> None:
        outputs, start = wait(), 0
        for task, count in pieces:
            sink.write(task, {name: rows[start : start + count] for name, rows in outputs.items()})
            start += count
        advance(start)

    feed = Feed(
        tasks,
        read,
        frames=lambda task: task.rows,
        threads=survey.threads,
        ahead=_BYTES_AHEAD_PER_THREAD,
        weigh=lambda piece: piece.frames.nbytes if isinstance(piece, Piece) else 0,
    )
    writes: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1, "latentcache-write") as writer, closing(feed.pieces()) as pieces:

        def sound_pieces() -> Iterator[Piece]:
            for piece in pieces:
                if isinstance(piece, Piece):
                    yield piece
                else:
                    writes.append(writer.submit(sink.fail, *piece))

        for batch in _batches(sound_pieces(), runner.batch_size):
            wait = runner.launch([piece.frames for piece in batch])
            writes.append(writer.submit(store, [(t, len(frames)) for t, frames in batch], wait))
            while writes and (len(writes) > _BATCHES_BEHIND or writes[0].done()):
                writes.popleft().result()
        for write in writes:
            write.result()


def read_prepared(
    survey: Survey, episode: Episode, camera: str, encoder: FrameEncoder
) -> Iterator[Array]:
    """Yield resized frames. The last come only once their count and their files prove right."""
    held, count = [], 0
    with explain_read_errors():
        for frames in survey.source.frames(episode, camera):
            count += len(frames)
            if count < episode.length:
                yield encoder.prepare(frames)
            elif count == episode.length:
                held.append(encoder.prepare(frames))
    if count != episode.length:
        raise count_mismatch(count, episode.length)
    survey.require_unchanged(episode, camera)
    yield from held


def estimate_seconds(plan: Plan, tasks: Sequence[Task], runner: Runner) -> float:
    """Time the decoder and the model on the first frames of each camera."""
    survey, seconds = plan.census.survey, 0.0
    on_cpu = runner.encoder.device.type == "cpu"
    per_frame: dict[tuple[int, ...], float] = {}
    for name in dict.fromkeys(task.stream for task in tasks):
        own = [task for task in tasks if task.stream == name]
        camera = plan.streams[name].input
        timings = (_time_decoding(survey, task, camera, runner.encoder) for task in own)
        if (timing := next(filter(None, timings), None)) is None:
            continue
        first, decoding = timing
        if first.shape[1:] not in per_frame:
            # A few frames keep a CPU busy. An accelerator needs a whole batch, and warming up.
            batch = np.repeat(first[:1], 4 if on_cpu else runner.batch_size(first), axis=0)
            for _ in range(1 if on_cpu else 2):
                started = time.perf_counter()
                runner.launch([batch])()
            per_frame[first.shape[1:]] = (time.perf_counter() - started) / len(batch)
        stages = decoding / survey.threads, per_frame[first.shape[1:]]
        seconds += sum(task.rows for task in own) * (sum(stages) if on_cpu else max(stages))
    return seconds


def _time_decoding(
    survey: Survey, task: Task, camera: str, encoder: FrameEncoder
) -> tuple[Array, float] | None:
    """An episode's first frames and the seconds for each further one, unless it is bad."""
    try:
        pieces = read_prepared(survey, task.episode, camera, encoder)
        first = next(pieces)
        started, count = time.perf_counter(), 0
        for frames in pieces:
            count += len(frames)
            if time.perf_counter() - started > 0.5:
                break
    except (SourceError, SourceChanged):
        return None
    return first, (time.perf_counter() - started) / max(count, 1)


def _batches(pieces: Iterator[Piece], size: Callable[[Array], int]) -> Iterator[list[Piece]]:
    """Regroup pieces into full batches of one frame size, across episodes and cameras."""
    filling: dict[tuple[int, ...], list[Piece]] = {}
    for task, frames in pieces:
        while len(frames):
            batch = filling.setdefault(frames.shape[1:], [])
            room = max(1, size(frames) - sum(len(piece.frames) for piece in batch))
            batch.append(Piece(task, frames[:room]))
            if room <= len(frames):
                yield filling.pop(frames.shape[1:])
            frames = frames[room:]
    yield from filling.values()


def _to_numpy(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return tensor.numpy()
