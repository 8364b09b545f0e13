"""An open RLDS dataset, in which each record of the TFRecord files is one episode."""

import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from latentcache._util import limits, text
from latentcache._util.hashing import stat_signature
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources import Episode, EpisodeData, FramesInfo, Location
from latentcache.sources.base import SourceTraits, count_mismatch
from latentcache.sources.common import collect_faults, task_changes
from latentcache.sources.io.array_source import as_text
from latentcache.sources.io.arrays import LazyArray, RawFrames
from latentcache.sources.io.images import decode_images, probe_images
from latentcache.sources.io.json_files import parsing, read_json
from latentcache.sources.rlds.features import Feature, read_features
from latentcache.sources.rlds.records import (
    Span,
    ValueList,
    check_record,
    list_features,
    list_records,
)

_FILE_NAME = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class RldsSource:
    """The episodes of all splits, numbered in the order of `dataset_info.json`."""

    format = "rlds"
    unit = "episode"
    doubts: Sequence[str] = ()

    def __init__(self, path: Path, folder: Path) -> None:
        self.path = path
        self.fps: float | None = None
        self._description = folder / "features.json"
        self._features = features = read_features(self._description)
        self.cameras: Sequence[str] = list(features.cameras)
        self.left_out: Mapping[str, str] = features.left_out
        note = f"The metadata of whole episodes is not read: {text.listing(features.metadata)}."
        self.traits = SourceTraits(notes=[note] if features.metadata else [])
        # Counting the steps reads the least of a scalar that is not compressed.
        candidates = [*features.columns.values(), *features.cameras.values()]
        self._counted = min(candidates, key=lambda f: (f.encoding != "none", len(f.shape)))
        self._places: list[tuple[Path, Span | None]] = []
        self._checked: set[tuple[int, str]] = set()
        """The episodes whose checksum has passed, each with the state of its file."""
        self._last: dict[int, tuple[tuple[int, str], dict[str, ValueList]]] = {}
        """The same pair for the record that each thread read last, and that record's features."""
        episodes: list[Episode] = []
        for split, files in _list_files(folder).items():
            found = (each for file, count in files.items() for each in self._measure(file, count))
            for at, (length, fault) in enumerate(found):
                episodes.append(Episode(len(episodes), f"{split}/{at}", length, (split,), fault))
        self.episodes: Sequence[Episode] = episodes

    def locate(self, episode: Episode, camera: str | None) -> Location:
        file, record = self._places[episode.number]
        return Location((file, self._description), (camera, record))

    def rows(self, episode: Episode) -> EpisodeData:
        with self._open(episode) as (file, lists):
            columns = {}
            for name, feature in self._features.columns.items():
                columns[name] = rows = feature.rows(file, _values_of(feature, lists))
                if len(rows) != episode.length:
                    raise SourceError(
                        f"it has {len(rows)} rows of {name} for {episode.length} steps"
                    )
            task = lists.get(self._features.task or "")
            texts = [as_text(item.read(file)) for item in task.items(file)] if task else []
        return EpisodeData(columns, task_changes(texts) if any(texts) else ())

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        if self._features.cameras[camera].encoding == "image":
            return probe_images(self._images(episode, camera))
        return self._raw_frames(episode, camera).probe(0, episode.length)

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        if self._features.cameras[camera].encoding != "image":
            yield from self._raw_frames(episode, camera).frames(0, episode.length)
            return
        yield from decode_images(self._images(episode, camera))

    def close(self) -> None:
        """No file stays open between calls, so there is nothing to close."""

    def _measure(self, path: Path, count: int) -> Iterator[tuple[int, str]]:
        """Note the places of a file's `count` episodes, and yield the length or fault of each.

        Those that cannot be found keep their numbers, so that damage renumbers no other episode.
        """
        records: list[Span] = []
        measured: list[tuple[int, str]] = []
        problem = "is missing"
        if path.exists():
            with collect_faults(path) as faults, path.open("rb") as file:
                for record in itertools.islice(list_records(file), count + 1):
                    records.append(record)
                    measured.append(self._count_steps(path, file, record))
            problem = faults[0] if faults else "ends early"
        if len(records) > count:
            raise SourceError(
                f"{path} has more records than the {count:,} that dataset_info.json lists. "
                "Fetch both again."
            )
        absent = count - len(records)
        self._places += [(path, record) for record in (*records, *[None] * absent)]
        yield from measured
        yield from [(0, f"its file {path.name} {problem}")] * absent

    def _count_steps(self, path: Path, file: BinaryIO, record: Span) -> tuple[int, str]:
        with collect_faults(path) as faults:
            wanted = (each for each in list_features(file, record) if each[0] == self._counted.key)
            values = _values_of(self._counted, dict(itertools.islice(wanted, 1)))
            length = self._counted.count(file, values)
            limits.require_count(length, limits.FRAMES, "steps")
            return length, ""
        return 0, faults[0]

    @contextmanager
    def _open(self, episode: Episode) -> Iterator[tuple[BinaryIO, dict[str, ValueList]]]:
        """Open an episode's file, check its record, and find its features."""
        path, record = self._places[episode.number]
        if record is None:
            raise SourceError(episode.fault)
        state = episode.number, stat_signature([path])
        with path.open("rb") as file:
            if state not in self._checked:
                check_record(file, record)
                self._checked.add(state)
            thread = threading.get_ident()
            if thread not in self._last or self._last[thread][0] != state:
                self._last[thread] = state, dict(list_features(file, record))
            yield file, self._last[thread][1]

    def _images(self, episode: Episode, camera: str) -> Iterator[bytes]:
        with self._open(episode) as (file, lists):
            items = _values_of(self._features.cameras[camera], lists).items(file)
            if len(items) != episode.length:
                raise count_mismatch(len(items), episode.length)
            yield from (item.read(file) for item in items)

    def _raw_frames(self, episode: Episode, camera: str) -> RawFrames:
        feature = self._features.cameras[camera]
        with self._open(episode) as (file, lists):
            frames = feature.rows(file, _values_of(feature, lists))
        if len(frames) != episode.length:
            raise count_mismatch(len(frames), episode.length)
        return RawFrames(LazyArray.in_memory(frames, self.path))


