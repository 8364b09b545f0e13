"""Find the episodes in one HDF5 or `.npz` file, whatever its layout."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latentcache._util import limits
from latentcache.sources import names
from latentcache.sources.common import collect_faults
from latentcache.sources.groups.source import EpisodeGroup, open_group
from latentcache.sources.hdf5 import reader
from latentcache.sources.io.array_source import EPISODE_TASK_NAMES, as_text, camera_arrays
from latentcache.sources.io.arrays import LazyArrays
from latentcache.sources.io.npz import open_npz

SKIPPED = ("next_obs", "next_observation", "next_observations")
"""The arrays and groups that only repeat the observations, one row later."""

_EPISODE_NAME = re.compile(r"(?:.*[._ -])?(?:ep|episode|demo|traj|trajectory|rollout)[._ -]?[0-9]+")
_CONTAINERS = {"data", "demos", "episodes", "trajectories", *names.SPLIT_NAMES}
"""The groups at a file's root in which episodes are looked for, besides the root itself."""
_STATED = (*EPISODE_TASK_NAMES, "fps")


class FileListing(NamedTuple):
    """What one file holds. A damaged file is listed as one episode with a fault."""

    groups: list[EpisodeGroup]
    """The episodes. Each is named by its path within the file, or "" if it is the whole file."""
    has_frames: bool = False
    fps: float | None = None


def list_file(file: Path) -> FileListing:
    """Return the episodes of a file: its groups if those are episodes, or else the file itself."""
    with collect_faults(file) as faults:
        return _list_npz(file) if names.is_npz(file.name) else _list_hdf5(file)
    return FileListing([EpisodeGroup("", (file,), "/", 0, fault=faults[0])])


def _list_npz(file: Path) -> FileListing:
    with open_group(file, "/", SKIPPED) as arrays, open_npz(file, scalars=True) as scalars:
        cameras = camera_arrays(arrays)
        stated = _single_values(arrays | scalars)
        group = EpisodeGroup("", (file,), "/", _longest(cameras or arrays), _task(stated))
    return FileListing([group], bool(cameras), _fps(stated))


def _list_hdf5(file: Path) -> FileListing:
    groups: list[EpisodeGroup] = []
    cameras: LazyArrays = {}
    with reader.open_file(file) as root:
        of_file = _stated_in(root)
        for key in list(_episode_keys(root)) or [""]:
            splits = tuple(names.SPLIT_NAMES.intersection(key.split("/")[:-1]))
            group = EpisodeGroup(key, (file,), key or "/", 0, splits=splits)
            if (node := root.get(group.key)) is None:
                groups.append(group._replace(fault="it is a link to a file that is missing"))
                continue
            # Listing all arrays is slow, so look first for the cameras of the earlier episodes.
            shapes = filter(None, (getattr(node.get(name), "shape", None) for name in cameras))
            if not (length := max((shape[0] for shape in shapes), default=0)):
                arrays = reader.arrays_in(node, file, SKIPPED)
                cameras |= (found := camera_arrays(arrays))
                length = _longest(found or arrays)
            limits.require_count(length, limits.FRAMES, "frames in an episode")
            stated = of_file | _stated_in(node)
            files = tuple(dict.fromkeys([file, Path(node.file.filename)]))
            groups.append(group._replace(files=files, length=length, task=_task(stated)))
        return FileListing(groups, bool(cameras), _fps(of_file | _stated_in(node or root)))


def _episode_keys(root: Any) -> Iterator[str]:
    """Yield the paths of the groups that are episodes, in order."""
    containers = (name for name in sorted(_CONTAINERS) if reader.is_group(root.get(name)))
    for prefix in ("", *(f"{name}/" for name in containers)):
        parent = root[prefix or "/"]
        limits.require_count(len(parent), limits.EPISODES, "episodes")
        members = {name: parent.get(name) for name in names.in_natural_order(parent)}
        # A missing member is a link to a missing file.
        groups = {n: m for n, m in members.items() if m is None or reader.is_group(m)}
        # Beside the actions, numbered groups are more likely to be cameras.
        may_be_unnamed = not _has_actions(parent)
        is_all_alike = may_be_unnamed and all(map(_has_actions, groups.values()))
        for name, group in groups.items():
            is_numbered = name.isdecimal() or (re.search("[0-9]", name) and _has_actions(group))
            is_unnamed = is_all_alike or (may_be_unnamed and is_numbered)
            if _EPISODE_NAME.fullmatch(name.lower()) or (is_unnamed and name not in _CONTAINERS):
                yield prefix + name


def _has_actions(group: Any) -> bool:
    return group is not None and ("action" in group or "actions" in group)


def _longest(arrays: LazyArrays) -> int:
    length = max((array.rows for array in arrays.values()), default=0)
    limits.require_count(length, limits.FRAMES, "frames in an episode")
    return length


def _stated_in(group: Any) -> dict[str, Any]:
    """Return the task text and the frame rate in a group's attributes or datasets, by name."""
    attributes = {name: group.attrs[name] for name in _STATED if name in group.attrs}
    datasets = {name: group.get(name) for name in _STATED if name in group}
    single = {n: d for n, d in datasets.items() if getattr(d, "size", 0) == 1}
    for dataset in single.values():
        limits.require_bytes(dataset.dtype.itemsize, limits.DESCRIPTION_BYTES, "a task text")
    values = attributes | {name: dataset[()] for name, dataset in single.items()}
    return {name: np.ravel(value).tolist()[0] for name, value in values.items() if np.size(value)}


def _single_values(arrays: LazyArrays) -> dict[str, Any]:
    """Return the task text and the frame rate among arrays that have one value, by name."""
    found = {name: arrays[name] for name in _STATED if name in arrays}
    single = {name: a for name, a in found.items() if a.rows * math.prod(a.shape) == 1}
    for array in single.values():
        limits.require_bytes(array.row_bytes, limits.DESCRIPTION_BYTES, "a task text")
    return {name: array.row(0).item() for name, array in single.items()}


def _task(stated: Mapping[str, Any]) -> str | None:
    texts = (stated.get(name) for name in EPISODE_TASK_NAMES)
    return next((as_text(text) for text in texts if isinstance(text, str | bytes)), None)


def _fps(stated: Mapping[str, Any]) -> float | None:
    fps = stated.get("fps")
    return float(fps) if isinstance(fps, int | float) and 0 < fps < math.inf else None
