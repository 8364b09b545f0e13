"""stable-worldmodel's Lance tables."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from latentcache._util import limits, text
from latentcache._util.hashing import stat_signature
from latentcache._util.plugins import import_extra
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources import names
from latentcache.sources.base import Episode, Location, Source
from latentcache.sources.io.array_source import TASK_NAMES, ArraySource
from latentcache.sources.io.arrays import LazyArray
from latentcache.sources.io.cameras import VideoCamera
from latentcache.sources.io.video import Content, VideoReader


def detect(path: Path) -> Source | None:
    tables = filter(is_table, names.visible(path.glob("*.lance")))
    found = [table for table in tables if not table.stem.endswith(("_videos", "_episodes"))]
    if not (table := path if is_table(path) else names.only(found, path, "Lance tables")):
        return None

    return open_lance(table)


def is_table(path: Path) -> bool:
    return (path / "_versions").is_dir()


_ROWS_PER_READ = 64


class _LanceTable:
    """One version, whatever is written later."""

    def __init__(self, path: Path, *needed: str) -> None:
        lance = import_extra("lance", "lance", f"Reading {path}", SourceError)
        self.path, self.opened = path, stat_signature(sorted((path / "_versions").iterdir()))
        self.data = lance.dataset(str(path))
        self.names: list[str] = self.data.schema.names
        if lacking := set(needed) - set(self.names):
            raise SourceError(
                f"{path} is not in stable-worldmodel's layout: it lacks {text.listing(lacking)}. "
                "Convert it, or name another dataset."
            )
        fragments = self.data.get_fragments()
        self._files = [[path / "data" / file.path for file in f.data_files()] for f in fragments]
        self._ends = np.cumsum([fragment.count_rows() for fragment in fragments], dtype=np.int64)
        self.rows = int(self._ends[-1]) if fragments else 0
        limits.require_count(self.rows, limits.ROWS, "rows")

    def whole(self, column: str) -> Any:
        return self.data.to_table([column])[column]

    def files(self, rows: Array) -> tuple[Path, ...]:
        fragments = np.unique(np.searchsorted(self._ends, rows, side="right"))
        return tuple(file for fragment in fragments for file in self._files[fragment])

    def flat(self, column: str, order: Array) -> LazyArray:
        """The column's rows, in this order."""
        from latentcache.sources.io.arrow import is_numeric, to_numpy

        numeric = is_numeric(self.data.schema.field(column).type)

        def fetch(start: int, stop: int) -> Array:
            values = self.data.take(order[start:stop], [column])[column]
            if numeric:
                return to_numpy(values)
            return np.fromiter(values.to_pylist(), object, len(values))

        first = fetch(0, 1)
        return LazyArray(
            rows=len(order),
            shape=first.shape[1:],
            dtype=first.dtype,
            fetch=fetch,
            files=lambda start, stop: self.files(order[start:stop]),
            chunk=_ROWS_PER_READ,
        )


class _Blobs(VideoCamera):
    """A camera whose videos are cells of a table."""

    def __init__(self, camera: str, reader: VideoReader, table: _LanceTable, rows: dict[int, int]):
        super().__init__(camera, reader, {})
        self._table, self._rows = table, rows

    def locate(self, episode: Episode) -> Location:
        row = self._row(episode)
        return Location(
            self._table.files(np.array([row])), (row, episode.length, self._table.opened)
        )

    def _find(self, episode: Episode) -> tuple[Path, Content]:
        row = self._row(episode)

        def content() -> io.BytesIO:
            [blob] = self._table.data.take_blobs("video_bytes", indices=[row])
            limits.require_bytes(blob.size(), limits.READ_BYTES, "its video")
            with blob:
                return io.BytesIO(blob.read())

        return self._table.path / f"the video in row {row}", content

    def _row(self, episode: Episode) -> int:
        if episode.number not in self._rows:
            raise SourceError(f"{self._table.path.name} has no video of it")
        return self._rows[episode.number]


def open_lance(path: Path) -> Source:
    from latentcache.sources.io.arrow import to_numpy

    table = _LanceTable(path, "episode_idx", "step_idx")
    episodes, steps = (to_numpy(table.whole(name)).ravel() for name in ("episode_idx", "step_idx"))
    # An update or a compaction may move rows, so their order is the one that they state.
    order = np.lexsort((steps, episodes))
    episodes, steps = episodes[order], steps[order]
    if len(twice := episodes[1:][(np.diff(episodes) == 0) & (np.diff(steps) == 0)]):
        raise SourceError(
            f"In {path}, the rows of {text.some_episodes(twice.tolist())} repeat a `step_idx`, and "
            "have no order. If two tables were joined, give each episode its own `episode_idx`."
        )
    if not ((episodes >= 0) & (episodes % 1 == 0) & (steps >= 0)).all():
        raise SourceError(f"{path} has rows without an episode or a step. Correct them.")
    numbers, starts, lengths = np.unique(episodes, return_index=True, return_counts=True)
    limits.require_count(len(numbers), limits.EPISODES, "episodes")
    reader = VideoReader()
    reels = dict(_reels(path, reader))
    depth = dict.fromkeys(filter(names.is_depth, reels), names.NAMED_AS_DEPTH)
    tasks, opened = _tasks(path)
    return ArraySource(
        format="swm-lance",
        path=path,
        arrays={name: table.flat(name, order) for name in table.names if table.rows},
        starts=starts.tolist(),
        lengths=lengths.tolist(),
        numbers=numbers.astype(int).tolist(),
        reels={name: reel for name, reel in reels.items() if name not in depth},
        tasks=tasks,
        opened=table.opened + opened,
        left_out=depth,
        close=reader.close,
    )


def _companion(path: Path, suffix: str, *needed: str) -> _LanceTable | None:
    beside = path.with_name(f"{path.stem}{suffix}.lance")
    return _LanceTable(beside, "episode_idx", *needed) if is_table(beside) else None


def _reels(path: Path, reader: VideoReader) -> Iterator[tuple[str, _Blobs]]:
    if table := _companion(path, "_videos", "video_key", "video_bytes"):
        keys, episodes = (table.whole(name).to_pylist() for name in ("video_key", "episode_idx"))
        entries = sorted(zip(keys, episodes, itertools.count()))
        if len({entry[:2] for entry in entries}) < len(entries):
            raise SourceError(f"{table.path} has two videos of one episode and camera. Drop one.")
        for camera, own in itertools.groupby(entries, lambda entry: entry[0]):
            yield camera, _Blobs(camera, reader, table, {episode: row for _, episode, row in own})


def _tasks(path: Path) -> tuple[dict[int, str], str]:
    table = _companion(path, "_episodes")
    if not (table and (name := next((name for name in TASK_NAMES if name in table.names), None))):
        return {}, ""
    pairs = zip(table.whole("episode_idx").to_pylist(), table.whole(name).to_pylist(), strict=True)
    return {episode: task for episode, task in pairs if isinstance(task, str)}, table.opened
