"""A folder's videos or images as a source, with the arrays and texts that lie beside them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources.base import (
    Episode,
    EpisodeData,
    FramesInfo,
    Location,
    explain_read_errors,
    note_damage,
    some_of,
)
from latentcache.sources.folders import sidecars
from latentcache.sources.folders.media import MediaIndex
from latentcache.sources.folders.patterns import FolderLayout
from latentcache.sources.io.array_source import one_episode
from latentcache.sources.io.arrays import LazyArray
from latentcache.sources.io.video import measure_video
from latentcache.sources.names import is_video


class FolderSource:
    unit = "episode"

    def __init__(
        self,
        path: Path,
        arranged: FolderLayout,
        fps: float | None,
        task: str | None,
        *,
        counted: bool,
    ) -> None:
        self.format, self.path = "videos" if is_video(arranged.shots[0].file) else "images", path
        self._root = path if path.is_dir() else path.parent
        self._shelf = shelf = MediaIndex(self._root, arranged, counted=counted)
        self._task = task or ""
        self._rates: Counter[float] = Counter()
        self.episodes: Sequence[Episode] = [
            self._measure(name, number) for name, number in shelf.numbers.items()
        ]
        self.cameras: Sequence[str] = list(shelf.reels)
        self.fps = fps or next((rate for rate, _ in self._rates.most_common(1)), None)
        self.doubts: Sequence[str] = shelf.doubts("--source-arg pattern=... says which to read.")
        if not fps and any(not math.isclose(r, self.fps or 0, rel_tol=0.02) for r in self._rates):
            span = f"{min(self._rates):g} to {max(self._rates):g}"
            doubt = f"The videos run at {span} fps, so a window spans more time in some."
            self.doubts = [*self.doubts, f"{doubt} Encode them again at one rate."]
        self._lags, left_out = self._learn_columns()
        self.left_out: Mapping[str, str] = {**left_out, **shelf.left_out}

    def locate(self, episode: Episode, camera: str | None) -> Location:
        if camera is not None:
            return self._shelf.reels[camera].locate(episode)
        files = self._beside(episode)
        return Location(files, ([f.name for f in files], episode.length, self._task, self._lags))

    def rows(self, episode: Episode) -> EpisodeData:
        arrays = self._arrays(episode)
        for name in sorted(arrays.keys() & self._lags.keys()):
            if (expected := episode.length - self._lags[name]) != arrays[name].rows:
                raise SourceError(
                    f"it has {episode.length} frames, so its {name} should have {expected} rows, "
                    f"and has {arrays[name].rows}"
                )
        own = one_episode(self._root, arrays, episode.length, bgr=False)
        rows = own.rows(own.episodes[0])
        task = self._task or sidecars.read_task(self._beside(episode))
        return rows._replace(tasks=[(0, task)]) if task else rows

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        return self._shelf.reels[camera].probe(episode)

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        return self._shelf.reels[camera].frames(episode)

    def close(self) -> None:
        self._shelf.reader.close()

    def _measure(self, name: str, number: int) -> Episode:
        """It is as long as its longest camera, so that one which lost frames stands out."""
        lengths, fault = [0], ""
        for shots in self._shelf.of(number):
            file = self._root / shots[0].file
            with note_damage(file) as faults:
                length, rate = measure_video(file) if is_video(file.name) else (len(shots), None)
                lengths.append(length)
                self._rates.update([rate] if rate else [])
            fault = f"{shots[0].file}: {faults[0]}" if faults else fault
        return Episode(number, name, max(lengths), fault="" if max(lengths) else fault)

    def _learn_columns(self) -> tuple[dict[str, int], dict[str, str]]:
        """How many rows each column usually lags the frames by, and why other arrays are none."""
        lags: dict[str, Counter[int]] = defaultdict(Counter)
        reasons: dict[tuple[str, int], str | None] = {}
        for episode in some_of(self.episodes):
            with suppress(SourceError), explain_read_errors():
                arrays = self._arrays(episode)
                own = one_episode(self._root, arrays, episode.length, bgr=False)
                for name, array in arrays.items():
                    lags[name][lag := episode.length - array.rows] += 1
                    reasons[name, lag] = own.left_out.get(name)
        usual, left_out = {}, {}
        for name, counts in sorted(lags.items()):
            lag = max(counts, key=lambda lag: (counts[lag], lag in (0, 1), lag))
            if reason := reasons[name, lag]:
                left_out[name] = reason
            else:
                usual[name] = lag
        return usual, left_out

    def _homes(self, episode: Episode) -> set[Path]:
        own = (shots[0].home for shots in self._shelf.of(episode.number))
        return {self._root / home for home in (episode.name, *own)}

    def _beside(self, episode: Episode) -> tuple[Path, ...]:
        return sidecars.find(self._root, self._homes(episode), episode.length)

    def _arrays(self, episode: Episode) -> dict[str, LazyArray]:
        return sidecars.read_arrays(self._beside(episode), self._homes(episode))
