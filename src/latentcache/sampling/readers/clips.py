"""Read a `Clip`: a clip's latents, or the rows of a column between them."""

from collections.abc import Sequence

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.errors import UsageError
from latentcache.sampling.backend import Backend, BatchEntries, SampleIndices
from latentcache.sampling.clip_records import clip_record
from latentcache.sampling.fields import Clip
from latentcache.sampling.readers.base import Reader, plan_ragged
from latentcache.sampling.transform import FieldTransform
from latentcache.store.snapshot import StoredKey
from latentcache.store.tables import read_clips


class ClipList:
    """The clips of some episodes. All the keys must be divided into the same clips.

    These attributes have an element for each clip: `episodes`, `numbers` (within the episode),
    `starts` (the first frame), `first_rows` (among the episode's latents), `latents` (their
    count) and `texts`.
    """

    def __init__(self, keys: Sequence[StoredKey], episodes: Array) -> None:
        first, *others = keys
        self.key = first.key
        stride = first.stream.reads["stride"]
        self.frames_per_latent = first.stream.reads.get("step", 0) * stride
        """The dataset's frames from one latent to the next, or 0 unless the encoder is causal."""
        self.texts: list[str] = []
        table = []
        for position in episodes.tolist():
            record = clip_record(first, position)
            if any(not np.array_equal(record, clip_record(key, position)) for key in others):
                raise UsageError(
                    f"{text.listing({each.key for each in keys})} are cut into different clips. "
                    "Sample them apart, or encode them with one --stride and --clip-frames."
                )
            tasks, segments = first.snapshot.tasks(position), first.snapshot.segments(position)
            for number, clip in enumerate(read_clips(record, stride, tasks, segments)):
                table.append((position, number, clip.start, clip.rows.start, clip.rows.stop))
                self.texts.append(clip.text)
        self.episodes, self.numbers, self.starts, self.first_rows, stop_rows = np.array(table).T
        self.latents = stop_rows - self.first_rows


class ClipReader(Reader):
    """Reads a range of consecutive rows for each clip, and pads the rest with zeros.

    `_first` and `_counts` give each clip's range within its episode's rows.
    """

    def __init__(self, field: Clip, transform: FieldTransform, clips: ClipList) -> None:
        self.suffixes = [*transform.suffixes, "_is_pad"]
        self.transform, self._episodes = transform, clips.episodes
        longest, step = int(clips.latents.max()), clips.frames_per_latent
        length = field.latents or longest
        if transform.stores[0].stored.stream.kind == "clips":
            if length < longest and not step:
                raise UsageError(
                    f"{clips.key} has clips of {longest} latents, and its encoder is not known to "
                    f"be causal, so they cannot be cut to {length}. Give latents={longest} or more."
                )
            self._first, self._counts = clips.first_rows, clips.latents
            self._offsets: Array = np.arange(length)
        elif step:
            # Each latent gets the `step` rows before it. The first one's offsets are negative,
            # so it gets only padding.
            self._first, self._counts = clips.starts, (np.minimum(clips.latents, length) - 1) * step
            self._offsets = (np.arange(length * step) - step).reshape(length, step)
        else:
            raise UsageError(
                f"The encoder of {clips.key} is not known to be causal, so no frames lie between "
                f"its latents. Take {transform.name!r} with a Window, from the clip's first frame."
            )
        self.rows_per_sample = self._offsets.size

    def nan_clips(self) -> Array:
        """Return, for each clip, whether it must be dropped for NaN or infinity in its rows."""
        episodes, rows = self.transform.nonfinite_rows()
        # Pack each episode and row into one integer, to search for them as pairs.
        bad, first = np.sort(episodes << 32 | rows), self._episodes << 32 | self._first
        has_nan: Array = np.searchsorted(bad, first) < np.searchsorted(bad, first + self._counts)
        return has_nan

    def plan(self, indices: SampleIndices, backend: Backend) -> BatchEntries:
        counts = self._counts[indices.clips]
        # A clip of one frame has no rows of a column, and may begin past the end of a column that
        # is one row short. Such a clip reads row 0, which is then replaced by padding.
        first_rows = np.where(counts, self._first[indices.clips], 0)
        first = SampleIndices(indices.context, indices.blocks, first_rows)
        return plan_ragged(self.transform, first, self._offsets, counts, backend)
