"""Reads and checks a set file, which lists the training runs to export and their options."""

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
from latentcache.errors import (
    BundleError,
    LatentCacheError,
    UsageError,
    require_choice,
    require_whole,
)

VERSION = 1
GROUPS = ("obs", "proprio", "action")
"""The keys of a run's `normalize`, and of each of its `FIELD_OPTIONS`."""
FIELD_OPTIONS = ("dims", "relative_to", "absolute")
_SET_KEYS = {"version": int, "runs": dict, "runner_config": str, "robot_dir": str}
"""The keys that apply to the set as a whole, with their types. All others describe a run."""
_TYPE_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a mapping",
}


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The keys of one run in a set file, which docs/sets.md explains.

    Users type these attribute names, and their values are checked against these annotations.
    """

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
    encoder_build: str | dict[str, str] | None = None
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
    dims: dict[str, Any] = field(default_factory=dict)
    relative_to: dict[str, Any] = field(default_factory=dict)
    absolute: dict[str, Any] = field(default_factory=dict)
    join: str = "views"
    edges: str = "drop"
    dataset_index: int | None = None
    output: str | None = None
    exec_n: int = 1
    action_hz: float | None = None

    def __post_init__(self) -> None:
        require_whole(1, obs_horizon=self.obs_horizon, stride=self.stride, chunk=self.chunk)
        require_whole(0, dataset_index=self.dataset_index)
        require_choice("edges", self.edges, ("drop", "pad"))
        for name in ("normalize", *FIELD_OPTIONS):
            if unknown := getattr(self, name).keys() - {*GROUPS}:
                raise UsageError(
                    f"{name} has no {text.listing(unknown)}. Use: {', '.join(GROUPS)}."
                )
        if "dataset" in (self.inputs or ()) and self.dataset_index is None:
            raise UsageError("its inputs have `dataset`. Give its value as `dataset_index`.")
        for name in ("views", "act_fields"):
            if not (names := getattr(self, name)) or len(set(names)) < len(names):
                raise UsageError(f"{name} cannot be {names}. List one or more, each once.")
        if not (self.cache or self.dataset):
            raise UsageError("it names no data. Give `dataset`, or the `cache` that it trained on.")
        if self.cache and self.encode:
            raise UsageError("its cache has its own recipe. Leave out `encode`.")


_RUN_KEYS = {each.name: each.type for each in fields(RunConfig)}


@dataclass(frozen=True)
class TrainingRun:
    """One run of a set file, with its checkpoint found and its references resolved."""

    name: str
    config: RunConfig
    checkpoint: Path
    hydra_yaml: bytes | None
    """The bytes of the run's Hydra config, if it has one."""


@dataclass(frozen=True)
class SetFile:
    """The content of a set file."""

    runs: list[TrainingRun]
    runner_config: Json
    """The config of the user's robot program, or an empty dict."""
    robot_dir: str
    """Where the set will be on the robot."""


def read_set(file: Path, runner_config: Path | None) -> SetFile:
    """Read a set file. If `runner_config` is given, it replaces the one that the file names.

    The paths in the file are taken relative to the working folder, so make that the file's folder.
    """
    content, _ = read_yaml(file)
    if content.get("version") != VERSION:
        newer = isinstance(content.get("version"), int) and content["version"] > VERSION
        remedy = "Upgrade latentcache" if newer else f"Begin it with `version: {VERSION}`"
        raise UsageError(f"{file} has version {content.get('version')!r}. {remedy}.")
    with errors_in(str(file)):
        _require_keys(content, _RUN_KEYS | _SET_KEYS)
        _require_types({key: content[key] for key in content.keys() & _SET_KEYS}, _SET_KEYS)
        if not content.get("runs"):
            raise UsageError("it has no `runs`. Map each run's name to its snapshot's `path`.")
    shared = {key: content[key] for key in content.keys() - _SET_KEYS.keys()}
    runs = []
    for name, own in content["runs"].items():
        with errors_in(f"{file}, run {name}"):
            runs.append(_read_run(str(name), shared, own))
    if runner_config is None and "runner_config" in content:
        runner_config = Path(_posix_path(content["runner_config"]))
    base = read_yaml(runner_config)[0] if runner_config else {}
    return SetFile(runs, base, content.get("robot_dir", ""))


