"""A manifest: one published version of a cache, as JSON."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, cast

from latentcache._util.kinds import Parent, Reads, StreamKind
from latentcache._util.types import Json
from latentcache.store.shards import ROWS, RowSpec

FORMAT = 1
SOURCE_DEFAULTS: Json = {"args": {}, "unit": "episode", "latents": ["latents"], "hub": ""}
_DIGEST = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True, kw_only=True)
class Shard:
    digest: str
    nbytes: int
    rows: int


@dataclass(frozen=True, kw_only=True)
class Stream:
    """One encoder's output for one input, or one copied column."""

    kind: StreamKind = "frames"
    """What the rows follow: frames, clips, texts or samples."""
    encoder: str | None
    """The encoder's name, or None for a column."""
    input: str
    """The source's camera or column."""
    reads: Reads = field(default_factory=Reads)
    """What the encoder takes of an episode: how clips are cut, or which labels it sees."""
    parent: Parent | None = None
    """The `stream` and `tensor` that a head was given, and the `lineages` of all its ancestors."""
    lineage: str
    """Blocks of one lineage and one input digest are interchangeable."""
    tensors: dict[str, RowSpec]
    frame_size: tuple[int, int] | None = None
    """Height and width of the camera's frames."""
    canary: str | None = None
    """The table that holds the encoder's first answer to the canary input."""
    stats: Json | None = None
    """The mean and deviation that came with an import."""
    index: str = ""
    """The table that says where each episode's block lies."""
    shards: tuple[Shard, ...] = ()

    @property
    def camera(self) -> str | None:
        """The one whose frames the rows come from, if any."""
        return self.input if self.encoder and self.kind != "texts" else None

    @property
    def ancestors(self) -> dict[str, str]:
        """The lineages, by name, of the streams that a head's rows descend from."""
        return dict(self.parent["lineages"]) if self.parent else {}

    def keys(self, name: str) -> dict[str, str]:
        """Map the public keys of the stream called `name` to its tensors."""
        return {name + t.removeprefix(ROWS): t for t in self.tensors if t.startswith(ROWS)}


@dataclass(frozen=True, kw_only=True)
class EncoderEntry:
    recipe: Json
    """All that shapes the output, besides the input."""
    hint: Json
    """Where the encoder was. Never part of its identity."""


Encoder = EncoderEntry
"""The pickles of `Cache` and `Samples` that latentcache 0.1 wrote use this name."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    version: int = field(default=0, compare=False)
    created: float = field(default=0.0, compare=False)
    """Seconds since the Unix epoch."""
    source: Json
    """The source's format and frame rate, and hints of where it was."""
    episodes: str
    """The episode table."""
    encoders: dict[str, EncoderEntry]
    streams: dict[str, Stream]
    skipped: list[Json]
    """Episodes that `--skip-bad` left out: number, name, reason and encoder."""
    unselected: str
    """The table of source episodes that no command has asked for."""

    @property
    def unit(self) -> str:
        """What messages call an episode."""
        return str(self.about("unit"))

    def about(self, name: str) -> Any:
        """One of the source's optional entries."""
        return self.source.get(name, SOURCE_DEFAULTS[name])

    def to_json(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode()

    @classmethod
    def from_json(cls, data: Json) -> "Manifest":
        """Raises `ValueError`, `KeyError` or `TypeError` on anything but a manifest."""
        manifest = cls(
            version=int(data["version"]),
            created=float(data["created"]),
            source=dict(data["source"]),
            episodes=data["episodes"],
            encoders={
                name: EncoderEntry(recipe=entry["recipe"], hint=entry["hint"])
                for name, entry in dict(data["encoders"]).items()
            },
            streams={name: _stream(entry) for name, entry in dict(data["streams"]).items()},
            skipped=list(data["skipped"]),
            unselected=data["unselected"],
        )
        # These become file names, and must not lead out of the cache.
        names = [*manifest.tables(), *(name for pair in manifest.shards() for name in pair)]
        if not all(_DIGEST.fullmatch(name) for name in names):
            raise ValueError("a file's name is not a digest")
        return manifest

    def tables(self) -> Iterator[str]:
        yield from (self.episodes, self.unselected)
        for stream in self.streams.values():
            yield from filter(None, (stream.index, stream.canary))

    def shards(self) -> Iterator[tuple[str, str]]:
        """Yield each shard's lineage and digest."""
        for stream in self.streams.values():
            yield from ((stream.lineage, shard.digest) for shard in stream.shards)


def _stream(entry: Json) -> Stream:
    size = entry["frame_size"]
    return Stream(
        kind=entry["kind"],
        encoder=entry["encoder"],
        input=entry["input"],
        reads=cast(Reads, dict(entry.get("reads", {}))),
        parent=entry.get("parent"),
        lineage=entry["lineage"],
        tensors={
            name: RowSpec(spec["dtype"], tuple(spec["shape"]))
            for name, spec in dict(entry["tensors"]).items()
        },
        frame_size=(size[0], size[1]) if size else None,
        canary=entry["canary"],
        stats=entry["stats"],
        index=entry["index"],
        shards=tuple(
            Shard(digest=shard["digest"], nbytes=int(shard["nbytes"]), rows=int(shard["rows"]))
            for shard in entry["shards"]
        ),
    )
