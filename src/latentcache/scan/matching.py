"""Which of the source's episodes are which of the cache's.

Rows are found by their input's digest, so a match can never pair a frame with a wrong latent.
It decides only which uid an episode has, and with that its side of a split.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from latentcache._util.hashing import digest
from latentcache.scan.scanner import EpisodeScan, SourceScanner
from latentcache.sources import FramesInfo
from latentcache.store.manifest import Stream
from latentcache.store.tables import CachedEpisode
from latentcache.store.texts import read_sample


class Matches(NamedTuple):
    cached: dict[int, CachedEpisode]
    """By the source's number."""
    by_content: set[int]
    """The uids that were matched by more than a name."""


class _MatchKeys(NamedTuple):
    name: str | None
    content: str | None
    labels: str
    inputs: Mapping[str, str | None]
    """By stream."""


def match(
    scanner: SourceScanner,
    cached: Sequence[CachedEpisode],
    streams: Mapping[str, Stream],
    inputs: Mapping[str, Mapping[int, str]],
) -> Matches:
    """Match by content, then by name. `inputs` has each stream's input digests, by uid."""
    filmed = sorted(name for name, stream in streams.items() if stream.camera)
    old = {
        episode: _MatchKeys(
            None if episode.departed else episode.name,
            episode.content,
            episode.labels,
            {name: inputs[name].get(episode.uid) for name in filmed},
        )
        for episode in cached
    }
    new = {
        number: _MatchKeys(
            found.episode.name,
            found.content,
            found.labels,
            {name: found.input_digest(streams[name]) for name in filmed},
        )
        for number, found in scanner.found.items()
    }
    matched: dict[int, CachedEpisode] = {}

    def pair(key: Callable[[_MatchKeys], tuple[Hashable, ...]], *, unique: bool = False) -> None:
        waiting: dict[tuple[Hashable, ...], list[CachedEpisode]] = {}
        for episode, traits in old.items():
            waiting.setdefault(key(traits), []).append(episode)
        rivals = Counter(map(key, new.values()))
        for number, traits in list(new.items()):
            found = key(traits)
            candidates = waiting.get(found) if None not in found else None
            if candidates and not (unique and (len(candidates) > 1 or rivals[found] > 1)):
                matched[number] = candidates.pop(0)
                del old[matched[number]], new[number]

    def pair_by_input(name: str) -> None:
        pair(lambda t: (t.content, t.inputs[name], t.name))
        pair(lambda t: (t.content, t.inputs[name]))
        pair(lambda t: (t.inputs[name],), unique=True)

    for name in filmed:
        pair_by_input(name)
    for number, traits in new.items():
        if not scanner.found[number].distinctive:
            new[number] = traits._replace(content=None)
    pair(lambda t: (t.content,), unique=True)
    by_content = {episode.uid for episode in matched.values()}
    pair(lambda t: (digest(read_sample(t.labels).pictures) if t.labels else None,), unique=True)
    pair(lambda t: (t.name,))
    return Matches(matched, by_content)


def new_uids(
    scanner: SourceScanner, newcomers: Sequence[EpisodeScan], cached: Iterable[CachedEpisode]
) -> dict[int, int]:
    """Give uids, by the source's number, that depend on no choice of cameras or encoder."""
    taken = {episode.uid for episode in cached}
    contents = Counter(found.content for found in scanner.found.values())
    uids = {}
    for found in newcomers:
        traits = [found.content]
        if scanner.source.cameras and (not found.distinctive or contents[found.content] > 1):
            frames_info = scanner.frames_info(found.episode, min(scanner.source.cameras))
            traits.append(frames_info.digest if isinstance(frames_info, FramesInfo) else None)
        copy = 0
        while (uid := int(digest(traits, copy)[:16], 16)) in taken:
            copy += 1
        taken.add(uid)
        uids[found.episode.number] = uid
    return uids
