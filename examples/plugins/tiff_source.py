"""A folder with a multi-page TIFF for each episode, and a CSV file of actions beside each."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence
from PIL.TiffImagePlugin import TiffImageFile

from latentcache.sources import Episode, EpisodeData, FramesInfo, Location, Source


def detect(path: Path, fps: float | None = None) -> Source | None:
    """Open the dataset, or return None if it has another format. `fps` is a `--source-arg`."""
    episodes = []
    for file in path.glob("episode_*.tiff"):
        number = int(file.stem.removeprefix("episode_"))
        with TiffImageFile(file) as image:
            episodes.append(Episode(number, name=file.stem, length=image.n_frames))
    episodes.sort(key=lambda episode: episode.number)
    return TiffSource(path, episodes, fps) if episodes else None


class TiffSource(Source):
    format, unit, cameras, doubts = "tiff", "episode", ("camera",), ()

    def __init__(self, path: Path, episodes: list[Episode], fps: float | None) -> None:
        self.path, self.episodes, self.fps = path, episodes, fps
        self.left_out = {}

    def locate(self, episode: Episode, camera: str | None) -> Location:
        return Location(files=(self._file(episode, ".tiff" if camera else ".csv"),), selector=None)

    def rows(self, episode: Episode) -> EpisodeData:
        actions = np.loadtxt(self._file(episode, ".csv"), np.float32, delimiter=",", ndmin=2)
        if len(actions) != episode.length:
            raise ValueError(f"it has {len(actions)} actions for {episode.length} frames")
        return EpisodeData(columns={"action": actions})

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        file = self._file(episode, ".tiff")
        digest = hashlib.blake2b(file.read_bytes(), digest_size=16).hexdigest()
        with Image.open(file) as image:
            return FramesInfo(digest, image.height, image.width)

    def frames(self, episode: Episode, camera: str) -> Iterator[np.ndarray]:
        with Image.open(self._file(episode, ".tiff")) as image:
            for page in ImageSequence.Iterator(image):
                yield np.asarray(page.convert("RGB"))[None]

    def close(self) -> None:
        """No file stays open between calls, so there is nothing to close."""

    def _file(self, episode: Episode, suffix: str) -> Path:
        return self.path / f"{episode.name}{suffix}"
