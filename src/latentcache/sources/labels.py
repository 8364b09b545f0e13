"""Read a JSON label file: a list of labelled samples, each with a few images."""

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
from latentcache.sources import Episode, EpisodeData, FramesInfo, Location, Source
from latentcache.sources.io.images import decode_image, image_orientation, open_image, read_image
from latentcache.sources.io.json_files import parse_json, parsing, read_lines, read_text
from latentcache.sources.io.video import VideoIndex
from latentcache.sources.label_checks import flatten, number_warnings
from latentcache.sources.names import is_label_file
from latentcache.sources.orientation import Orientation


class _FieldNames(NamedTuple):
    """The names that a label file uses for the fields of a sample."""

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
    """Open `path` if it is a JSON or JSON Lines file.

    Args:
        path: The label file.
        samples: The field that lists the samples, if the file is an object. By default, it is
            the one field that looks like a list of samples.
        images: The field of a sample that lists its image files.
        video: The field that names a video, for a sample without image files.
        frames: The field that lists the sample's frame numbers in that video.
        metadata: The field with the labels that are meant as input for a model.
        root: The folder that relative paths start from, itself relative to the file's folder.
    """
    if not (is_label_file(path.name) and path.is_file()):
        return None
    fields = _FieldNames(*map(str, (images, video, frames, metadata)))
    return LabelSource(path, samples, fields, path.parent / Path(str(root)).expanduser())


class LabelSource:
    """An open label file. Each sample is an episode of one row, numbered by its position."""

    format = "labels"
    unit = "sample"
    fps: float | None = None
    cameras: Sequence[str] = ("images",)
    left_out: Mapping[str, str] = {}

    def __init__(self, path: Path, list_name: str | None, fields: _FieldNames, root: Path) -> None:
        self.path, self._fields, self._root = path, fields, root
        self._signature = stat_signature([path])
        with parsing(path):
            self._samples = _read_samples(path, list_name, fields)
            limits.require_count(len(self._samples), limits.EPISODES, "samples")
        self.episodes: Sequence[Episode] = [
            Episode(number, f"sample_{number:06d}", 1) for number in range(len(self._samples))
        ]
        labels = (self._labels(s) if isinstance(s, dict) else {} for s in self._samples)
        self.doubts: Sequence[str] = number_warnings(labels)
        # Neighbouring samples usually share a video, or some of their images.
        self._scan_video = lru_cache(64)(VideoIndex.scan)
        self._probe_image = lru_cache(4096)(_probe_image)
        self._orientation = lru_cache(4096)(lambda file: image_orientation(read_image(file)))

    def locate(self, episode: Episode, camera: str | None) -> Location:
        if camera is None:
            return Location((self.path,), (episode.number, self._fields, self._signature))
        return Location(*self._files_and_frames(episode))

    def rows(self, episode: Episode) -> EpisodeData:
        sample, fields = self._sample(episode), self._fields
        metadata = sample.get(fields.metadata)
        if not isinstance(metadata, dict | None):
            raise SourceError(f"its `{fields.metadata}` is not an object")
        labels = self._labels(sample)
        return EpisodeData(
            columns=dict(_numeric_columns(labels)),
            labels=labels,
            metadata=sorted(labels if metadata is None else metadata),
            pictures=[sample.get(name) for name in self._media_fields(sample)],
        )

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        files, frames = self._files_and_frames(episode)
        if frames is None:
            infos = [self._probe_image(file) for file in files]
        else:
            video = self._scan_video(files[0])
            if max(frames) >= len(video.frame_packets):
                raise SourceError(
                    f"{files[0].name} has frames 0 to {len(video.frame_packets) - 1} only"
                )
            infos = [video.probe(frame, 1) for frame in frames]
        return infos[0]._replace(digest=digest([info.digest for info in infos]))

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        files, frames = self._files_and_frames(episode)
        if frames is None:
            yield from (decode_image(read_image(file)) for file in files)
        else:
            decoded = self._scan_video(files[0]).decode_frames(frames)
            yield from (decoded[frame][None] for frame in frames)

    def orientations(self, episode: Episode, camera: str) -> list[Orientation]:
        files, frames = self._files_and_frames(episode)
        if frames is None:
            return [self._orientation(file) for file in files]
        return [self._scan_video(files[0]).orientation()]

    def close(self) -> None:
        self._scan_video.cache_clear()

    def _sample(self, episode: Episode) -> Json:
        if not isinstance(sample := self._samples[episode.number], dict):
            raise SourceError("it is not an object")
        return sample

    def _media_fields(self, sample: Json) -> tuple[str, ...]:
        fields = self._fields
        return (fields.images,) if sample.get(fields.images) else (fields.video, fields.frames)

    def _labels(self, sample: Json) -> Json:
        """Return a sample's labels: those in its metadata, and its fields that name no images."""
        taken = (*self._media_fields(sample), self._fields.metadata)
        metadata = sample.get(self._fields.metadata)
        others = {name: value for name, value in sample.items() if name not in taken}
        return others | metadata if isinstance(metadata, dict) else others

    def _files_and_frames(self, episode: Episode) -> tuple[tuple[Path, ...], list[int] | None]:
        """Return a sample's image files and None, or its video file and its frame numbers."""
        sample, fields = self._sample(episode), self._fields
        if images := sample.get(fields.images):
            return tuple(self._file(image, fields.images) for image in _as_list(images)), None
        if not sample.get(fields.video):
            raise SourceError(
                f"it has neither `{fields.images}` nor `{fields.video}`; if the field has another "
                "name, give --source-arg images=NAME"
            )
        frames = _as_list(sample.get(fields.frames))
        if not frames or not all(type(n) in (int, float) and n >= 0 and n % 1 == 0 for n in frames):
            raise SourceError(f"its `{fields.frames}` must list frame numbers, counted from 0")
        return (self._file(sample[fields.video], fields.video),), [int(n) for n in frames]

    def _file(self, value: object, field: str) -> Path:
        """Return the path that a sample gives as `value` in its `field`."""
        if not isinstance(value, str) or "\0" in value:
            raise SourceError(f"its `{field}` holds something other than a path")
        return self._root / value.replace("\\", "/")


