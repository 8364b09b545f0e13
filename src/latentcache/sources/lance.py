"""Read a stable-worldmodel dataset in Lance tables.

The table `NAME.lance` has one row for each frame. A camera is either a column of JPEGs in it, or
one video for each episode in `NAME_videos.lance`. Task texts may be in `NAME_episodes.lance`.

pyarrow is imported inside the functions, so that `detect` does not load it for other formats.
"""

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
from latentcache.sources import Episode, Location, Source, names
from latentcache.sources.io.array_source import TASK_NAMES, ArraySource
from latentcache.sources.io.arrays import LazyArray
from latentcache.sources.io.cameras import VideoCamera
from latentcache.sources.io.video import VideoOpener, VideoReader

_ROWS_PER_READ = 64


def detect(path: Path) -> Source | None:
    """Open `path` if it is a Lance table, or a folder that contains one."""
    tables = filter(_is_table, names.visible_files(path.glob("*.lance")))
    main_tables = [table for table in tables if not table.stem.endswith(("_videos", "_episodes"))]
    table = path if _is_table(path) else names.at_most_one(main_tables, path, "Lance tables")
    return _open_dataset(table) if table else None


def _is_table(path: Path) -> bool:
    return (path / "_versions").is_dir()


class _LanceTable:
    """An open table that has the `required` columns. Later writes to the table are not seen."""

    def __init__(self, path: Path, *required: str) -> None:
        lance = import_extra("lance", "lance", f"Reading {path}", SourceError)
        self.path = path
        self.signature = stat_signature(sorted((path / "_versions").iterdir()))
        self.dataset = lance.dataset(str(path))
        self.columns: list[str] = self.dataset.schema.names
        if missing := set(required) - set(self.columns):
            raise SourceError(
                f"{path} is not in stable-worldmodel's layout: it lacks {text.listing(missing)}. "
                "Convert it, or name another dataset."
            )
        # Lance stores a table as fragments, each with a range of rows in its own files.
        fragments = self.dataset.get_fragments()
        self._files = [[path / "data" / file.path for file in f.data_files()] for f in fragments]
        self._ends = np.cumsum([fragment.count_rows() for fragment in fragments], dtype=np.int64)
        self.rows = int(self._ends[-1]) if fragments else 0
        limits.require_count(self.rows, limits.ROWS, "rows")

    def read(self, column: str) -> Any:
        """Read a whole column, as an Arrow array."""
        return self.dataset.to_table([column])[column]

    def files(self, rows: Array) -> tuple[Path, ...]:
        """Return the files that hold the rows with these indices."""
        fragments = np.unique(np.searchsorted(self._ends, rows, side="right"))
        return tuple(file for fragment in fragments for file in self._files[fragment])

    def lazy_array(self, column: str, order: Array) -> LazyArray:
        """Return a column as an array whose row `i` is the table's row `order[i]`."""
        from latentcache.sources.io.arrow import is_numeric, to_numpy

        numeric = is_numeric(self.dataset.schema.field(column).type)

        def fetch(start: int, stop: int) -> Array:
            values = self.dataset.take(order[start:stop], [column])[column]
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
            chunk_rows=_ROWS_PER_READ,
        )


class _TableCamera(VideoCamera):
    """A camera whose videos are stored in a table. `rows` has the row of each episode number."""

    def __init__(self, camera: str, reader: VideoReader, table: _LanceTable, rows: dict[int, int]):
        super().__init__(camera, reader, {})
        self._table, self._rows = table, rows

    def locate(self, episode: Episode) -> Location:
        row = self._row(episode)
        files = self._table.files(np.array([row]))
        return Location(files, (row, episode.length, self._table.signature))

    def _find_video(self, episode: Episode) -> tuple[Path, VideoOpener]:
        row = self._row(episode)

        def open_blob() -> io.BytesIO:
            [blob] = self._table.dataset.take_blobs("video_bytes", indices=[row])
            limits.require_bytes(blob.size(), limits.READ_BYTES, "its video")
            with blob:
                return io.BytesIO(blob.read())

        # No such file exists. The path only identifies the video, and names it in messages.
        return self._table.path / f"the video in row {row}", open_blob

    def _row(self, episode: Episode) -> int:
        if episode.number not in self._rows:
            raise SourceError(f"{self._table.path.name} has no video of it")
        return self._rows[episode.number]


