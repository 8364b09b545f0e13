"""The `meta/` folder: which episodes there are, and what is declared of them."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow.parquet as pq

from latentcache._util import limits, text
from latentcache._util.export_records import FILLED_SEGMENTS
from latentcache._util.types import Json
from latentcache.errors import SourceError
from latentcache.sources.base import is_image
from latentcache.sources.io.json_files import parsing, read_json, read_lines
from latentcache.sources.lerobot.parquet import require_readable
from latentcache.sources.names import NAMED_AS_DEPTH, is_depth

_VERSIONS = ("v2.0", "v2.1", "v3.0")


@dataclass(frozen=True, slots=True)
class Record:
    number: int
    length: int
    tasks: tuple[str, ...]
    segments: tuple[tuple[int, int, str | None], ...]
    """From LingBot-VA's `action_config`."""
    fields: Json


class Meta:
    def __init__(self, root: Path) -> None:
        self.root = root
        file = root / "meta" / "info.json"
        with parsing(file):
            self.info: Json = read_json(file)
            self.version = str(self.info["codebase_version"])
            if self.version not in _VERSIONS:
                raise SourceError(
                    f"{root} is a LeRobot {self.version} dataset, and latentcache reads "
                    f"{text.listing(_VERSIONS)}. Convert it, or upgrade latentcache."
                )
            self.fps = _number(self.info, "fps")
            if not 0 < self.fps < math.inf:
                raise ValueError(f"fps is {self.fps}")
            self.features = {name: _feature(name, f) for name, f in self.info["features"].items()}
            self.chunk_size = (
                _whole(self.info, "chunks_size") if self.info.get("chunks_size") else 1000
            )
        self.shares_files = self.version == "v3.0"
        records = list(self._read_records())
        self.records = {record.number: record for record in records}
        if len(self.records) < len(records):
            twice = (n for n, times in Counter(r.number for r in records).items() if times > 1)
            raise SourceError(
                f"The metadata of {root} lists {text.episode_list(twice)} more than once. "
                "Give each episode one entry."
            )
        self.tasks_file = root / "meta" / ("tasks.parquet" if self.shares_files else "tasks.jsonl")

    @cached_property
    def tasks(self) -> Mapping[int, str]:
        """The texts that the `task_index` column refers to."""
        file = self.tasks_file
        if not file.exists():
            return {}
        with parsing(file):
            rows = _read_parquet(file) if self.shares_files else (r for _, r in read_lines(file))
            # pandas stores the text as the frame's index, which older releases left unnamed.
            named = (
                {"task": row.get("__index_level_0__"), "task_index": place, **row}
                for place, row in enumerate(rows)
            )
            return {_whole(row, "task_index"): _text(row["task"], "task") for row in named}

    def own_segments(self, row: Json) -> list[Json]:
        """An episode's `action_config`, without what an export filled in."""
        config = row.get("action_config") or []
        filled = self._filled.get(str(_whole(row, "episode_index")), {})
        return list(filled["was"] if config == filled.get("wrote") else config)

    @cached_property
    def _filled(self) -> Json:
        file = self.root / FILLED_SEGMENTS
        return read_json(file, limits.LISTING_BYTES) if file.exists() else {}

    def lists_video(self, camera: str) -> bool:
        """False for a camera that the episode table leaves out while it lists others."""
        fields = next(iter(self.records.values())).fields if self.records else {}
        listed = [name for name in fields if name.startswith("videos/")]
        return not listed or any(name.startswith(f"videos/{camera}/") for name in listed)

    def _read_records(self) -> Iterator[Record]:
        rows: list[tuple[object, Json]] = []
        if self.shares_files:
            for file in sorted((self.root / "meta" / "episodes").glob("*/[!.]*.parquet")):
                with parsing(file):
                    rows += [(file, row) for row in _read_parquet(file)]
        else:
            file = self.root / "meta" / "episodes.jsonl"
            rows += read_lines(file)
        limits.require_count(len(rows), limits.EPISODES, "episodes")
        for place, row in rows:
            with parsing(place):
                tasks = row.get("tasks") or ()
                tasks = [tasks] if isinstance(tasks, str) else tasks
                limits.require_count(length := _whole(row, "length"), limits.FRAMES, "frames")
                yield Record(
                    number=_whole(row, "episode_index"),
                    length=length,
                    tasks=tuple(_text(task, "tasks") for task in tasks),
                    segments=tuple(map(_segment, self.own_segments(row))),
                    fields=row if self.shares_files or "episode_file" in row else {},
                )


def _feature(name: str, entry: object) -> Json:
    if not isinstance(entry, dict):
        raise ValueError(f"the feature {name} is not an object")
    return entry


def _segment(entry: object) -> tuple[int, int, str | None]:
    if not isinstance(entry, dict):
        raise ValueError("`action_config` must list objects with `start_frame` and `end_frame`")
    words = entry.get("action_text")
    bounds = _whole(entry, "start_frame"), _whole(entry, "end_frame")
    return *bounds, None if words is None else _text(words, "action_text")


def _text(value: object, name: str) -> str:
    if not isinstance(value, str | int):
        raise ValueError(f"`{name}` is {json.dumps(value, default=str)}, which is no text")
    return str(value)


def _number(row: Json, name: str) -> float:
    try:
        return float(row[name])
    except (TypeError, ValueError):
        raise ValueError(f"`{name}` is {json.dumps(row[name], default=str)}") from None


def _whole(row: Json, name: str) -> int:
    value = _number(row, name)
    if not (0 <= value < 2**53 and value.is_integer()):
        raise ValueError(f"`{name}` is {row[name]}")
    return int(value)


def _read_parquet(file: Path) -> list[Json]:
    with pq.ParquetFile(file) as parquet:
        names = [name for name in parquet.schema_arrow.names if not name.startswith("stats/")]
        limits.require_count(parquet.metadata.num_rows, limits.EPISODES, "rows")
        require_readable(parquet, names)
        return list(parquet.read(names).to_pylist())


def sort_features(features: Mapping[str, Json]) -> tuple[dict[str, str], dict[str, str]]:
    """By camera name: the feature of each camera, and why each other picture is left out."""
    cameras, left_out = {}, {}
    for feature, entry in sorted(features.items()):
        name, dtype, shape = feature.replace("/", "."), entry.get("dtype"), _shape(entry)
        is_raw = dtype == "uint8" and is_image(shape) and len(shape) == 3 and 3 in shape[::2]
        is_camera = is_raw or dtype in ("video", "image")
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


def _shape(entry: Json) -> list[int]:
    shape = entry.get("shape")
    return (
        [side if isinstance(side, int) else 0 for side in shape] if isinstance(shape, list) else []
    )


def _is_flagged_as_depth(entry: Json) -> bool:
    infos = (info for key in ("info", "video_info") if isinstance(info := entry.get(key), dict))
    return any(info.get("is_depth_map") or info.get("video.is_depth_map") for info in infos)
