"""The data files: an episode's numeric columns, and images embedded beside them."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from latentcache._util import limits
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources.base import is_image
from latentcache.sources.io.arrow import is_numeric, to_numpy

_IMAGES_PER_READ = 16


class DataFile:
    """One Parquet file. Its numeric columns are read once, for all its episodes."""

    def __init__(self, path: Path, not_columns: set[str]) -> None:
        self.path = path
        with pq.ParquetFile(path) as file:
            self.names = set(file.schema_arrow.names)
            fields = [field for field in file.schema_arrow if field.name not in not_columns]
            numeric = [field.name for field in fields if is_numeric(field.type)]
            require_readable(file, numeric)
            self._table = file.read(numeric, use_threads=False)
            self._count = file.metadata.num_rows
        self._episodes = None
        if "episode_index" in numeric:
            episodes = to_numpy(self._table["episode_index"]).ravel()
            self._order = np.argsort(episodes, kind="stable")
            self._episodes = episodes[self._order]
        self._cursors: dict[str, tuple[int, Iterator[Any]]] = {}

    def span(self, episode: int, length: int) -> range:
        """The rows of an episode, which must be together, in order and as many as declared."""
        if self._episodes is None:
            rows = np.arange(self._count)
        else:
            rows = self._order[slice(*np.searchsorted(self._episodes, [episode, episode + 1]))]
        if len(rows) != length:
            raise SourceError(
                f"{self.path.name} has {len(rows)} rows for it, and the metadata says {length}"
            )
        in_order = rows[-1] - rows[0] == length - 1
        if in_order and "frame_index" in self._table.column_names:
            frames = to_numpy(self._table["frame_index"].slice(rows[0], length)).ravel()
            in_order = (frames[1:] > frames[:-1]).all()
        if not in_order:
            raise SourceError(f"its rows in {self.path.name} are out of order; sort them by frame")
        return range(rows[0], rows[-1] + 1)

    def columns(self, rows: range) -> dict[str, Array]:
        columns = {}
        for name in self._table.column_names:
            values = to_numpy(self._table[name].slice(rows.start, len(rows)))
            if not is_image(values.shape[1:]):
                columns[name.replace("/", ".")] = values
        return columns

    def images(self, column: str, rows: range) -> Iterator[Any]:
        """Yield encoded images, or arrays of pixels. The next episode reads on from there."""
        if column not in self.names:
            raise SourceError(f"{self.path.name} has no such column")
        position, cells = self._cursors.pop(column, (None, iter(())))
        if position != rows.start:
            cells = self._cells(column, rows.start)
        for frame in range(len(rows)):
            cell = next(cells)
            image = cell.get("bytes") if isinstance(cell, dict) else cell
            if not isinstance(image, bytes | np.ndarray):
                raise SourceError(f"frame {frame} has no image embedded in {self.path.name}")
            yield image
        self._cursors[column] = rows.stop, cells

    def _cells(self, column: str, start: int) -> Iterator[Any]:
        # Buffered reads keep a page in memory, where the default keeps a whole row group.
        with pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
            for group in range(file.num_row_groups):
                if start >= (size := file.metadata.row_group(group).num_rows):
                    start -= size
                    continue
                for batch in file.iter_batches(_IMAGES_PER_READ, [group], [column], False):
                    cells = batch.column(0)[start:]
                    yield from to_numpy(cells) if is_numeric(cells.type) else cells.to_pylist()
                    start = max(0, start - len(batch))


def require_readable(file: Any, columns: Collection[str]) -> None:
    """Runs of one value take no room on disk, so a small file can declare any amount."""
    metadata, values, nbytes = file.metadata, 0, 0
    limits.require_count(metadata.num_rows, limits.ROWS, "rows")
    paths = (metadata.schema.column(at).path for at in range(metadata.num_columns))
    prefixes = tuple(f"{name}." for name in columns)
    leaves = [at for at, path in enumerate(paths) if f"{path}.".startswith(prefixes)]
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, leaves):
            values, nbytes = values + chunk.num_values, nbytes + chunk.total_uncompressed_size
    limits.require_bytes(max(4 * values, nbytes), limits.READ_BYTES, "its table")
