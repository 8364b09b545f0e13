"""A clip's latents, and the rows of a column between them."""

from collections.abc import Sequence

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.errors import UsageError
from latentcache.sampling.backend import Backend, SampleIndices
from latentcache.sampling.fields import Clip
from latentcache.sampling.readers.base import Reader, plan_ragged
from latentcache.sampling.transform import Columns, FieldTransform
from latentcache.store.clips import RECORD
from latentcache.store.snapshot import StoredKey


class ClipList:
    """The clips of some episodes, which all the streams must share. Arrays have one per clip."""

    def __init__(self, streams: Sequence[StoredKey], episodes: Array) -> None:
        self.key, reads = streams[0].key, streams[0].stream.reads
        self.between: int = reads.get("step", 0) * reads["stride"]
        """Source frames from one latent to the next, or 0 unless the encoder is causal."""
        lines, self.texts = [], list[str]()
        for position in episodes.tolist():
            record = streams[0].episode(position, RECORD)
            if any(not np.array_equal(record, r.episode(position, RECORD)) for r in streams[1:]):
                raise UsageError(
                    f"{text.listing({rows.key for rows in streams})} are cut into different clips. "
                    "Sample them apart, or encode them with one --stride and --clip-frames."
                )
            for number, clip in enumerate(streams[0].clips(position)):
                lines.append((position, number, clip.start, clip.rows.start, clip.rows.stop))
                self.texts.append(clip.text)
        self.episodes, self.numbers, self.starts, self.rows, stops = np.array(lines).T
        self.latents = stops - self.rows


class ClipReader(Reader):
    def __init__(self, field: Clip, values: FieldTransform, clips: ClipList) -> None:
        self.values, self.suffixes = values, [*values.suffixes, "_is_pad"]
        self._episodes, longest = clips.episodes, int(clips.latents.max())
        length = field.latents or longest
        self._offsets: Array
        if values.tables[0].rows.stream.kind == "clips":
            if length < longest and not clips.between:
                raise UsageError(
                    f"{clips.key} has clips of {longest} latents, and its encoder is not known to "
                    f"be causal, so they cannot be cut to {length}. Give latents={longest} or more."
                )
            self._first, self._counts, self._offsets = clips.rows, clips.latents, np.arange(length)
        elif clips.between:
            self._first = clips.starts
            self._counts = (np.minimum(clips.latents, length) - 1) * clips.between
            self._offsets = (np.arange(length * clips.between) - clips.between).reshape(length, -1)
        else:
            raise UsageError(
                f"The encoder of {clips.key} is not known to be causal, so no frames lie between "
                f"its latents. Take {values.name!r} with a Window, from the clip's first frame."
            )
        self.rows = self._offsets.size

    def spoiled_clips(self) -> Array:
        episodes, frames = self.values.gaps()
        gaps, first = np.sort(episodes << 32 | frames), self._episodes << 32 | self._first
        spoiled: Array = np.searchsorted(gaps, first) < np.searchsorted(gaps, first + self._counts)
        return spoiled

    def plan(self, picks: SampleIndices, backend: Backend) -> Columns:
        counts = self._counts[picks.clips]
        # A clip of one frame takes no rows, and may begin where a short column has none.
        at = SampleIndices(picks.moment, picks.blocks, self._first[picks.clips] * (counts > 0))
        return plan_ragged(self.values, at, self._offsets, counts, backend)
