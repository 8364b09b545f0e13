"""Convert Arrow columns, as Parquet and Lance give them, to NumPy arrays."""

from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from latentcache._util.types import Array


def is_numeric(kind: Any) -> bool:
    """Return whether an Arrow type holds numbers or booleans, at any depth of lists."""
    while isinstance(kind, pa.BaseExtensionType) or hasattr(kind, "value_type"):
        kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind.value_type
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def to_numpy(column: Any) -> Array:
    """Convert a numeric column to an array of shape `[rows, ...]`. A null number becomes NaN.

    If the column's lists differ in length or are null, the result has the shape `[rows, 0]`. The
    pipeline leaves out such an empty column, with a warning.
    """
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    shape = [len(values)]
    while True:
        if isinstance(values.type, pa.BaseExtensionType):
            values = values.storage
        if types.is_dictionary(values.type):
            values = values.dictionary_decode()
        if not hasattr(values.type, "value_type"):
            break
        widths = values.value_lengths().unique().to_pylist()
        if len(widths) > 1 or None in widths:
            return np.empty((shape[0], 0))
        shape.append(widths[0] if widths else 0)
        values = values.flatten()
    if values.null_count and not types.is_floating(values.type):
        values = values.cast(pa.float64())
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)
