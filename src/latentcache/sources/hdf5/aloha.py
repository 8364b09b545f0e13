"""ALOHA's and ACT's layout: a file for each episode, with `action` and `observations`."""

from collections.abc import Sequence
from pathlib import Path

from latentcache.errors import require_flag
from latentcache.sources.base import Source, SourceTraits, note_damage
from latentcache.sources.hdf5.groups import EpisodeGroup, GroupSource, count_steps
from latentcache.sources.hdf5.nodes import open_file

_NOTES = (
    "Its files state no rate, and ALOHA records at 50 fps. --source-arg fps=N gives another.",
    "ALOHA's recorder swaps red and blue in its JPEGs, so they are swapped back. If yours did "
    "not, give --source-arg bgr=false. Raw frames are taken as they are.",
)


def open_aloha(
    path: Path, files: Sequence[Path], task: str | None, fps: float, bgr: bool
) -> Source:
    require_flag(bgr=bgr)
    return GroupSource(
        format="aloha",
        path=path,
        takes=[_take(file, task) for file in files],
        fps=fps,
        # A JPEG marks its own end, and these lengths are not in the cameras' order.
        skip=("compress_len",),
        traits=SourceTraits(notes=_NOTES),
        bgr=bgr,
    )


def _take(file: Path, task: str | None) -> EpisodeGroup:
    with note_damage(file) as faults, open_file(file) as root:
        return EpisodeGroup(file.stem, (file,), "/", count_steps(root, file, "action"), task)
    return EpisodeGroup(file.stem, (file,), "/", 0, fault=faults[0])
