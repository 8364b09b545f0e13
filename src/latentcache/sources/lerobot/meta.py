"""The `meta/` folder: which episodes there are, and which files hold each."""

import bisect
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from latentcache import text
from latentcache.errors import SourceError
from latentcache.receipts import FILLED_SEGMENTS
from latentcache.sources.jsonfiles import parsing, read_lines
from latentcache.sources.lerobot.spans import Span

Json = dict[str, Any]
_VERSIONS = ("v2.0", "v2.1", "v3.0")
_PLACEHOLDER = re.compile(r"\{([^{}:]*)(?::(0?\d{0,2}d))?\}")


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
            self.info: Json = json.loads(file.read_bytes())
            self.version = str(self.info["codebase_version"])
            if self.version not in _VERSIONS:
                raise SourceError(
                    f"{root} is a LeRobot {self.version} dataset, and latentcache reads "
                    f"{text.listing(_VERSIONS)}. Convert it, or upgrade latentcache."
                )
            self.fps = _number(self.info, "fps")
            if not 0 < self.fps < math.inf:
                raise ValueError(f"fps is {self.fps}")
            self.features = {name: dict(entry) for name, entry in self.info["features"].items()}
        self._shared_files = self.version == "v3.0"
        records = list(self._read_records())
        self.records = {record.number: record for record in records}
        if len(self.records) < len(records):
            twice = (n for n, times in Counter(r.number for r in records).items() if times > 1)
            raise SourceError(
                f"The metadata of {root} lists {text.episode_list(twice)} more than once. "
                "Give each episode one entry."
            )
        self.tasks_file = root / "meta" / ("tasks.parquet" if self._shared_files else "tasks.jsonl")
        self._files: dict[str, dict[Path, list[tuple[float, int]]]] = {}

    @cached_property
    def tasks(self) -> Mapping[int, str]:
        """The texts that the `task_index` column refers to."""
        file = self.tasks_file
        if not file.exists():
            return {}
        with parsing(file):
            rows = _read_parquet(file) if self._shared_files else (r for _, r in read_lines(file))
            # pandas stores the text as the frame's index, which older releases left unnamed.
            named = ({"task": row.get("__index_level_0__"), **row} for row in rows)
            return {_whole(row, "task_index"): _text(row["task"], "task") for row in named}

    def own_segments(self, row: Json) -> list[Json]:
        """An episode's `action_config`, without what an export filled in."""
        config = row.get("action_config") or []
        filled = self._filled.get(str(_whole(row, "episode_index")), {})
        return list(filled["was"] if config == filled.get("wrote") else config)

    @cached_property
    def _filled(self) -> Json:
        with parsing(file := self.root / FILLED_SEGMENTS):
            return dict(json.loads(file.read_bytes())) if file.exists() else {}

    @property
    def chunk_size(self) -> int:
        return int(self.info.get("chunks_size") or 1000)

    def data_file(self, record: Record) -> Path:
        return self._fill("data_path", record, "data", {})

    def video_file(self, record: Record, camera: str) -> Path:
        return self._fill("video_path", record, f"videos/{camera}", {"video_key": camera})

    def lists_video(self, camera: str) -> bool:
        """False for a camera that the episode table leaves out while it lists others."""
        fields = next(iter(self.records.values())).fields if self.records else {}
        listed = [name for name in fields if name.startswith("videos/")]
        return not listed or f"videos/{camera}/file_index" in listed

    def span(self, record: Record, camera: str) -> Span | None:
        """None where each episode has a video of its own."""
        if not self._shared_files:
            return None
        field = f"videos/{camera}/from_timestamp"
        if camera not in self._files:
            by_file: dict[Path, list[tuple[float, int]]] = {}
            for other in self.records.values():
                entry = self._field(other, field), other.length
                by_file.setdefault(self.video_file(other, camera), []).append(entry)
            self._files[camera] = {file: sorted(entries) for file, entries in by_file.items()}
        start = self._field(record, field)
        entries = self._files[camera][self.video_file(record, camera)]
        after = bisect.bisect_right(entries, (start, math.inf))
        if after > 1 and entries[after - 2][0] == start and entries[after - 2][1]:
            raise SourceError(f"another episode starts at the same {start:g} s of its video")
        return Span(
            start=start,
            end=record.fields.get(f"videos/{camera}/to_timestamp"),
            next_start=entries[after][0] if after < len(entries) else None,
            file_end=entries[-1][0] + entries[-1][1] / self.fps,
        )

    def _field(self, record: Record, name: str) -> float:
        if record.fields.get(name) is None:
            raise SourceError(
                f"{self.root / 'meta' / 'episodes'} gives no `{name}` for episode "
                f"{record.number}, so its data cannot be found. Convert the dataset again."
            )
        return float(record.fields[name])

    def _fill(self, key: str, record: Record, prefix: str, extra: Json) -> Path:
        """Fill a path template by name only: `str.format` would follow attributes too."""
        values = {"episode_index": record.number, **extra}
        if self._shared_files:
            for name in ("chunk_index", "file_index"):
                values[name] = int(self._field(record, f"{prefix}/{name}"))
        else:
            chunk = record.number // self.chunk_size
            values.update(episode_chunk=chunk, chunk_index=chunk)

        def value(match: re.Match[str]) -> str:
            if match[1] not in values:
                raise self._bad_template(key, f"has {match[0]}; use only {text.listing(values)}")
            return format(values[match[1]], match[2] or "")

        if not isinstance(self.info.get(key), str):
            raise self._bad_template(key, "is missing")
        relative = _PLACEHOLDER.sub(value, self.info[key]).replace("\\", "/")
        if relative.startswith("/") or ".." in relative.split("/"):
            raise self._bad_template(key, "leads outside the dataset")
        return self.root / relative

    def _bad_template(self, key: str, fault: str) -> SourceError:
        return SourceError(f"`{key}` in {self.root / 'meta' / 'info.json'} {fault}. Correct it.")

    def _read_records(self) -> Iterator[Record]:
        rows: list[tuple[object, Json]] = []
        if self._shared_files:
            for file in sorted((self.root / "meta" / "episodes").glob("*/[!.]*.parquet")):
                with parsing(file):
                    rows += [(file, row) for row in _read_parquet(file)]
        else:
            file = self.root / "meta" / "episodes.jsonl"
            with parsing(file):
                rows += read_lines(file)
        for place, row in rows:
            with parsing(place):
                tasks = row.get("tasks") or ()
                tasks = [tasks] if isinstance(tasks, str) else tasks
                yield Record(
                    number=_whole(row, "episode_index"),
                    length=_whole(row, "length"),
                    tasks=tuple(_text(task, "tasks") for task in tasks),
                    segments=tuple(map(_segment, self.own_segments(row))),
                    fields=row if self._shared_files else {},
                )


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
    if value < 0 or not value.is_integer():
        raise ValueError(f"`{name}` is {row[name]}")
    return int(value)


def _read_parquet(file: Path) -> list[Json]:
    with pq.ParquetFile(file) as parquet:
        names = [name for name in parquet.schema_arrow.names if not name.startswith("stats/")]
        return list(parquet.read(names).to_pylist())
