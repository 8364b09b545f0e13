"""Tell which frames each latent of a clip stream was made from, without reading the latents.

Numbering the samples needs this record for every episode. It shares a checksum with the episode's
latents, so checking it would read the whole cache before the first batch. But the record follows
from the episode table, which is checked already.
"""

import numpy as np

from latentcache._util.types import Array
from latentcache.scan.clip_spans import clip_spans
from latentcache.store.snapshot import StoredKey
from latentcache.store.tables import RECORD


def clip_record(stored: StoredKey, position: int) -> Array:
    """Return an episode's record, `[latents, 5]`.

    The stored record is used only if it is not the expected one, and then its block is checked.
    That happens if it is damaged, or if a model that is not causal gave clips of different sizes.
    """
    start, rows = int(stored.start[position]), int(stored.counts[position])
    unchecked = stored.checks.unchecked_file(int(stored.shard[position])).map(RECORD)
    expected = _expected_record(stored, position, rows)
    if np.array_equal(expected, unchecked[start : start + rows]):
        return expected
    return stored.episode(position, RECORD)


def _expected_record(stored: StoredKey, position: int, rows: int) -> Array:
    snapshot, reads = stored.snapshot, stored.stream.reads
    clips = clip_spans(int(snapshot.lengths[position]), snapshot.segments(position), reads)
    record = []
    for segment, start, end, frames, _ in clips:
        if step := reads.get("step"):  # The first latent has one frame, and the others `step`.
            ends = [(frames[0], frames[0]), *zip(frames[1::step], frames[step::step], strict=False)]
        else:
            ends = [(frames[0], frames[-1])] * (rows // len(clips))
        record += [(segment, start, end, first, last) for first, last in ends]
    return np.array(record, np.int64)
