"""Reads a task's input and prepares it for the encoder, on the CPU."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache._util.user_code import explain_failure
from latentcache.encoders.base import Encoder
from latentcache.encoders.kinds import PreparedSample, SampleEncoder
from latentcache.encoders.preprocess import prepare_cameras, prepare_variants
from latentcache.pipeline.plan import Task, TaskInputs
from latentcache.pipeline.tiles import read_cameras
from latentcache.pipeline.worker.long_episodes import read_in_threads
from latentcache.scan.scanner import decode
from latentcache.sources.base import PIECE_BYTES

Items = Array | Sequence[Any]
"""Some of a task's input: an array of frames or rows, or a list of texts or samples."""
_NOT_THE_DATA = (
    "The frames were decoded, so the dataset is not at fault. Try another --size or "
    "--interpolation, or report this."
)


class InputChunk(NamedTuple):
    """The next items of one task."""

    task: Task
    items: Items

    @property
    def nbytes(self) -> int:
        if isinstance(self.items, np.ndarray):
            return self.items.nbytes
        samples = (item for item in self.items if isinstance(item, PreparedSample))
        return sum(image.nbytes for sample in samples for image in sample.images)


def read_items(
    inputs: TaskInputs, task: Task, encoder: Encoder, threads: int = 1
) -> Iterator[Items]:
    """Yield a task's items in order, a few at a time. A bad episode raises `SourceError`.

    A long video is decoded by up to `threads` threads.
    """
    stream, scanner, settings = task.stream, inputs.scanner, encoder.settings

    def prepare(*cameras: Array) -> Array:
        doing = f"Preparing the frames of {scanner.source.unit} {task.episode.number}"
        with explain_failure(doing, remedy=_NOT_THE_DATA):
            if not settings.variants:
                return prepare_cameras(cameras, settings.size_for(stream.reads), settings)
            # The input's digest is the seed, so that two blocks of one input stay interchangeable.
            return prepare_variants(cameras[0], task.input, settings)

    if stream.kind == "texts":
        yield [task.text]
    elif stream.parent:
        rows = inputs.parents.rows(stream, task.input)
        step = max(1, PIECE_BYTES // rows[:1].nbytes)
        yield from (rows[at : at + step].astype(np.float32) for at in range(0, len(rows), step))
    elif isinstance(encoder, SampleEncoder):
        images = [prepare(one)[0] for one in decode(scanner.source, task.episode, stream.input)]
        scanner.require_unchanged(task.episode, stream.input)
        yield [encoder.sample(images, task.labels or {})]
    elif threads > 1 and len(stream.cameras) == 1 and stream.frame_size:
        yield from read_in_threads(scanner, task, prepare, wanted_frames(task), threads)
    else:
        yield from read_cameras(scanner, task.episode, stream.cameras, prepare, wanted_frames(task))


def wanted_frames(task: Task) -> Array:
    """Return the numbers of the frames that a task needs, in ascending order and each once."""
    spans = [clip.frames for clip in task.clips] or [range(task.episode.length)]
    spans += [range(clip.end - 1, clip.end) for clip in task.clips if clip.padding]
    return np.unique(np.concatenate([np.arange(s.start, s.stop, s.step) for s in spans]))
