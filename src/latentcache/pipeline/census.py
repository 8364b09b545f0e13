"""A source and a cache's version, side by side."""

from collections.abc import Sequence
from functools import cached_property

from latentcache.hashing import Memo
from latentcache.pipeline.matching import match
from latentcache.pipeline.survey import NUMBERING, Findings, Problem, Survey
from latentcache.sources import Episode, Source
from latentcache.store.folder import Folder
from latentcache.store.manifest import Manifest
from latentcache.store.tables import CachedEpisode, table_to_episodes


class Census:
    """Surveys the episodes and cameras that were asked for, and all that the cache holds."""

    def __init__(
        self,
        folder: Folder,
        base: Manifest | None,
        source: Source,
        memo: Memo,
        *,
        selected: Sequence[Episode] = (),
        cameras: Sequence[str] = (),
        threads: int,
        show: bool,
    ) -> None:
        self.folder, self.base, self.source, self.cameras = folder, base, source, cameras
        self.selected = {episode.number for episode in selected}
        self.cached = table_to_episodes(folder.read_table(base.episodes)) if base else []
        self.streams = base.streams if base else {}
        self.inputs = {
            name: {uid: entry.block.input for uid, entry in folder.read_index(stream).items()}
            for name, stream in self.streams.items()
        }
        """For each published stream, the input digest behind each episode's rows."""
        self._camera_digests: dict[int, dict[str, str]] = {}
        for name, stream in self.streams.items():
            for uid, input_digest in self.inputs[name].items() if stream.encoder else ():
                self._camera_digests.setdefault(uid, {})[stream.input] = input_digest

        in_use = [stream.input for stream in self.streams.values() if stream.encoder]
        self.survey = Survey(source, [*cameras, *in_use], memo, threads=threads, show=show)
        present = [episode for episode in self.cached if not episode.departed]
        names = {episode.name for episode in present}
        self.survey.cover(
            e for e in source.episodes if e.number in self.selected or e.name in names
        )
        self.matches = match(self.survey, self.cached, self._camera_digests)
        recognised = all(episode.uid in self.matches.by_content for episode in present)
        if not recognised and len(self.survey.found) < len(source.episodes):
            # The others may have been renumbered out of the selection.
            self.survey.cover(source.episodes)
            self.matches = match(self.survey, self.cached, self._camera_digests)

    def obstacles(self) -> dict[int, list[Problem]]:
        """The selected episodes that cannot be encoded, by number."""
        found = {}
        for number in sorted(self.selected):
            problems = self.survey.found[number].problems
            if needed := [problems[key] for key in (None, *self.cameras) if key in problems]:
                found[number] = list(dict.fromkeys(needed))
        return found

    def departed(self) -> list[CachedEpisode]:
        """The cached episodes that the source does not have."""
        matched = {episode.uid for episode in self.matches.cached.values()}
        return [episode for episode in self.cached if episode.uid not in matched]

    def is_intact(self, found: Findings) -> bool:
        """Whether an episode's rows still hold for an input that cannot be read now."""
        cached = self.matches.cached.get(found.episode.number)
        if cached is None or cached.length != found.episode.length:
            return False
        cameras: list[bool] = []
        columns: list[bool] = []
        for name, stream in self.streams.items():
            old, new = self.inputs[name].get(cached.uid), found.input_digest(stream)
            if old and new and stream.input not in NUMBERING:
                (cameras if stream.encoder else columns).append(old == new)
        if cameras:
            return all(cameras)
        return all(columns) and (cached.uid in self.matches.by_content or self._names_hold)

    @cached_property
    def _names_hold(self) -> bool:
        """Whether nothing suggests that names have passed from one episode to another."""
        return all(episode.departed for episode in self.departed()) and all(
            cached.name == self.survey.found[number].episode.name
            for number, cached in self.matches.cached.items()
        )
