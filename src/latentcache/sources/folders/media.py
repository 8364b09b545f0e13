"""Group a folder's videos and images by camera and episode, and make a `Camera` of each group."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from latentcache._util import text
from latentcache.errors import SourceError
from latentcache.sources import names
from latentcache.sources.folders.patterns import FolderLayout, MediaFile
from latentcache.sources.io.cameras import ImageSequenceCamera, VideoCamera
from latentcache.sources.io.video import VideoReader


class MediaIndex:
    """The episodes and cameras that the files in a folder make up.

    If `timestamps` is true, the numbers in the images' names may have gaps. Otherwise they must
    be evenly spaced. They must then start at `first_frame`, or by default, where most episodes do.
    """

    def __init__(
        self, root: Path, layout: FolderLayout, *, timestamps: bool, first_frame: int | None = None
    ) -> None:
        episodes = names.in_natural_order({file.episode for file in layout.files})
        self.numbers = dict(zip(episodes, names.episode_numbers(episodes), strict=True))
        """The number of each episode, by its name."""
        self.splits = {file.episode: (file.split,) for file in layout.files if file.split}
        """The splits of each episode that is in one, by its name."""
        by_camera: dict[str, dict[int, list[MediaFile]]] = {}
        for file in sorted(layout.files):
            by_episode = by_camera.setdefault(file.camera, {})
            by_episode.setdefault(self.numbers[file.episode], []).append(file)
        self.left_out = dict.fromkeys(filter(names.is_depth, by_camera), names.NAMED_AS_DEPTH)
        self._files = {c: by_camera[c] for c in sorted(by_camera) if c not in self.left_out}
        self._unmatched = sorted(set(layout.all_paths) - {file.path for file in layout.files})
        self.reader = VideoReader()
        starts = None if timestamps or layout.second else self._first_frames(first_frame)
        self.cameras: dict[str, VideoCamera | ImageSequenceCamera] = {}
        for camera, by_episode in self._files.items():
            if any(names.is_video(files[0].path) for files in by_episode.values()):
                videos = {n: _only_video(root, files) for n, files in by_episode.items()}
                self.cameras[camera] = VideoCamera(camera, self.reader, videos)
            else:
                images = {n: [(f.frame, f.path) for f in files] for n, files in by_episode.items()}
                self.cameras[camera] = ImageSequenceCamera(root, images, starts, layout.second)

    def episode_files(self, number: int) -> list[list[MediaFile]]:
        """Return an episode's files in frame order, as one list for each camera that has any."""
        return [by_episode[number] for by_episode in self._files.values() if number in by_episode]

    def doubts(self, remedy: str) -> list[str]:
        """Return one warning, ending with `remedy`, if some files belong to no episode."""
        if not self._unmatched:
            return []
        count = text.count(len(self._unmatched), "file")
        return [f"{count}, such as {self._unmatched[0]}, fit no episode. {remedy}"]

    def _first_frames(self, fixed: int | None) -> dict[int, int]:
        """Return the number that each episode's first image should have, which may be `fixed`.

        Otherwise, if most episodes start at 0, or most at 1, the others should too. An exception
        is an episode whose numbers continue from those of the episode before it.
        """
        if fixed is not None:
            return dict.fromkeys(self.numbers.values(), fixed)
        ranges = {
            number: (min(f[0].frame for f in files), max(f[-1].frame for f in files))
            for number in sorted(self.numbers.values())
            if (files := self.episode_files(number))
        }
        starts = Counter(first for first, _ in ranges.values())
        usual = max((0, 1), key=starts.__getitem__)
        most_agree = starts[usual] >= len(ranges) / 2
        expected, previous_last = {}, None
        for number, (first, last) in ranges.items():
            continues = previous_last is not None and first > previous_last
            expected[number] = min(first, usual) if most_agree and not continues else first
            previous_last = last
        return expected


def _only_video(root: Path, files: Sequence[MediaFile]) -> Path:
    """Return the path of one camera's video of one episode. Several files are an error."""
    if len(files) > 1:
        raise SourceError(
            f"In {root}, {files[0].path} and {files[1].path} are of one episode and camera. Remove "
            "one, or give a --source-arg pattern=... that tells them apart."
        )
    return root / files[0].path
