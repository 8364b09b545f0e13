"""Joins two copies of a cache that have each gained rows, and refuses those that disagree."""

from collections.abc import Iterator
from dataclasses import replace

from latentcache._util import text
from latentcache._util.hashing import digest
from latentcache.encoders.recipes import recipe_differences
from latentcache.errors import MismatchError
from latentcache.remote.contents import Contents, as_pushed


def require_same_dataset(destination: Contents, origin: Contents, where: str) -> None:
    """Raise `MismatchError` unless two caches have an episode in common."""
    if destination.uids.isdisjoint(origin.uids):
        episodes = text.count(len(destination.episodes), "other episode")
        raise MismatchError(
            f"{where} holds another cache, with {episodes} of {text.listing(destination.blocks)}. "
            "Name another destination, or pass --replace to publish a new version over it."
        )


def lacks(contents: Contents, other: Contents) -> list[str]:
    """Return the names of the streams in which `other` has rows that `contents` has not."""
    held = contents.blocks
    return [n for n, blocks in other.blocks.items() if not blocks.keys() <= held.get(n, {}).keys()]


def merge(destination: Contents, origin: Contents, where: str) -> Contents:
    """Return `destination` with what only `origin` has, or raise `MismatchError`."""
    if conflict := next(_conflicts(destination, origin), None):
        raise MismatchError(
            f"{where} cannot be joined with the other copy of the cache, because {conflict}. Name "
            f"another destination, or pass --replace to discard what only {where} has."
        )
    by_uid = {episode.uid: episode for episode in (*origin.episodes, *destination.episodes)}
    names = {episode.name for episode in by_uid.values()}
    old, new = destination.manifest, origin.manifest
    blocks = {
        name: origin.blocks.get(name, {}) | destination.blocks.get(name, {})
        for name in old.streams | new.streams
    }
    streams = {name: old.streams.get(name) or new.streams[name] for name in blocks}
    skips = {(skip["name"], skip["encoder"]): skip for skip in (*new.skipped, *old.skipped)}
    for name, stream in streams.items():  # An episode that one side skipped, the other may have.
        for uid in blocks[name].keys() & by_uid.keys():
            skips.pop((by_uid[uid].name, stream.encoder), None)
    return Contents(
        manifest=replace(
            old,
            encoders=new.encoders | old.encoders,
            streams=streams,
            skipped=sorted(skips.values(), key=lambda s: (s["episode"], s["encoder"] or "")),
        ),
        episodes=sorted(by_uid.values(), key=lambda episode: episode.number),
        unselected=[
            name
            for name in dict.fromkeys([*destination.unselected, *origin.unselected])
            if name not in names
        ],
        blocks=blocks,
    )


def _conflicts(first: Contents, second: Contents) -> Iterator[str]:
    """Yield a clause for each way in which the two could not be one cache."""
    one, other = first.manifest, second.manifest
    if any(one.source[key] != other.source[key] for key in ("imported", "fps")):
        yield "their datasets differ in kind or in frame rate"
    for name in sorted(one.encoders.keys() & other.encoders.keys()):
        if lines := recipe_differences(one.encoders[name].recipe, other.encoders[name].recipe):
            yield f"{name} is another encoder in each ({text.one_line('; '.join(lines))})"
    for name in sorted(one.streams.keys() & other.streams.keys()):
        if one.streams[name].lineage != other.streams[name].lineage:
            yield f"the rows of {text.quote(name)} were computed differently in each"
    by_uid = {episode.uid: as_pushed(episode) for episode in first.episodes}
    by_number = {episode.number: episode for episode in by_uid.values()}
    for episode in map(as_pushed, second.episodes):
        if {by_uid.get(episode.uid), by_number.get(episode.number)} - {None, episode}:
            yield f"{one.unit} {episode.number} differs between them"
    # Streams that read the same from an episode must have seen the same, also under two encoders.
    inputs: dict[str, dict[int, str]] = {}
    for contents in (first, second):
        for name, stream in contents.manifest.streams.items():
            reading = digest(stream.encoder is None, stream.kind, stream.input, stream.reads)
            seen = inputs.setdefault(reading, {})
            for uid, (_, block) in contents.blocks[name].items():
                if seen.setdefault(uid, block.input) != block.input and uid in by_uid:
                    number = by_uid[uid].number
                    yield f"{text.quote(stream.input)} of {one.unit} {number} differs between them"
