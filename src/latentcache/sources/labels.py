"""A label file: a list of samples, each with its images and its metadata."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latentcache._util import limits, text
from latentcache._util.hashing import Hasher, digest, stat_signature
from latentcache._util.types import Array, Json
from latentcache.errors import SourceError
from latentcache.sources.base import Episode, EpisodeData, FramesInfo, Location, Source
from latentcache.sources.io.images import decode_image, open_image, read_image
from latentcache.sources.io.json_files import parse_json, parsing, read_lines, read_text
from latentcache.sources.io.video import Video
from latentcache.sources.names import is_label_file

_CAMERA = "images"


class Names(NamedTuple):
    """What a lab calls the fields of a sample."""

    images: str
    video: str
    frames: str
    metadata: str


def detect(
    path: Path,
    *,
    samples: str | None = None,
    images: str = "images",
    video: str = "video",
    frames: str = "frames",
    metadata: str = "metadata",
    root: str = ".",
) -> Source | None:
    if not (is_label_file(path.name) and path.is_file()):
        return None
    names = Names(*map(str, (images, video, frames, metadata)))
    return LabelSource(path, samples, names, path.parent / Path(str(root)).expanduser())


class LabelSource:
    """A sample is an episode of one row, numbered by its place in the file."""

    format = "labels"
    unit = "sample"
    fps: float | None = None
    cameras: Sequence[str] = (_CAMERA,)
    left_out: Mapping[str, str] = {}
    doubts: Sequence[str] = ()

    def __init__(self, path: Path, key: str | None, names: Names, root: Path) -> None:
        self.path, self._names, self._root = path, names, root
        self._opened = stat_signature([path])
        with parsing(path):
            self._samples = _read_samples(path, key, names)
            limits.require_count(len(self._samples), limits.EPISODES, "samples")
        self.episodes: Sequence[Episode] = [
            Episode(number, f"sample_{number:06d}", 1) for number in range(len(self._samples))
        ]
        # The windows of neighbouring samples overlap.
        self._video = lru_cache(64)(Video.scan)
        self._image_footage = lru_cache(4096)(_image_footage)

    def locate(self, episode: Episode, camera: str | None) -> Location:
        if camera is None:
            return Location((self.path,), (episode.number, self._names, self._opened))
        return Location(*self._pictures(episode))

    def rows(self, episode: Episode) -> EpisodeData:
        sample = self._sample(episode)
        metadata = sample.get(self._names.metadata)
        if not isinstance(metadata, dict | None):
            raise SourceError(f"its `{self._names.metadata}` is not an object")
        names = self._names
        pictures = (names.images,) if sample.get(names.images) else (names.video, names.frames)
        others = {n: value for n, value in sample.items() if n not in (*pictures, names.metadata)}
        labels = others | (metadata or {})
        meant = labels if metadata is None else metadata
        written = [sample.get(name) for name in pictures]
        return EpisodeData(
            dict(_columns(labels)), labels=labels, metadata=sorted(meant), pictures=written
        )

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        files, ranks = self._pictures(episode)
        if ranks is None:
            pictures = [self._image_footage(file) for file in files]
        else:
            video = self._video(files[0])
            if max(ranks) >= len(video.shown):
                raise SourceError(f"{files[0].name} has frames 0 to {len(video.shown) - 1} only")
            pictures = [video.probe(rank, 1) for rank in ranks]
        return pictures[0]._replace(digest=digest([picture.digest for picture in pictures]))

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        files, ranks = self._pictures(episode)
        if ranks is None:
            yield from (decode_image(read_image(file)) for file in files)
        else:
            picked = self._video(files[0]).pick(ranks)
            yield from (picked[rank][None] for rank in ranks)

    def close(self) -> None:
        self._video.cache_clear()

    def _sample(self, episode: Episode) -> Json:
        if not isinstance(sample := self._samples[episode.number], dict):
            raise SourceError("it is not an object")
        return sample

    def _pictures(self, episode: Episode) -> tuple[tuple[Path, ...], list[int] | None]:
        """A sample's image files, or its video and the frames in it."""
        sample, names = self._sample(episode), self._names
        if sample.get(names.images):
            return tuple(self._file(p, names.images) for p in _listed(sample[names.images])), None
        if not sample.get(names.video):
            raise SourceError(
                f"it has neither `{names.images}` nor `{names.video}`; if the field has another "
                "name, give --source-arg images=NAME"
            )
        ranks = _listed(sample.get(names.frames))
        if not ranks or not all(type(r) in (int, float) and r >= 0 and r % 1 == 0 for r in ranks):
            raise SourceError(f"its `{names.frames}` must list frame numbers, counted from 0")
        return (self._file(sample[names.video], names.video),), [int(rank) for rank in ranks]

    def _file(self, written: object, field: str) -> Path:
        if not isinstance(written, str) or "\0" in written:
            raise SourceError(f"its `{field}` holds something other than a path")
        return self._root / written.replace("\\", "/")


def _read_samples(path: Path, key: str | None, names: Names) -> list[Any]:
    try:
        content = parse_json(read_text(path, limits.LISTING_BYTES))
    except json.JSONDecodeError as error:
        if path.suffix.lower() == ".json" and error.msg != "Extra data":
            raise
        return [sample for _, sample in read_lines(path)]
    if isinstance(content, list):
        return content
    if not isinstance(content, dict):
        raise ValueError("it holds no list of samples")
    lists = [name for name, value in content.items() if isinstance(value, list)]
    found = [n for n in lists if n == key or (key is None and _holds_objects(content[n]))]
    own = {names.images, names.video, names.frames}
    if key is None and (likely := [name for name in found if own & content[name][0].keys()]):
        found = likely
    elif key is None and own & content.keys():
        return [content]  # JSON Lines with one line.
    if len(found) != 1:
        raise SourceError(
            f"Cannot tell which field of {path} lists the samples. Give --source-arg "
            f"samples=NAME, with one of: {text.listing(lists)}."
        )
    return list(content[found[0]])


def _holds_objects(values: list[Any]) -> bool:
    return bool(values) and isinstance(values[0], dict)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _image_footage(file: Path) -> FramesInfo:
    encoded = read_image(file)
    width, height = open_image(encoded, file.name).size
    return FramesInfo(Hasher(encoded).hexdigest(), height, width)


def _columns(labels: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Array]]:
    """The numeric labels, each as a column of one row."""
    for name, value in labels.items():
        if isinstance(value, dict):
            yield from _columns(value, f"{prefix}{name}.")
            continue
        try:
            values = np.array([value])
        except ValueError:  # Ragged.
            continue
        if name and values.size and values.dtype.kind in "biuf":
            yield (prefix + name).replace("/", "."), values
