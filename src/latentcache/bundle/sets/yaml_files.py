"""Reads YAML as Hydra does, and resolves `${...}` references into a run's Hydra config."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from latentcache._util import limits
from latentcache._util.types import Json
from latentcache.errors import UsageError

_REFERENCE = re.compile(r"\$\{([^{}]*)\}")


class _Loader(yaml.SafeLoader):
    """Refuses a key that comes twice, and a document that is too deep or expands too far."""

    def construct_document(self, node: yaml.Node) -> Any:
        limits.require_shallow(node, _child_nodes, limits.DESCRIPTION_VALUES)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} comes twice", key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


# Hydra reads 1e-3 as a number, while plain YAML 1.1 reads it as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _child_nodes(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return list(node.value) if isinstance(node, yaml.SequenceNode) else []


def read_yaml(file: Path) -> tuple[Json, bytes]:
    """Return the mapping in a YAML file, and the bytes that it was read from."""
    try:
        content = limits.read_bytes(file, limits.YAML_BYTES)
        found = yaml.load(content, _Loader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        fault = limits.too_deep() if isinstance(error, RecursionError) else error
        cause = " ".join(str(fault).replace('in "<byte string>",', "at").split())
        raise UsageError(f"Cannot read {file}: {cause}. Correct it.") from error
    if not isinstance(found, dict | None):
        raise UsageError(f"{file} holds a {type(found).__name__}. Write lines of `key: value`.")
    return found or {}, content


def resolve(value: Any, config: Json | None) -> Any:
    """Replace each `${outer.inner}` in `value` with that entry of `config`, at any depth."""
    return _Resolver(config).resolve(value, 0)


class _Resolver:
    """Limits the depth and the size of the result, as references can loop or multiply."""

    def __init__(self, config: Json | None) -> None:
        self._config = config
        self._size = 0
        """The number of values so far. Long text counts as one more for every 16 characters."""

    def resolve(self, value: Any, depth: int) -> Any:
        self._size += 1 + (len(value) // 16 if isinstance(value, str) else 0)
        if depth > limits.NESTING:
            raise UsageError("a value refers to itself. Write it out.")
        if self._size > limits.DESCRIPTION_VALUES:
            raise UsageError(
                f"its references come to over {limits.DESCRIPTION_VALUES:,} values. Use fewer."
            )
        if isinstance(value, dict):
            return {key: self.resolve(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self.resolve(item, depth + 1) for item in value]
        if not isinstance(value, str):
            return value
        # A value that is just one reference takes the entry's type. Any other stays text.
        if whole := _REFERENCE.fullmatch(value):
            return self.resolve(self._look_up(whole[1], depth), depth + 1)
        filled = _REFERENCE.sub(lambda match: str(self.resolve(match[0], depth + 1)), value)
        # The result is resolved again, since references can be nested, as in `${${key}}`.
        return value if filled == value else self.resolve(filled, depth + 1)

    def _look_up(self, path: str, depth: int) -> Any:
        """Return the config's entry at a path such as `model.sizes[0]`."""
        if self._config is None:
            raise UsageError(
                f"${{{path}}} needs a .hydra/config.yaml, and it has none. Write the value."
            )
        if ":" in path or path.startswith("."):
            raise UsageError(
                f"${{{path}}} is not a path from the config's top. Write the value out."
            )
        value: Any = self._config
        for step in re.split(r"[.\[]", path.strip().replace("]", "")):
            value = self.resolve(value, depth + 1) if isinstance(value, str) else value
            parts = dict(enumerate(value)) if isinstance(value, list) else value
            named = {str(k): part for k, part in parts.items()} if isinstance(parts, dict) else {}
            if step not in named:
                raise UsageError(
                    f"its config has no entry ${{{path}}}. Name one, or write the value."
                )
            value = named[step]
        return value
