"""Makes a build decode video with LeRobot's decoder, so that it gets the pixels of a stock run.

Decoders differ in how they convert colours, and LeRobot's own backends even differ from each other.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from lerobot.datasets.dataset_reader import DatasetReader
from pyarrow import parquet

from latentcache._util import text
from latentcache._util.hashing import stat_signature
from latentcache._util.types import Array
from latentcache.errors import SourceError, UsageError
from latentcache.integrations.lerobot.reader import episode_bounds
from latentcache.sources import Episode, Source

_BYTES_PER_CALL = 16 << 20


class StockDecoder:
    """Decodes whole episodes through the readers of a run's training and evaluation sets."""

    def __init__(self, datasets: Sequence[Any]) -> None:
        self._meta, self.root = datasets[0].meta, datasets[0].root
        if not isinstance(datasets[0].reader, DatasetReader):
            raise UsageError(
                f"The dataset is stored as {self._meta.storage_format}, and only LeRobot's Parquet "
                "and MP4 files can be cached. Give --dataset.root a copy in that format."
            )
        self.backend: str = datasets[0].reader._video_backend
        self._episodes: dict[int, tuple[Any, Array]] = {}
        """The reader and the timestamps of each episode."""
        self._locks: dict[object, threading.Lock] = {}
        self._signature = self._files_signature()
        self._require_current_metadata()
        bounds = episode_bounds(self._meta)
        for reader in (dataset.reader for dataset in datasets):
            timestamps = reader.hf_dataset.data.column("timestamp").to_numpy()
            for episode in range(len(bounds)) if reader.episodes is None else reader.episodes:
                start, end = bounds[episode]
                [first] = reader._to_relative([start])
                self._episodes[episode] = reader, timestamps[first : first + end - start]
        self.lengths = {episode: end - start for episode, (start, end) in enumerate(bounds)}
        self.lengths = {episode: self.lengths[episode] for episode in sorted(self._episodes)}
        """The number of frames of each episode that the run uses."""
        if self._meta.video_keys:
            self._require_regular_timestamps()

    def _files_signature(self) -> object:
        files = [*self.root.glob("meta/episodes/*/*.parquet"), *self.root.glob("videos/*/*/*.mp4")]
        return stat_signature(sorted(files))

    def _require_current_metadata(self) -> None:
        """LeRobot read the episodes' places earlier. A build must find the same on disk."""
        loaded = self._meta.episodes.with_format("arrow")
        names = [name for name in loaded.column_names if name.startswith(("videos/", "dataset_"))]
        files = sorted(self.root.glob("meta/episodes/*/*.parquet"))
        tables = [parquet.read_table(file, columns=names) for file in files]
        for name in names:
            if [x for table in tables for x in table[name].to_pylist()] != loaded[name].to_pylist():
                raise self._changed()

    def _changed(self) -> SourceError:
        return SourceError(
            f"{self.root} has changed since LeRobot opened it. Run the command again once nothing "
            "writes to it. Finished work is kept."
        )

    def _require_regular_timestamps(self) -> None:
        """LeRobot finds a frame by its timestamp, and a cache by its position. They must agree."""
        irregular = [
            episode
            for episode, (_, timestamps) in self._episodes.items()
            if not np.array_equal(
                np.rint(timestamps * self._meta.fps), range(self.lengths[episode])
            )
        ]
        if irregular:
            raise SourceError(
                f"The timestamps of {text.some_episodes(irregular)} do not count up from 0 by one "
                "frame, so cached rows could be misaligned. Correct them, or leave those episodes "
                "out with --dataset.exclude_episodes."
            )

    def wrap(self, source: Source) -> Any:
        """Return a source that differs from this one only in who decodes its videos."""
        if self._files_signature() != self._signature:
            raise self._changed()
        return _DecodedBy(self, source)

    def decodes(self, camera: str) -> bool:
        return camera in self._meta.video_keys

    def frames(self, episode: int, camera: str) -> Iterator[Array]:
        """Yield all frames of an episode, as uint8 `[n, height, width, 3]`."""
        reader, timestamps = self._episodes[episode]
        count = max(1, _BYTES_PER_CALL // int(np.prod(self._meta.features[camera]["shape"])))
        # TorchCodec keeps one decoder for each file, which two threads must not use at once.
        lock = self._locks.setdefault(
            self._meta.get_video_file_path(episode, camera), threading.Lock()
        )
        for start in range(0, len(timestamps), count):
            query = {camera: timestamps[start : start + count].tolist()}
            with nullcontext() if self.backend == "pyav" else lock:
                frames = reader._query_videos(query, episode)[camera].numpy()
            yield frames.reshape(-1, *frames.shape[-3:]).transpose(0, 2, 3, 1)


class _DecodedBy:
    def __init__(self, decoder: StockDecoder, source: Source) -> None:
        self._decoder, self._source = decoder, source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        if self._decoder.decodes(camera):
            return self._decoder.frames(episode.number, camera)
        return self._source.frames(episode, camera)
