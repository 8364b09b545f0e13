"""The data files: an episode's numeric columns, and images embedded beside them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latentcache.errors import SourceError
from latentcache.sources.base import Array, is_image

_IMAGES_PER_READ = 16


class DataFile:
    """One Parquet file. Its numeric columns are read once, for all its episodes."""

    def __init__(self, path: Path, not_columns: set[str]) -> None:
        self.path = path
        with pq.ParquetFile(path) as file:
            self.names = set(file.schema_arrow.names)
            fields = [field for field in file.schema_arrow if field.name not in not_columns]
            numeric = [field.name for field in fields if _is_numeric(field.type)]
            self._table = file.read(numeric, use_threads=False)
            self._count = file.metadata.num_rows
        self._episodes = None
        if "episode_index" in numeric:
            self._episodes = _to_numpy(self._table["episode_index"]).ravel()
        self._cursors: dict[str, tuple[int, Iterator[Any]]] = {}

    def span(self, episode: int, length: int) -> range:
        """The rows of an episode, which must be together, in order and as many as declared."""
        if self._episodes is None:
            rows = np.arange(self._count)
        else:
            rows = np.flatnonzero(self._episodes == episode)
        if len(rows) != length:
            raise SourceError(
                f"{self.path.name} has {len(rows)} rows for it, and the metadata says {length}"
            )
        in_order = rows[-1] - rows[0] == length - 1
        if in_order and "frame_index" in self._table.column_names:
            frames = _to_numpy(self._table["frame_index"].slice(rows[0], length)).ravel()
            in_order = (frames[1:] > frames[:-1]).all()
        if not in_order:
            raise SourceError(f"its rows in {self.path.name} are out of order; sort them by frame")
        return range(rows[0], rows[-1] + 1)

    def columns(self, rows: range) -> dict[str, Array]:
        columns = {}
        for name in self._table.column_names:
            values = _to_numpy(self._table[name].slice(rows.start, len(rows)))
            if not is_image(values.shape[1:]):
                columns[name.replace("/", ".")] = values
        return columns

    def images(self, column: str, rows: range) -> Iterator[bytes]:
        """Yield encoded images. The next episode reads on from where this one ends."""
        if column not in self.names:
            raise SourceError(f"{self.path.name} has no such column")
        position, cells = self._cursors.pop(column, (None, iter(())))
        if position != rows.start:
            cells = self._cells(column, rows.start)
        for frame in range(len(rows)):
            cell = next(cells)
            image = cell.get("bytes") if isinstance(cell, dict) else cell
            if not isinstance(image, bytes):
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
                    yield from batch.column(0)[start:].to_pylist()
                    start = max(0, start - len(batch))


def _is_numeric(kind: Any) -> bool:
    while isinstance(kind, pa.BaseExtensionType) or hasattr(kind, "value_type"):
        kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind.value_type
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    )


def _to_numpy(column: Any) -> Array:
    """Turn nested lists into `[rows, ...]`. A null number becomes NaN."""
    values = column.combine_chunks()
    shape = [len(values)]
    while True:
        if isinstance(values.type, pa.BaseExtensionType):
            values = values.storage
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        if not hasattr(values.type, "value_type"):
            break
        widths = values.value_lengths().unique().to_pylist()
        if len(widths) > 1 or None in widths:
            # Ragged rows make no array. The pipeline leaves out empty ones, with a warning.
            return np.empty((shape[0], 0))
        shape.append(widths[0] if widths else 0)
        values = values.flatten()
    if values.null_count and not pa.types.is_floating(values.type):
        values = values.cast(pa.float64())
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)
