"""A set file: the runs that are to be compared, and how each is exported."""

import difflib
import glob
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from latentcache._util import text
from latentcache._util.types import Json
from latentcache.bundle.sets.yaml_files import read_yaml, resolve
from latentcache.errors import BundleError, LatentCacheError, UsageError, require_whole

VERSION = 1
_OF_THE_SET = {"version": int, "runs": dict, "runner_config": str, "robot_dir": str}
_HYDRA = ".hydra/config.yaml"
_WORDS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a mapping",
}


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """A run's keys, which docs/sets.md explains."""

    path: str
    build: str
    args: dict[str, Any] = field(default_factory=dict)
    call: str | None = None
    files: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    expect: dict[str, Any] = field(default_factory=dict)
    dataset: str | None = None
    cache: str | None = None
    cache_version: int | None = None
    encoder: str
    text_encoder: str | None = None
    encode: dict[str, Any] = field(default_factory=dict)
    feature_key: str | None = None
    val: float | list[int] | str | None = None
    seed: int = 0
    views: list[str]
    tokens: int | None = None
    obs_horizon: int = 1
    stride: int = 1
    chunk: int = 1
    text_tokens: int | None = None
    act_fields: list[str] = field(default_factory=lambda: ["action"])
    proprio_fields: list[str] = field(default_factory=list)
    inputs: list[str] | None = None
    normalize: dict[str, Any] = field(default_factory=dict)
    output: str | None = None
    exec_n: int = 1
    action_hz: float | None = None

    def __post_init__(self) -> None:
        require_whole(1, obs_horizon=self.obs_horizon, stride=self.stride, chunk=self.chunk)
        for name in ("views", "act_fields"):
            if not (names := getattr(self, name)) or len(set(names)) < len(names):
                raise UsageError(f"{name} cannot be {names}. List one or more, each once.")
        if not (self.cache or self.dataset):
            raise UsageError("it names no data. Give `dataset`, or the `cache` that it trained on.")
        if self.cache and self.encode:
            raise UsageError("its cache has its own recipe. Leave out `encode`.")


@dataclass(frozen=True)
class Run:
    recipe: str
    entry: RunConfig
    snapshot: Path
    config: bytes | None
    """Hydra's, as it was written."""


@dataclass(frozen=True)
class SetFile:
    runs: list[Run]
    runner_config: Json
    robot_dir: str


def read_set(file: Path, runner_config: Path | None) -> SetFile:
    """Paths in it are relative to the working folder, which should be the file's."""
    content, _ = read_yaml(file)
    if content.get("version") != VERSION:
        newer = isinstance(content.get("version"), int) and content["version"] > VERSION
        remedy = "Upgrade latentcache" if newer else f"Begin it with `version: {VERSION}`"
        raise UsageError(f"{file} has version {content.get('version')!r}. {remedy}.")
    types = {each.name: each.type for each in fields(RunConfig)}
    with naming(str(file)):
        _require_keys(content, types | _OF_THE_SET)
        _require_types({key: content[key] for key in content.keys() & _OF_THE_SET}, _OF_THE_SET)
        if not content.get("runs"):
            raise UsageError("it has no `runs`. Map each run's name to its snapshot's `path`.")
    shared, runs = {key: content[key] for key in content.keys() - _OF_THE_SET.keys()}, []
    for recipe, own in content["runs"].items():
        with naming(f"{file}, run {recipe}"):
            runs.append(_run(str(recipe), shared, own, types))
    if runner_config is None and "runner_config" in content:
        runner_config = Path(_slashes(content["runner_config"]))
    base = read_yaml(runner_config)[0] if runner_config else {}
    return SetFile(runs, base, content.get("robot_dir", ""))


@contextmanager
def naming(subject: str) -> Iterator[None]:
    try:
        yield
    except LatentCacheError as error:
        raise type(error)(f"{subject}: {error}") from error


def _run(recipe: str, shared: Json, own: Any, types: Mapping[str, Any]) -> Run:
    if not re.fullmatch(r"\w[\w.+-]*", recipe):
        raise UsageError("that cannot be a folder's name. Use letters, digits, dots and dashes.")
    own = own if isinstance(own, dict) else {"path": own}
    _require_keys(own, types)
    if own.get("cache"):  # It has its own recipe.
        shared = {key: value for key, value in shared.items() if key != "encode"}
    given = {key: value for key, value in (shared | own).items() if value is not None}
    needed = (f.name for f in fields(RunConfig) if f.default is MISSING is f.default_factory)
    if lacking := [name for name in needed if name not in given]:
        raise UsageError(f"it lacks {text.listing(lacking)}. Give that for the run, or for all.")
    _require_types({"path": given["path"]}, types)
    snapshot = _find_snapshot(_slashes(given["path"]))
    around = *snapshot.parents[:3], *snapshot.resolve().parents[:3]
    hydra = next(filter(Path.is_file, (up / _HYDRA for up in around)), None)
    entries, config = read_yaml(hydra) if hydra else (None, None)
    given = resolve(given, entries)
    for key in own.keys() & shared.keys() & given.keys():  # A run changes the entries it names.
        if isinstance(given[key], dict) and isinstance(
            usual := resolve(shared[key], entries), dict
        ):
            given[key] = usual | given[key]
    _require_types(given, types)
    for key in given.keys() & {"build", "call", "dataset", "cache", "encoder", "text_encoder"}:
        given[key] = given[key] and _slashes(given[key])
    given["args"] = {
        k: v for k, v in given.get("args", {}).items() if not re.fullmatch(r"_\w+_", str(k))
    }
    return Run(recipe, RunConfig(**given), snapshot, config)


def _find_snapshot(pattern: str) -> Path:
    pattern = os.path.expanduser(pattern)
    found = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)  # noqa: PTH207
    places = (Path(each, "snapshot.pt") if os.path.isdir(each) else Path(each) for each in found)
    snapshots = sorted({place.absolute() for place in places if place.is_file()})
    if len(snapshots) != 1:
        which = f":{text.bullets(map(os.path.relpath, snapshots))}\n" if snapshots else ". "
        count = text.count(len(snapshots), "snapshot") if snapshots else "no snapshot"
        raise BundleError(f"{pattern} matches {count}{which}Give a path that matches one.")
    return snapshots[0]


def _require_keys(given: Json, known: Mapping[str, Any]) -> None:
    for key in given.keys() - known.keys():
        near = difflib.get_close_matches(str(key), known, 1)
        remedy = f"Did you mean `{near[0]}`?" if near else f"Use: {text.listing(known)}."
        raise UsageError(f"there is no key `{key}`. {remedy}")


def _require_types(given: Json, types: Mapping[str, Any]) -> None:
    for key, value in given.items():
        kinds = get_args(types[key]) if isinstance(types[key], UnionType) else (types[key],)
        if not any(_is_a(value, kind) for kind in kinds):
            words = filter(None, (_WORDS.get(get_origin(kind) or kind) for kind in kinds))
            raise UsageError(f"{key} cannot be {value!r}. Give {' or '.join(words)}.")


def _is_a(value: Any, kind: Any) -> bool:
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_is_a(item, get_args(kind)[0]) for item in value)
    return type(value) is (get_origin(kind) or kind) or (kind is float and type(value) is int)


def _slashes(path: str) -> str:
    return path.replace("\\", "/")
