"""The records that say what rows belong to: an episode's texts, a sample's labels, and clips."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from latentcache._util.hashing import digest
from latentcache._util.types import Array
from latentcache.store.shards import RowSpec

Tasks = tuple[tuple[int, str], ...]
"""Each task text of an episode, with the frame at which it starts."""
Segments = tuple[tuple[int, int, str], ...]
"""Each segment of an episode, as its first frame, its end (exclusive) and its text."""


def task_at(tasks: Tasks, frame: int) -> str | None:
    """Return the task that applies at a frame, or None if no task has started by then."""
    return next((task for start, task in tasks[::-1] if start <= frame), None)


def texts_of(tasks: Tasks, segments: Segments) -> list[str]:
    """Return an episode's distinct texts, starting with the task at frame 0.

    If there is no task at frame 0, the list starts with the empty text.
    """
    texts = [*(task for _, task in tasks), *(text for _, _, text in segments)]
    return list(dict.fromkeys([task_at(tasks, 0) or "", *texts]))


def text_digest(text: str) -> str:
    """Return the input digest of a text's block."""
    return digest("text", text)


def text_uid(text: str) -> int:
    """Return a text's id. A text stream's index uses it where others use an episode's uid."""
    return int(text_digest(text)[:16], 16)


class SampleLabels(NamedTuple):
    """What the episode table stores about one labelled sample."""

    labels: dict[str, Any]
    metadata: Sequence[str]
    """The names of the labels that are meant for a model."""
    pictures: object
    """The sample's images, as the label file lists them."""

    def line(self) -> str:
        """Return the line of JSON that the episode table stores."""
        return json.dumps(self._asdict(), sort_keys=True, separators=(",", ":"))


def parse_labels(line: str) -> SampleLabels:
    """Parse the result of `SampleLabels.line`. An ordinary episode's empty line gives no labels."""
    return SampleLabels(**json.loads(line)) if line else SampleLabels({}, (), None)


RECORD = "frames"
"""The name of the tensor that records which frames each latent was made from."""
RECORD_SPEC = RowSpec("int64", (5,))
"""A latent's record holds its clip's segment index, start and end, followed by the first and the
last frame that this latent adds to the latents before it."""


@dataclass(frozen=True, kw_only=True)
class ClipInfo:
    """One clip of an episode: frames that a video encoder encoded together.

    `Cache.clips` returns these. A latent depends on the frames before it in its clip, so use a
    clip's latents together, or only its first few. All frames are counted from the start of the
    episode.

    Example:
        cache = lc.open("video-cache")
        clip = cache.clips("wan/top", episode=0)[0]
        latents = cache.read("wan/top", episode=0)[clip.rows]
        print(clip.text, clip.frames, latents.shape)
    """

    start: int
    """The first frame of the range that the clip was taken from."""
    end: int
    """The end of that range, which is one more than its last frame."""
    text: str
    """The text of the clip's segment. If the episode has no segments, it is the task at `start`,
    or empty if there is no task."""
    frames: range
    """The frames that the encoder saw. The step of this range is the stride."""
    rows: slice
    """The clip's latents, as a slice of the array that `Cache.read` returns for the episode."""
    latent_frames: tuple[range, ...]
    """For each latent, the frames that it covers and the latents before it do not."""


def read_clips(record: Array, stride: int, tasks: Tasks, segments: Segments) -> list[ClipInfo]:
    """Return an episode's clips, given the `[latents, 5]` record of its latents."""
    # A new clip begins at each row whose segment or start differs from the previous row's.
    first_rows = np.flatnonzero(np.r_[True, (record[1:, :2] != record[:-1, :2]).any(1)]).tolist()
    clips = []
    for first, stop in zip(first_rows, [*first_rows[1:], len(record)], strict=True):
        segment, start, end = record[first, :3].tolist()
        added = tuple(range(low, high + 1, stride) for low, high in record[first:stop, 3:].tolist())
        clip = ClipInfo(
            start=start,
            end=end,
            text=segments[segment][2] if segments else task_at(tasks, start) or "",
            frames=range(start, added[-1].stop, stride),
            rows=slice(first, stop),
            latent_frames=added,
        )
        clips.append(clip)
    return clips
