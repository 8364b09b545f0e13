"""Arrow columns as NumPy arrays."""

from typing import Any

import numpy as np
import pyarrow as pa

from latentcache._util.types import Array


def is_numeric(kind: Any) -> bool:
    while isinstance(kind, pa.BaseExtensionType) or hasattr(kind, "value_type"):
        kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind.value_type
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    )


def to_numpy(column: Any) -> Array:
    """Turn nested lists into `[rows, ...]`. A null number becomes NaN."""
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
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
