"""The arrays and texts that lie beside an episode's videos or images."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from latentcache.sources import names
from latentcache.sources.io.arrays import LazyArray
from latentcache.sources.io.json_files import parsing, read_text
from latentcache.sources.npy import flat_npy, is_pickled, read_npz

_SUFFIXES = (".npz", ".npy", ".txt")
_TASK_FILES = ("task.txt", "instruction.txt")


def find(root: Path, homes: Collection[Path], length: int) -> tuple[Path, ...]:
    """The files that bear the name of one of `homes`, or lie in a folder of that name."""
    found: list[Path] = []
    for home in sorted(homes):
        named = [Path(f"{home}{suffix}") for suffix in _SUFFIXES] * (home != root)
        found += filter(Path.exists, [*named, *(home / name for name in _TASK_FILES)])
        arrays = {file: re.sub("[0-9]+", "", file.name) for file in home.glob("*.np[yz]")}
        series = Counter(arrays.values())
        # A series with about a file for each frame is no column.
        found += names.visible(f for f in arrays if series[arrays[f]] < max(3, length / 2))
    return tuple(found)


def read_task(files: Iterable[Path]) -> str:
    for file in files:
        with parsing(file):
            if file.suffix == ".txt" and (task := read_text(file).strip()):
                return task
    return ""


def read_arrays(files: Iterable[Path], homes: Collection[Path]) -> dict[str, LazyArray]:
    """A name that several files use is told apart by theirs, as `left.action`."""
    found: list[tuple[str, str, LazyArray]] = []
    for file in files:
        arrays = read_npz(file) if file.suffix == ".npz" else {}
        if file.suffix == ".npy" and not is_pickled(file):
            arrays = {file.stem: flat_npy(file, by_episode=False)}
        # A column's name must not change from one episode to the next.
        is_own = any(file.stem == home.name for home in homes)
        for name, array in arrays.items():
            name = "array" if is_own and name == file.stem else name
            found.append((file.parent.name if is_own else file.stem, name, array))
    uses = Counter(name for _, name, _ in found)
    return {f"{owner}.{name}" if uses[name] > 1 else name: array for owner, name, array in found}
