"""Read a LeRobot dataset's `meta/` folder, which lists its episodes, features and task texts.

A "feature" is LeRobot's word for a camera or a column.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from latentcache._util import limits, text
from latentcache._util.export_records import FILLED_SEGMENTS
from latentcache._util.types import Json
from latentcache.errors import SourceError
from latentcache.sources.common import is_image
from latentcache.sources.io.json_files import parsing, read_json, read_lines
from latentcache.sources.lerobot.parquet import open_parquet, require_within_limits
from latentcache.sources.names import NAMED_AS_DEPTH, is_depth

_VERSIONS = ("v2.0", "v2.1", "v3.0")


@dataclass(frozen=True, slots=True)
class EpisodeMeta:
    """What the metadata says about one episode."""

    number: int
    length: int
    tasks: tuple[str, ...]
    segments: tuple[tuple[int, int, str | None], ...]
    """The start, the stop and any text of each entry in LingBot-VA's `action_config`."""
    fields: Json
    """The episode's whole entry, if that says which files hold it. Otherwise it is empty."""


class LeRobotMeta:
    """The open `meta/` folder of the dataset at `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        file = root / "meta" / "info.json"
        with parsing(file):
            self.info = info = read_json(file)
            self.version = str(info["codebase_version"])
            if self.version not in _VERSIONS:
                raise SourceError(
                    f"{root} is a LeRobot {self.version} dataset, and latentcache reads "
                    f"{text.listing(_VERSIONS)}. Convert it, or upgrade latentcache."
                )
            self.fps = _get_float(info, "fps")
            if not 0 < self.fps < math.inf:
                raise ValueError(f"fps is {self.fps}")
            self.features: dict[str, Json] = info["features"]
            for name, feature in self.features.items():
                if not isinstance(feature, dict):
                    raise ValueError(f"the feature {name} is not an object")
            self.chunk_size = _get_int(info, "chunks_size") if info.get("chunks_size") else 1000
            """How many episodes share a `chunk-NNN` folder."""
        self.is_v3 = self.version == "v3.0"
        """In v3.0, episodes share their data files and videos, and the metadata is in Parquet."""
        records = list(self._read_records())
        self.records = {record.number: record for record in records}
        """The metadata of each episode, by its number."""
        if len(self.records) < len(records):
            repeated = (n for n, times in Counter(r.number for r in records).items() if times > 1)
            raise SourceError(
                f"The metadata of {root} lists {text.episode_list(repeated)} more than once. "
                "Give each episode one entry."
            )
        self.tasks_file = root / "meta" / ("tasks.parquet" if self.is_v3 else "tasks.jsonl")

    @cached_property
    def tasks(self) -> Mapping[int, str]:
        """The task texts, by the number that the `task_index` column uses for them."""
        file = self.tasks_file
        if not file.exists():
            return {}
        with parsing(file):
            rows = _read_parquet(file) if self.is_v3 else (row for _, row in read_lines(file))
            # pandas stores the text as the table's index, which older LeRobot releases left
            # unnamed. A row without a `task_index` is numbered by its position.
            completed = (
                {"task": row.get("__index_level_0__"), "task_index": position, **row}
                for position, row in enumerate(rows)
            )
            return {_get_int(row, "task_index"): _to_text(row["task"], "task") for row in completed}

    def original_segments(self, row: Json) -> list[Json]:
        """Return the `action_config` of an episode's entry as the dataset's author wrote it.

        If `export` filled it in and it has not been edited since, return what it was before.
        """
        config = row.get("action_config") or []
        filled = self._filled_segments.get(str(_get_int(row, "episode_index")), {})
        return list(filled["was"] if config == filled.get("wrote") else config)

    @cached_property
    def _filled_segments(self) -> Json:
        """By episode number, the `action_config` that `export` wrote, and what it was before."""
        file = self.root / FILLED_SEGMENTS
        return read_json(file, limits.LISTING_BYTES) if file.exists() else {}

    def lists_video(self, feature: str) -> bool:
        """Return False if the episodes' entries locate other cameras' videos but not this one's."""
        fields = next(iter(self.records.values())).fields if self.records else {}
        listed = [name for name in fields if name.startswith("videos/")]
        return not listed or any(name.startswith(f"videos/{feature}/") for name in listed)

    def _read_records(self) -> Iterator[EpisodeMeta]:
        rows: list[tuple[object, Json]] = []
        if self.is_v3:
            for file in sorted((self.root / "meta" / "episodes").glob("*/[!.]*.parquet")):
                with parsing(file):
                    rows += [(file, row) for row in _read_parquet(file)]
        else:
            rows += read_lines(self.root / "meta" / "episodes.jsonl")
        limits.require_count(len(rows), limits.EPISODES, "episodes")
        for where, row in rows:
            with parsing(where):
                tasks = row.get("tasks") or ()
                tasks = [tasks] if isinstance(tasks, str) else tasks
                length = _get_int(row, "length")
                limits.require_count(length, limits.FRAMES, "frames")
                yield EpisodeMeta(
                    number=_get_int(row, "episode_index"),
                    length=length,
                    tasks=tuple(_to_text(task, "tasks") for task in tasks),
                    segments=tuple(map(_parse_segment, self.original_segments(row))),
                    fields=row if self.is_v3 or "episode_file" in row else {},
                )


