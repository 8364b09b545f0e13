"""Type aliases that the whole package uses, and the conversion of users' containers to them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    Array = Any  # Importing NumPy here would slow down `latentcache --help` by half.
Json = dict[str, Any]
"""A JSON object."""


def to_builtin(value: Any) -> Any:
    """Replace every `Mapping` in `value` with a dict, and every `Sequence` with a list.

    Hydra's configs are such containers. Text, bytes, ranges and tuples keep their type. Call this
    once on a public function's argument, so that the code behind it sees only built-in types.

    A subclass of dict from outside the standard library, such as `EasyDict`, is left as it is. It
    already works as a dict, and a user's factory may read it by attribute.
    """
    if isinstance(value, dict) and type(value).__module__ not in ("builtins", "collections"):
        return value
    if isinstance(value, Mapping):
        return {key: to_builtin(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(map(to_builtin, value))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range | tuple):
        return list(map(to_builtin, value))
    return value