def _read_samples(path: Path, list_name: str | None, fields: _FieldNames) -> list[Any]:
    """Read the samples from a JSON array, from JSON Lines, or from a list inside an object."""
    try:
        content = parse_json(read_text(path, limits.LISTING_BYTES))
    except json.JSONDecodeError as error:
        # "Extra data" means that a second value follows the first, as in JSON Lines.
        if path.suffix.lower() == ".json" and error.msg != "Extra data":
            raise
        return [sample for _, sample in read_lines(path)]
    if isinstance(content, list):
        return content
    if not isinstance(content, dict):
        raise ValueError("it holds no list of samples")
    lists = [name for name, value in content.items() if isinstance(value, list)]
    if list_name is not None:
        candidates = [name for name in lists if name == list_name]
    else:
        candidates = [n for n in lists if content[n] and isinstance(content[n][0], dict)]
        media = {fields.images, fields.video, fields.frames}
        if with_media := [name for name in candidates if media & content[name][0].keys()]:
            candidates = with_media
        elif media & content.keys():
            return [content]  # The object is itself a sample: JSON Lines with only one line.
    if len(candidates) != 1:
        raise SourceError(
            f"Cannot tell which field of {path} lists the samples. Give --source-arg "
            f"samples=NAME, with one of: {text.listing(lists)}."
        )
    return list(content[candidates[0]])


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _probe_image(file: Path) -> FramesInfo:
    encoded = read_image(file)
    width, height = open_image(encoded, file.name).size
    return FramesInfo(Hasher(encoded).hexdigest(), height, width)


def _numeric_columns(labels: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """Yield each numeric label as a column of one row. A nested label is named `outer.inner`."""
    for name, value in flatten(labels):
        try:
            values = np.array([value])
        except ValueError:  # The label's lists differ in length.
            continue
        if values.size and values.dtype.kind in "biuf":
            yield name.replace("/", "."), values
