"""Read an episode's sidecar files: the arrays and the task text next to its videos or images.

They are found from the episode's "base paths". For the base path `ep0`, they are `ep0.npz`,
`ep0.npy` and `ep0.txt`, and the arrays and task files inside the folder `ep0`.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from latentcache.sources.io.arrays import LazyArray, LazyArrays
from latentcache.sources.io.json_files import parsing, read_text
from latentcache.sources.names import visible_files
from latentcache.sources.npy import is_pickled, open_npy, read_npz

_SUFFIXES = (".npz", ".npy", ".txt")
_TASK_FILES = ("task.txt", "instruction.txt")


def find(root: Path, bases: Collection[Path], length: int) -> tuple[Path, ...]:
    """Return the sidecar files of an episode of `length` frames, in the dataset at `root`."""
    found: list[Path] = []
    for base in sorted(bases):
        same_name = [] if base == root else [Path(f"{base}{suffix}") for suffix in _SUFFIXES]
        found += filter(Path.exists, [*same_name, *(base / name for name in _TASK_FILES)])
        # A numbered series with about one file for each frame, such as depth maps, is no column.
        series = {file: re.sub("[0-9]+", "", file.name) for file in base.glob("*.np[yz]")}
        sizes = Counter(series.values())
        found += visible_files(file for file in series if sizes[series[file]] < max(3, length / 2))
    return tuple(found)


def read_task(files: Iterable[Path]) -> str:
    """Return the text of the first `.txt` file that has any, or "" if there is none."""
    for file in files:
        with parsing(file):
            if file.suffix == ".txt" and (task := read_text(file).strip()):
                return task
    return ""


def read_arrays(files: Iterable[Path], bases: Collection[Path]) -> LazyArrays:
    """Return the arrays in `files`, by column name.

    If several files use one name, each gets its file's name as a prefix, as in `left.action`.
    """
    found: list[tuple[str, str, LazyArray]] = []
    for file in files:
        arrays = read_npz(file) if file.suffix == ".npz" else {}
        if file.suffix == ".npy" and not is_pickled(file):
            arrays = {file.stem: open_npy(file, by_episode=False)}
        # A column must have the same name in every episode, so it cannot be named after one.
        is_episode_name = any(file.stem == base.name for base in bases)
        for name, array in arrays.items():
            name = "array" if is_episode_name and name == file.stem else name
            found.append((file.parent.name if is_episode_name else file.stem, name, array))
    uses = Counter(name for _, name, _ in found)
    return {f"{prefix}.{name}" if uses[name] > 1 else name: array for prefix, name, array in found}
