"""Read a LeRobot data file: the numeric columns of its episodes, and any embedded images."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latentcache._util import limits
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources.common import is_image
from latentcache.sources.io.arrow import is_numeric, to_numpy

_IMAGES_PER_READ = 16


@contextmanager
def open_parquet(path: Path, **options: Any) -> Iterator[Any]:
    """Open a Parquet file. Given a `str`, pyarrow would take only a name that is valid UTF-8."""
    with pa.OSFile(os.fsencode(path)) as stream, pq.ParquetFile(stream, **options) as file:
        yield file


class ParquetDataFile:
    """An open Parquet file, whose numeric columns are read once for all of its episodes.

    The columns in `image_columns` are not read until `images` asks for them.
    """

    def __init__(self, path: Path, image_columns: set[str]) -> None:
        self.path = path
        with open_parquet(path) as file:
            self._column_names = set(file.schema_arrow.names)
            fields = [field for field in file.schema_arrow if field.name not in image_columns]
            numeric = [field.name for field in fields if is_numeric(field.type)]
            require_within_limits(file, numeric)
            self._table = file.read(numeric, use_threads=False)
            self._row_count = file.metadata.num_rows
        self._episodes = None
        """The sorted `episode_index` column, if there is one. `_order` has the row of each."""
        if "episode_index" in numeric:
            episodes = to_numpy(self._table["episode_index"]).ravel()
            self._order = np.argsort(episodes, kind="stable")
            self._episodes = episodes[self._order]
        self._cursors: dict[str, tuple[int, Iterator[Any]]] = {}
        """For each other column, the row at which reading stopped, and the cells from there on."""

    def episode_rows(self, episode: int, length: int) -> range:
        """Return an episode's rows. They must be adjacent, in frame order, and `length` in all."""
        if self._episodes is None:
            rows = np.arange(self._row_count)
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
        """Return these rows of every numeric column, except columns that hold images."""
        columns = {}
        for name in self._table.column_names:
            values = to_numpy(self._table[name].slice(rows.start, len(rows)))
            if not is_image(values.shape[1:]):
                columns[name.replace("/", ".")] = values
        return columns

    def cell(self, column: str, row: int) -> Any:
        """Return one value of a column that is not numeric, or None if there is no such column."""
        if column not in self._column_names:
            return None
        position, cells = self._cursors.pop(column, (None, iter(())))
        if position is None or position > row:
            position, cells = row, self._cells(column, row)
        value = next(islice(cells, row - position, None))
        self._cursors[column] = row + 1, cells
        return value

    def images(self, column: str, rows: range) -> Iterator[Any]:
        """Yield the image in each row, as encoded bytes or as an array of pixels.

        If the next call starts at the following row, it continues without reopening the file.
        """
        if column not in self._column_names:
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
        """Yield the values of a column, from row `start` to the end of the file."""
        # A buffered read keeps one page in memory, whereas the default keeps a whole row group.
        with open_parquet(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
            for group in range(file.num_row_groups):
                if start >= (size := file.metadata.row_group(group).num_rows):
                    start -= size
                    continue
                for batch in file.iter_batches(_IMAGES_PER_READ, [group], [column], False):
                    cells = batch.column(0)[start:]
                    yield from to_numpy(cells) if is_numeric(cells.type) else cells.to_pylist()
                    start = max(0, start - len(batch))


def require_within_limits(file: Any, columns: Collection[str]) -> None:
    """Refuse a Parquet file if reading these columns would exceed the size limits.

    Repeated values take almost no room on disk, so even a small file can be too large to read.
    """
    metadata = file.metadata
    limits.require_count(metadata.num_rows, limits.ROWS, "rows")
    # A nested column is stored as leaf columns, with paths such as `action.list.element`.
    paths = (metadata.schema.column(i).path for i in range(metadata.num_columns))
    prefixes = tuple(f"{name}." for name in columns)
    leaves = [i for i, path in enumerate(paths) if f"{path}.".startswith(prefixes)]
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(leaf) for group in groups for leaf in leaves]
    values = sum(chunk.num_values for chunk in chunks)
    nbytes = sum(chunk.total_uncompressed_size for chunk in chunks)
    limits.require_bytes(max(4 * values, nbytes), limits.READ_BYTES, "its table")
