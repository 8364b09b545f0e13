"""YAML as Hydra reads it, and `${...}` references into a run's config."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from latentcache.errors import UsageError
from latentcache.store.manifest import Json

_REFERENCE = re.compile(r"\$\{([^{}]*)\}")
_DEEPEST = 50


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for at, key in enumerate(keys):
            if any(key.value == earlier.value for earlier in keys[:at]):
                raise yaml.MarkedYAMLError(None, None, f"{key.value} comes twice", key.start_mark)
        return super().construct_mapping(node, deep)


# Plain YAML 1.1 takes 1e-3 for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def read_yaml(file: Path, content: bytes | None = None) -> Json:
    try:
        found = yaml.load(file.read_bytes() if content is None else content, _Loader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise UsageError(f"Cannot read {file}: {cause}. Correct it.") from error
    if not isinstance(found, dict | None):
        raise UsageError(f"{file} holds a {type(found).__name__}. Write lines of `key: value`.")
    return found or {}


def resolve(value: Any, config: Json | None, depth: int = 0) -> Any:
    """Replace each `${outer.inner}` by that entry of the config."""
    if depth > _DEEPEST:
        raise UsageError("a value refers to itself. Write it out.")
    if isinstance(value, dict):
        return {key: resolve(item, config, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [resolve(item, config, depth + 1) for item in value]
    if not isinstance(value, str):
        return value
    if whole := _REFERENCE.fullmatch(value):
        return resolve(_look_up(whole[1], config, depth), config, depth + 1)
    filled = _REFERENCE.sub(lambda match: str(resolve(match[0], config, depth + 1)), value)
    return value if filled == value else resolve(filled, config, depth + 1)


def _look_up(path: str, config: Json | None, depth: int) -> Any:
    if config is None:
        raise UsageError(
            f"${{{path}}} needs a .hydra/config.yaml, and it has none. Write the value."
        )
    if ":" in path or path.startswith("."):
        raise UsageError(f"${{{path}}} is not a path from the config's top. Write the value out.")
    value: Any = config
    for step in re.split(r"[.\[]", path.strip().replace("]", "")):
        value = resolve(value, config, depth + 1) if isinstance(value, str) else value
        parts = dict(enumerate(value)) if isinstance(value, list) else value
        named = {str(key): part for key, part in parts.items()} if isinstance(parts, dict) else {}
        if step not in named:
            raise UsageError(f"its config has no entry ${{{path}}}. Name one, or write the value.")
        value = named[step]
    return value
