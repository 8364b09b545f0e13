"""Type aliases that the whole package uses."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Json = dict[str, Any]
"""A JSON object."""
