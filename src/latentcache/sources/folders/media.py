"""A folder's files by camera and episode number."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from latentcache._util import text
from latentcache.errors import SourceError
from latentcache.sources import names
from latentcache.sources.base import Camera
from latentcache.sources.folders.patterns import FolderLayout, MediaFile
from latentcache.sources.io.cameras import ImageSequenceCamera, VideoCamera
from latentcache.sources.io.video import VideoReader
from latentcache.sources.names import is_video


class MediaIndex:
    """If `counted`, images' numbers count frames, from `start` where the format has one."""

    def __init__(
        self, root: Path, arranged: FolderLayout, *, counted: bool, start: int | None = None
    ) -> None:
        listed = names.in_natural_order({shot.episode for shot in arranged.shots})
        self.numbers = dict(zip(listed, names.numbers(listed), strict=True))
        self.shots: dict[str, dict[int, list[MediaFile]]] = {}
        for shot in sorted(arranged.shots):
            own = self.shots.setdefault(shot.camera, {})
            own.setdefault(self.numbers[shot.episode], []).append(shot)
        self.left_out = dict.fromkeys(filter(names.is_depth, self.shots), names.NAMED_AS_DEPTH)
        self.shots = {c: own for c, own in sorted(self.shots.items()) if c not in self.left_out}
        self.reader, self._others = VideoReader(), arranged.others
        firsts = self._firsts() if start is None else dict.fromkeys(self.numbers.values(), start)
        self.reels: dict[str, Camera] = {}
        for camera, own in self.shots.items():
            if any(is_video(shots[0].file) for shots in own.values()):
                files = {number: root / _only(root, shots) for number, shots in own.items()}
                self.reels[camera] = VideoCamera(camera, self.reader, files)
            else:
                series = {n: [(s.frame, s.file) for s in shots] for n, shots in own.items()}
                self.reels[camera] = ImageSequenceCamera(root, series, firsts if counted else None)

    def of(self, number: int) -> list[list[MediaFile]]:
        """An episode's files, for each camera that has some."""
        return [own[number] for own in self.shots.values() if number in own]

    def doubts(self, remedy: str) -> list[str]:
        count = text.count(len(self._others), "file")
        return [f"{count}, such as {file}, fit no episode. {remedy}" for file in self._others[:1]]

    def _firsts(self) -> dict[int, int]:
        """The number that each episode's first frame should have.

        Where most start at 0 or 1, so should the rest, unless they count on from the one before.
        """
        spans = {
            number: (min(own[0].frame for own in found), max(own[-1].frame for own in found))
            for number in sorted(self.numbers.values())
            if (found := self.of(number))
        }
        starts = Counter(first for first, _ in spans.values())
        usual = max((0, 1), key=starts.__getitem__)
        firsts, before = {}, None
        for number, (first, last) in spans.items():
            is_own = starts[usual] < len(spans) / 2 or (before is not None and first > before)
            firsts[number], before = first if is_own else min(first, usual), last
        return firsts


def _only(root: Path, shots: Sequence[MediaFile]) -> str:
    if len(shots) > 1:
        raise SourceError(
            f"In {root}, {shots[0].file} and {shots[1].file} are of one episode and camera. Remove "
            "one, or give a --source-arg pattern=... that tells them apart."
        )
    return shots[0].file