def _values_of(feature: Feature, lists: Mapping[str, ValueList]) -> ValueList:
    if feature.key not in lists:
        raise SourceError(f"its record has no {feature.key}")
    return lists[feature.key]


def _list_files(folder: Path) -> dict[str, dict[Path, int]]:
    """Return the number of episodes in each file of each split."""
    splits: dict[str, dict[Path, int]] = {}
    with parsing(description := folder / "dataset_info.json"):
        info = read_json(description)
        if (file_format := info.get("fileFormat", "tfrecord")) != "tfrecord":
            raise SourceError(
                f"{folder} is stored as {file_format}, and latentcache reads TFRecord files. "
                "Build it with --file_format=tfrecord."
            )
        for split in info["splits"]:
            counts = list(map(int, split.get("shardLengths", ())))
            files = splits[str(split["name"])] = {}
            for at, count in enumerate(counts):
                name = split.get("filepathTemplate", _FILE_NAME)
                parts = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
                parts |= {"SHARD_X_OF_Y": "{SHARD_INDEX}-of-{NUM_SHARDS}"}
                parts |= {"SHARD_INDEX": f"{at:05d}", "NUM_SHARDS": f"{len(counts):05d}"}
                for part, value in parts.items():
                    name = name.replace(f"{{{part}}}", value)
                if count < 0 or Path(name).is_absolute() or ".." in Path(name).parts:
                    raise ValueError(f"it lists {count} episodes in {name}")
                files[folder / name] = count
        total = sum(count for files in splits.values() for count in files.values())
        limits.require_count(total, limits.EPISODES, "episodes")
    return splits
