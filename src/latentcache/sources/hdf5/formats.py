"""The HDF5 formats of stable-worldmodel, robomimic and ALOHA."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from latentcache._util import limits, text
from latentcache._util.hashing import stat_signature
from latentcache.errors import SourceError, require_flag
from latentcache.sources import names
from latentcache.sources.base import Source, SourceTraits, explain_read_errors, note_damage
from latentcache.sources.hdf5.reader import (
    EpisodeGroup,
    GroupSource,
    arrays_in,
    count_steps,
    is_group,
    open_file,
    read_listing,
)
from latentcache.sources.io.array_source import ArraySource, as_text
from latentcache.sources.io.json_files import parse_json, parsing


def open_swm(path: Path) -> Source:
    opened = stat_signature([path])
    with ExitStack() as on_error:
        file = on_error.enter_context(open_file(path))
        source = ArraySource(
            format="swm-hdf5",
            path=path,
            arrays=arrays_in(file, path, skip=("ep_offset", "ep_len")),
            starts=list(map(int, read_listing(file["ep_offset"]))),
            lengths=list(map(int, read_listing(file["ep_len"]))),
            opened=opened,
            close=file.close,
        )
        on_error.pop_all()
    return source


_SKIPPED = ("next_obs", "initial_state")
"""The observations again, a row later; and a simulator's state before the first row."""
_LATE_FRAMES = (
    "LIBERO records a row's frame after its action, so the action to predict from frame t is in "
    "row t + 1. Its own trainers pair row t with row t."
)


def open_robomimic(
    path: Path, files: Sequence[Path], task: str | None, fps: float | None
) -> Source:
    takes: list[EpisodeGroup] = []
    rates, is_libero, is_upside_down = set(), False, False
    for file in files:
        with explain_read_errors(file), open_file(file) as root, parsing(file):
            if not is_group(data := root.get("data")):
                raise SourceError(f"{file} has no `data` group, unlike the rest. Move it away.")
            settings = _json(data, "env_args")
            words = _instruction(data) or settings.get("lang") if task is None else task
            prefix = "" if file == path else f"{file.stem}/"
            takes += _demos(root, file, prefix, as_text(words), is_given=task is not None)
            rates.add(text.nested(settings, "env_kwargs.control_freq"))
            is_libero |= "problem_info" in data.attrs
            is_upside_down |= as_text(data.attrs.get("macros_image_convention")) == "opengl"
    notes = [_LATE_FRAMES] * is_libero
    if fps is None and len(rates) > 1:
        notes.append("Its files state different rates, so it has none. Give --source-arg fps=N.")
    elif fps is None and isinstance(stated := rates.pop(), int | float) and stated > 0:
        fps = stated
    return GroupSource(
        format="robomimic",
        path=path,
        takes=takes,
        fps=fps,
        skip=_SKIPPED,
        traits=SourceTraits(upside_down=is_upside_down, notes=notes),
    )


def _demos(
    root: Any, file: Path, prefix: str, task: str, *, is_given: bool
) -> Iterator[EpisodeGroup]:
    limits.require_count(len(root["data"]), limits.EPISODES, "episodes")
    splits: dict[str, list[str]] = {}
    for split, members in sorted(root["mask"].items()) if "mask" in root else ():
        for name in set(map(as_text, read_listing(members))):
            splits.setdefault(name, []).append(split)
    for name in names.in_natural_order(root["data"]):
        demo = root["data"].get(name)
        take = EpisodeGroup(
            prefix + name, (file,), f"data/{name}", 0, task, tuple(splits.get(name, ()))
        )
        if demo is None:
            yield take._replace(fault="it is a link to a file that is missing")
        elif is_group(demo):
            yield take._replace(
                files=tuple(dict.fromkeys([file, Path(demo.file.filename)])),
                length=count_steps(demo, file, "actions"),
                task=task if is_given else as_text(_json(demo, "ep_meta").get("lang")) or task,
            )


def _instruction(data: Any) -> str:
    written = _json(data, "problem_info").get("language_instruction")
    pieces = written if isinstance(written, list) else [written]
    return " ".join(map(as_text, pieces)).strip('"')


def _json(node: Any, attribute: str) -> dict[str, Any]:
    try:
        value = parse_json(as_text(node.attrs.get(attribute)) or "{}")
    except ValueError as error:
        raise ValueError(f"the `{attribute}` of {node.name} is not JSON ({error})") from None
    return value if isinstance(value, dict) else {}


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
