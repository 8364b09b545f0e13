"""What an encoder is given for a task, read and prepared on the CPU."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache.encoders.base import Encoder
from latentcache.encoders.kinds import Sample, SampleEncoder
from latentcache.encoders.variants import prepare_variants
from latentcache.pipeline.tasks import Task
from latentcache.scan.parent_rows import ParentRows
from latentcache.scan.scanner import SourceScanner, read_frames
from latentcache.sources.base import PIECE_BYTES, explain_read_errors

Items = Array | Sequence[Any]
"""Frames or rows as an array, and texts or samples as a list."""


class InputChunk(NamedTuple):
    task: Task
    items: Items

    @property
    def nbytes(self) -> int:
        if isinstance(self.items, np.ndarray):
            return self.items.nbytes
        samples = (item for item in self.items if isinstance(item, Sample))
        return sum(image.nbytes for sample in samples for image in sample.images)


def read_items(
    scanner: SourceScanner, parents: ParentRows, task: Task, encoder: Encoder
) -> Iterator[Items]:
    """Yield a task's items in order. Raises `SourceError` for a bad episode."""
    stream = task.stream
    prepare = partial(encoder.prepare, reads=stream.reads)
    if encoder.settings.variants:
        # Seeded by the input, so that blocks of one input stay interchangeable.
        prepare = partial(prepare_variants, seed=task.input, settings=encoder.settings)
    if stream.kind == "texts":
        yield [task.text]
    elif stream.parent:
        rows = parents.rows(stream, task.input)
        few = max(1, PIECE_BYTES // rows[:1].nbytes)
        yield from (rows[at : at + few].astype(np.float32) for at in range(0, len(rows), few))
    elif isinstance(encoder, SampleEncoder):
        with explain_read_errors():
            images = [prepare(one)[0] for one in scanner.source.frames(task.episode, stream.input)]
        scanner.require_unchanged(task.episode, stream.input)
        yield [encoder.sample(images, task.labels or {})]
    else:
        yield from read_frames(scanner, task.episode, stream.input, prepare, wanted_frames(task))


def wanted_frames(task: Task) -> Array:
    """Ascending, and each once however many clips hold it."""
    spans = [cut.frames for cut in task.cuts] or [range(task.episode.length)]
    return np.unique(np.concatenate([np.arange(s.start, s.stop, s.step) for s in spans]))