@contextmanager
def errors_in(subject: str) -> Iterator[None]:
    """Begin the message of any latentcache error with `subject`, such as the file and the run."""
    try:
        yield
    except LatentCacheError as error:
        raise type(error)(f"{subject}: {error}") from error


def _read_run(name: str, shared: Json, own: Any) -> TrainingRun:
    """Combine a run's `own` keys with those that all runs share, and check the result."""
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise UsageError("that cannot be a folder's name. Use letters, digits, dots and dashes.")
    own = own if isinstance(own, dict) else {"path": own}
    _require_keys(own, _RUN_KEYS)
    if own.get("cache"):  # A cache has its own recipe, so the shared `encode` does not apply.
        shared = {key: value for key, value in shared.items() if key != "encode"}
    given = {key: value for key, value in (shared | own).items() if value is not None}
    needed = (f.name for f in fields(RunConfig) if f.default is MISSING is f.default_factory)
    if lacking := [key for key in needed if key not in given]:
        raise UsageError(f"it lacks {text.listing(lacking)}. Give that for the run, or for all.")
    _require_types({"path": given["path"]}, _RUN_KEYS)
    checkpoint = _find_checkpoint(_posix_path(given["path"]))
    nearby = *checkpoint.parents[:3], *checkpoint.resolve().parents[:3]
    hydra_file = next(filter(Path.is_file, (up / ".hydra/config.yaml" for up in nearby)), None)
    hydra, hydra_yaml = read_yaml(hydra_file) if hydra_file else (None, None)
    given = resolve(given, hydra)
    # Where the run's value and the shared one are both mappings, they are merged.
    for key in own.keys() & shared.keys() & given.keys():
        if isinstance(given[key], dict) and isinstance(base := resolve(shared[key], hydra), dict):
            given[key] = base | given[key]
    _require_types(given, _RUN_KEYS)
    for key in given.keys() & {"build", "call", "dataset", "cache", "encoder", "text_encoder"}:
        given[key] = given[key] and _posix_path(given[key])
    # Hydra's own entries, such as `_target_`, are not arguments of the policy.
    args = given.get("args", {})
    given["args"] = {key: args[key] for key in args if not re.fullmatch(r"_\w+_", str(key))}
    return TrainingRun(name, RunConfig(**given), checkpoint, hydra_yaml)


def _find_checkpoint(pattern: str) -> Path:
    """Return the one file that a path or a glob matches. A folder stands for its `snapshot.pt`."""
    pattern = os.path.expanduser(pattern)
    found = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)  # noqa: PTH207
    paths = (Path(each, "snapshot.pt") if os.path.isdir(each) else Path(each) for each in found)
    files = sorted({path.absolute() for path in paths if path.is_file()})
    if len(files) != 1:
        which = f":{text.bullets(map(os.path.relpath, files))}\n" if files else ". "
        count = text.count(len(files), "snapshot") if files else "no snapshot"
        raise BundleError(f"{pattern} matches {count}{which}Give a path that matches one.")
    return files[0]


def _require_keys(given: Json, known: Mapping[str, Any]) -> None:
    for key in given.keys() - known.keys():
        near = difflib.get_close_matches(str(key), known, 1)
        remedy = f"Did you mean `{near[0]}`?" if near else f"Use: {text.listing(known)}."
        raise UsageError(f"there is no key `{key}`. {remedy}")


def _require_types(given: Json, types: Mapping[str, Any]) -> None:
    for key, value in given.items():
        kinds = get_args(types[key]) if isinstance(types[key], UnionType) else (types[key],)
        if not any(_is_a(value, kind) for kind in kinds):
            words = filter(None, (_TYPE_NAMES.get(get_origin(kind) or kind) for kind in kinds))
            raise UsageError(f"{key} cannot be {value!r}. Give {' or '.join(words)}.")


def _is_a(value: Any, kind: Any) -> bool:
    """Return whether a YAML value fits an annotation. An int also fits `float`."""
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_is_a(item, get_args(kind)[0]) for item in value)
    return type(value) is (get_origin(kind) or kind) or (kind is float and type(value) is int)


def _posix_path(path: str) -> str:
    """Accept a path that was written on Windows."""
    return path.replace("\\", "/")