def find_cameras(features: Mapping[str, Json]) -> tuple[dict[str, str], dict[str, str]]:
    """Decide which features are RGB cameras.

    Return the feature of each camera, and the reason why each other feature with images is left
    out. The keys of both are camera names, which have `.` where the feature's name has `/`.
    """
    cameras, left_out = {}, {}
    for feature, entry in sorted(features.items()):
        name = feature.replace("/", ".")
        dtype, shape = entry.get("dtype"), _declared_shape(entry)
        is_raw_rgb = dtype == "uint8" and is_image(shape) and len(shape) == 3 and 3 in shape[::2]
        is_camera = is_raw_rgb or dtype in ("video", "image")
        if not (is_camera or is_image(shape) or ("shape" not in entry and ".images." in feature)):
            continue
        if _is_flagged_as_depth(entry):
            left_out[name] = "it is a depth map, not an RGB camera"
        elif is_depth(name):
            left_out[name] = NAMED_AS_DEPTH
        elif is_camera:
            cameras[name] = feature
        else:
            left_out[name] = (
                f"it looks like a camera, but its dtype in meta/info.json is {dtype!r}, not "
                "'video' or 'image'"
            )
    return cameras, left_out


def dimension_names(features: Mapping[str, Json]) -> dict[str, list[str]]:
    """Return the names of the dimensions of each vector column that has one name for each."""
    found = {}
    for feature, entry in sorted(features.items()):
        names = _flatten_names(entry.get("names"))
        if names and _declared_shape(entry) == [len(names)]:
            found[feature.replace("/", ".")] = names
    return found


def _flatten_names(names: object) -> list[str]:
    """Read `names` as datasets write it: `[a, b]`, `[[a, b]]`, `{"motors": [a, b]}` or `{a: 0}`."""
    if isinstance(names, dict):
        is_numbered = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if is_numbered else list(names.values())
    if isinstance(names, list):
        return [name for group in names for name in _flatten_names(group)]
    return [names] if isinstance(names, str) else []


def _declared_shape(entry: Json) -> list[int]:
    """Return a feature's shape, with 0 for any size that is not an integer."""
    shape = entry["shape"] if isinstance(entry.get("shape"), list) else []
    return [size if isinstance(size, int) else 0 for size in shape]


def _is_flagged_as_depth(entry: Json) -> bool:
    infos = (entry[key] for key in ("info", "video_info") if isinstance(entry.get(key), dict))
    return any(info.get("is_depth_map") or info.get("video.is_depth_map") for info in infos)


def _parse_segment(entry: object) -> tuple[int, int, str | None]:
    if not isinstance(entry, dict):
        raise ValueError("`action_config` must list objects with `start_frame` and `end_frame`")
    start, stop = _get_int(entry, "start_frame"), _get_int(entry, "end_frame")
    action = entry.get("action_text")
    return start, stop, None if action is None else _to_text(action, "action_text")


def _to_text(value: object, name: str) -> str:
    if not isinstance(value, str | int):
        raise ValueError(f"`{name}` is {json.dumps(value, default=str)}, which is no text")
    return str(value)


def _get_float(row: Json, name: str) -> float:
    try:
        return float(row[name])
    except (TypeError, ValueError):
        raise ValueError(f"`{name}` is {json.dumps(row[name], default=str)}") from None


def _get_int(row: Json, name: str) -> int:
    """Return a whole number that is not negative. It may be stored as a float or as text."""
    value = _get_float(row, name)
    if not (0 <= value < 2**53 and value.is_integer()):
        raise ValueError(f"`{name}` is {row[name]}")
    return int(value)


def _read_parquet(file: Path) -> list[Json]:
    """Read the rows of a metadata table, without its statistics."""
    with open_parquet(file) as parquet:
        names = [name for name in parquet.schema_arrow.names if not name.startswith("stats/")]
        limits.require_count(parquet.metadata.num_rows, limits.EPISODES, "rows")
        require_within_limits(parquet, names)
        return list(parquet.read(names).to_pylist())
