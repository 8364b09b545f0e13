"""Open the HDF5 formats with rules of their own: stable-worldmodel, robomimic, ALOHA."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from latentcache._util import limits, text
from latentcache._util.hashing import stat_signature
from latentcache.errors import SourceError, require_flag
from latentcache.sources import names
from latentcache.sources.base import Source, SourceTraits, explain_read_errors
from latentcache.sources.common import check_task, collect_faults
from latentcache.sources.groups.source import EpisodeGroup, GroupSource
from latentcache.sources.hdf5 import reader
from latentcache.sources.hdf5.reader import hdf5_files, open_file
from latentcache.sources.io.array_source import ArraySource, Swapped, as_text, camera_arrays
from latentcache.sources.io.arrays import EncodedFrames
from latentcache.sources.io.json_files import parse_json, parsing

_LIBERO_NOTE = (
    "LIBERO records a row's frame after its action, so the action to predict from frame t is in "
    "row t + 1. Its own trainers pair row t with row t."
)
_ALOHA_RATE_NOTE = (
    "Its files state no rate, and ALOHA records at 50 fps. --source-arg fps=N gives another."
)
_ALOHA_COLOUR_WARNING = (
    "These files look like ALOHA's, whose recorder swaps red and blue in its JPEGs, so they are "
    "swapped back. If yours did not, give --source-arg bgr=false. To confirm it, give bgr=true."
)


def named_layout(file: Path) -> str | None:
    """Return the name of the format in this module that a file is in, if it can be opened."""
    with suppress(OSError), open_file(file) as root:
        if "ep_len" in root and "ep_offset" in root:
            return "swm-hdf5"
        if reader.is_group(data := root.get("data")):
            # A `data` group that has arrays or observations of its own is itself one episode.
            is_episode = len(data) and not any(_may_be_demo(n, data.get(n)) for n in data)
            return None if is_episode else "robomimic"
        marks = "observations/qpos" in root or "compress_len" in root or "compress" in root.attrs
        if "observations/images" in root and marks:
            return "aloha"
    return None


def detect_swm(path: Path) -> Source | None:
    """Open `path` if it is a stable-worldmodel file, or a folder that contains one.

    Each array in such a file has the rows of all episodes. `ep_offset` has the first row of each
    episode, and `ep_len` has its length.
    """
    return _open_swm(path, hdf5_files(path))


def detect_export(path: Path) -> Source | None:
    """Open the stable-worldmodel file that `latentcache export` wrote into the folder `path`."""
    return _open_swm(path, hdf5_files(path, exported=True))


def detect_robomimic(
    path: Path, *, task: str | None = None, fps: float | None = None
) -> Source | None:
    """Open `path` if it is a robomimic, LIBERO or Isaac Lab file, or a folder of them.

    Each episode is a group `data/demo_N`, and `mask/NAME` lists the demos of a split. `task` and
    `fps` replace the task texts and the frame rate that the files state.
    """
    files = hdf5_files(path)
    if _first_layout(files) != "robomimic":
        return None
    check_task(task)
    # robomimic's downloads have a `low_dim.hdf5` with the same demos as the `image.hdf5` beside it.
    files = [file for file in files if not _lacks_frames(file)] or files
    groups: list[EpisodeGroup] = []
    rates = set()
    is_libero = is_upside_down = False
    for file in files:
        with explain_read_errors(file), open_file(file) as root, parsing(file):
            if not reader.is_group(data := root.get("data")):
                raise SourceError(f"{file} has no `data` group, unlike the rest. Move it away.")
            env_args = _json_attribute(data, "env_args")
            file_task = (_libero_task(data) or env_args.get("lang")) if task is None else task
            prefix = "" if file == path else f"{file.stem}/"
            groups += _demos(root, file, prefix, as_text(file_task), forced=task is not None)
            rates.add(text.nested(env_args, "env_kwargs.control_freq"))
            is_libero |= "problem_info" in data.attrs
            is_upside_down |= as_text(data.attrs.get("macros_image_convention")) == "opengl"
    notes = [_LIBERO_NOTE] if is_libero else []
    if fps is None and len(rates) > 1:
        notes.append("Its files state different rates, so it has none. Give --source-arg fps=N.")
    elif fps is None and isinstance(stated := rates.pop(), int | float) and stated > 0:
        fps = stated
    traits = SourceTraits(upside_down=is_upside_down, notes=notes)
    # `next_obs` repeats the observations one row later. `initial_state` is the simulator's state
    # before the first row.
    return GroupSource("robomimic", path, groups, fps, traits, skip=("next_obs", "initial_state"))


def detect_aloha(
    path: Path, *, task: str | None = None, fps: float = 50, bgr: bool | None = None
) -> Source | None:
    """Open `path` if it is an ALOHA or ACT file, or a folder of them.

    Each episode is a file with `action` and a group `observations`. The files state neither a
    task text nor a frame rate, so `task` and `fps` give them. `bgr` says whether red and blue
    are swapped in the JPEGs. By default they are taken to be, with a warning.
    """
    files = hdf5_files(path)
    if _first_layout(files) != "aloha" and not (files and _is_like_aloha(files[0])):
        return None
    check_task(task)
    require_flag(bgr=True if bgr is None else bgr)
    groups = [_aloha_episode(file, task) for file in files]
    traits = SourceTraits(notes=[_ALOHA_RATE_NOTE])
    # `compress_len` has the length of each JPEG. It is not needed, because a JPEG marks its own
    # end, and it is not in the order of the cameras.
    swapped: Swapped = () if bgr is False else ("encoded",)
    source = GroupSource("aloha", path, groups, fps, traits, skip=("compress_len",), bgr=swapped)
    source.doubts = [_ALOHA_COLOUR_WARNING] if bgr is None and source.encoded_cameras else []
    return source


def _first_layout(files: list[Path]) -> str | None:
    """Return the `named_layout` of the first file that opens and is not empty."""
    return next((named_layout(file) for file in files if reader.root_names([file])), None)


def _may_be_demo(name: str, node: Any) -> bool:
    is_observations = name in ("obs", "observation", "observations", "images")
    return node is None or (reader.is_group(node) and not is_observations)


def _is_like_aloha(file: Path) -> bool:
    """Return whether a file without ALOHA's marks can be read as ALOHA's, and keep its colours.

    It must have `observations` with raw frames, an action for each frame, and no frame rate.
    """
    with suppress(OSError), open_file(file) as root:
        has_parts = reader.is_group(root.get("observations")) and {"action", "actions"} & set(root)
        if has_parts and "fps" not in root and "fps" not in root.attrs:
            length = reader.episode_length(root, file, "action")
            cameras = camera_arrays(reader.arrays_in(root, file)).values()
            return all(a.rows == length and not EncodedFrames.fits(a) for a in cameras)
    return False


def _lacks_frames(file: Path) -> bool:
    """Return whether a robomimic file has demos, and neither its first nor its last has frames."""
    with explain_read_errors(file), open_file(file) as root:
        data = root.get("data")
        keys = list(data) if reader.is_group(data) else []
        demos = list(filter(reader.is_group, (data.get(key) for key in keys[:1] + keys[-1:])))
        return bool(demos) and not any(camera_arrays(reader.arrays_in(d, file)) for d in demos)


def _open_swm(path: Path, files: list[Path]) -> Source | None:
    if _first_layout(files) != "swm-hdf5":
        return None
    file = names.at_most_one(files, path, "HDF5 files") or path
    signature = stat_signature([file])
    with ExitStack() as on_error:
        root = on_error.enter_context(open_file(file))
        source = ArraySource(
            format="swm-hdf5",
            path=file,
            arrays=reader.arrays_in(root, file, skip=("ep_offset", "ep_len")),
            starts=list(map(int, reader.read_list(root["ep_offset"]))),
            lengths=list(map(int, reader.read_list(root["ep_len"]))),
            opened=signature,
            close=root.close,
        )
        on_error.pop_all()
    return source


def _demos(root: Any, file: Path, prefix: str, task: str, forced: bool) -> Iterator[EpisodeGroup]:
    """Yield the episodes of a robomimic file, with `prefix` before their names.

    A demo gets the text `task` if it states none of its own, or if `forced` is true.
    """
    limits.require_count(len(root["data"]), limits.EPISODES, "episodes")
    splits_of: dict[str, list[str]] = {}
    for split, members in sorted(root["mask"].items()) if "mask" in root else ():
        for name in set(map(as_text, reader.read_list(members))):
            splits_of.setdefault(name, []).append(split)
    for name in names.in_natural_order(root["data"]):
        demo = root["data"].get(name)
        splits = tuple(splits_of.get(name, ()))
        group = EpisodeGroup(prefix + name, (file,), f"data/{name}", 0, task, splits)
        if demo is None:
            yield group._replace(fault="it is a link to a file that is missing")
        elif reader.is_group(demo):
            length = reader.episode_length(demo, file, "actions")
            own_task = "" if forced else as_text(_json_attribute(demo, "ep_meta").get("lang"))
            files = tuple(dict.fromkeys([file, Path(demo.file.filename)]))
            yield group._replace(files=files, length=length, task=own_task or task)


def _libero_task(data: Any) -> str:
    """Return the task text in a `data` group's `problem_info`, or "" if there is none."""
    instruction = _json_attribute(data, "problem_info").get("language_instruction")
    parts = instruction if isinstance(instruction, list) else [instruction]
    return " ".join(map(as_text, parts)).strip('"')


def _json_attribute(group: Any, name: str) -> dict[str, Any]:
    """Parse an attribute that holds a JSON object. Return `{}` if it is missing or no object."""
    try:
        value = parse_json(as_text(group.attrs.get(name)) or "{}")
    except ValueError as error:
        raise ValueError(f"the `{name}` of {group.name} is not JSON ({error})") from None
    return value if isinstance(value, dict) else {}


def _aloha_episode(file: Path, task: str | None) -> EpisodeGroup:
    """Return the episode in an ALOHA file. If the file is damaged, the episode has a fault."""
    with collect_faults(file) as faults, open_file(file) as root:
        length = reader.episode_length(root, file, "action")
        return EpisodeGroup(file.stem, (file,), "/", length, task)
    return EpisodeGroup(file.stem, (file,), "/", 0, fault=faults[0])