def _open_dataset(path: Path) -> Source:
    from latentcache.sources.io.arrow import to_numpy

    table = _LanceTable(path, "episode_idx", "step_idx")
    episodes, steps = (to_numpy(table.read(name)).ravel() for name in ("episode_idx", "step_idx"))
    # An update or a compaction may move rows, so the stored order means nothing.
    order = np.lexsort((steps, episodes))
    episodes, steps = episodes[order], steps[order]
    if repeated := episodes[1:][(np.diff(episodes) == 0) & (np.diff(steps) == 0)].tolist():
        raise SourceError(
            f"In {path}, the rows of {text.some_episodes(repeated)} repeat a `step_idx`, and "
            "have no order. If two tables were joined, give each episode its own `episode_idx`."
        )
    if not ((episodes >= 0) & (episodes % 1 == 0) & (steps >= 0)).all():
        raise SourceError(f"{path} has rows without an episode or a step. Correct them.")
    numbers, starts, lengths = np.unique(episodes, return_index=True, return_counts=True)
    limits.require_count(len(numbers), limits.EPISODES, "episodes")
    reader = VideoReader()
    cameras = dict(_video_cameras(path, reader))
    left_out = dict.fromkeys(filter(names.is_depth, cameras), names.NAMED_AS_DEPTH)
    tasks, tasks_signature = _read_tasks(path)
    return ArraySource(
        format="swm-lance",
        path=path,
        arrays={name: table.lazy_array(name, order) for name in table.columns if table.rows},
        starts=starts.tolist(),
        lengths=lengths.tolist(),
        numbers=numbers.astype(int).tolist(),
        other_cameras={name: camera for name, camera in cameras.items() if name not in left_out},
        tasks=tasks,
        opened=table.signature + tasks_signature,
        left_out=left_out,
        close=reader.close,
    )


def _open_companion(path: Path, suffix: str, *required: str) -> _LanceTable | None:
    """Open the table that has the main table's name plus `suffix`, if there is one."""
    companion = path.with_name(f"{path.stem}{suffix}.lance")
    return _LanceTable(companion, "episode_idx", *required) if _is_table(companion) else None


def _video_cameras(path: Path, reader: VideoReader) -> Iterator[tuple[str, _TableCamera]]:
    """Yield each camera in `NAME_videos.lance`, with its name."""
    if table := _open_companion(path, "_videos", "video_key", "video_bytes"):
        cameras, episodes = (table.read(name).to_pylist() for name in ("video_key", "episode_idx"))
        entries = sorted(zip(cameras, episodes, itertools.count()))
        if len({entry[:2] for entry in entries}) < len(entries):
            raise SourceError(f"{table.path} has two videos of one episode and camera. Drop one.")
        for camera, videos in itertools.groupby(entries, lambda entry: entry[0]):
            rows = {episode: row for _, episode, row in videos}
            yield camera, _TableCamera(camera, reader, table, rows)


def _read_tasks(path: Path) -> tuple[dict[int, str], str]:
    """Return the task texts in `NAME_episodes.lance` by episode, and that table's signature."""
    table = _open_companion(path, "_episodes")
    column = next((name for name in TASK_NAMES if table and name in table.columns), None)
    if not (table and column):
        return {}, ""
    pairs = zip(table.read("episode_idx").to_pylist(), table.read(column).to_pylist(), strict=True)
    return {episode: task for episode, task in pairs if isinstance(task, str)}, table.signature
