"""The manifest, which describes one published version of a cache.

The fields of these classes are the keys of the manifest's JSON file, so their names are fixed.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, cast

from latentcache._util.kinds import Parent, Reads, StreamKind
from latentcache._util.private_text import is_withheld
from latentcache._util.types import Json
from latentcache.store.manifest_checks import add_checksum, passes_checksum, require_consistent
from latentcache.store.shards import ROWS, RowSpec

FORMAT = 1
"""The cache format that this release writes, and the newest that it reads."""
SOURCE_DEFAULTS: Json = {
    "args": {},
    "unit": "episode",
    "latents": ["latents"],
    "hub": "",
    "dimensions": {},
    "defaults": {"upright": False, "subtasks": False},
}
"""The optional entries of `Manifest.source`, each with the value that applies if it is absent."""
_QUALIFIERS = {"tile": "tiled ", "clip_step": "stepped "}
"""The word that a manifest's file puts before a stream's kind, for each of these `reads`.
latentcache 0.1 ignores those entries and would misread the stream, but refuses an unknown kind."""
_DIGEST = re.compile(r"[0-9a-f]{32}")


class NewerFormat(Exception):
    """A manifest has a format that this release cannot read."""

    def __init__(self, format: int) -> None:
        self.format = format


@dataclass(frozen=True, kw_only=True)
class Shard:
    """One file of a stream's published rows. The file is named after its digest."""

    digest: str
    nbytes: int
    rows: int


@dataclass(frozen=True, kw_only=True)
class Stream:
    """One encoder's output for one camera or for the texts, or one copied column."""

    kind: StreamKind = "frames"
    """Whether the rows belong to frames, clips, texts or labelled samples."""
    encoder: str | None
    """The encoder's name, or None for a column."""
    input: str
    """The name of the camera or column in the source, or "tile" for several joined cameras."""
    reads: Reads = field(default_factory=Reads)
    """How the encoder reads an episode, such as how clips are cut or which labels it sees."""
    parent: Parent | None = None
    """For a head, the cached rows that it takes as input."""
    lineage: str
    """A digest of how the rows are computed. Blocks with the same lineage and the same input digest
    are interchangeable."""
    tensors: dict[str, RowSpec]
    """The type and shape of one row, for each tensor in the stream's shards."""
    frame_size: tuple[int, int] | None = None
    """The height and width of the camera's frames."""
    canary: str | None = None
    """The digest of the table that holds the canary, as it was when the stream was created."""
    stats: Json | None = None
    """The mean and standard deviation that came with an imported column."""
    index: str = ""
    """The digest of the table that locates each episode's block. It is empty until published."""
    shards: tuple[Shard, ...] = ()

    @property
    def camera(self) -> str | None:
        """The camera or tile that the rows were made from, or None for a column or for texts."""
        return self.input if self.encoder and self.kind != "texts" else None

    @property
    def cameras(self) -> list[str]:
        """The source's cameras that the rows were made from. Only a tile has more than one."""
        return self.reads.get("tile", [self.input]) if self.camera else []

    @property
    def ancestors(self) -> dict[str, str]:
        """For a head, the lineage of its parent, its parent's parent and so on, by stream name."""
        return dict(self.parent["lineages"]) if self.parent else {}

    def keys(self, name: str) -> dict[str, str]:
        """Map each of this stream's keys to the tensor that holds it, given the stream's name."""
        return {name + t.removeprefix(ROWS): t for t in self.tensors if t.startswith(ROWS)}


@dataclass(frozen=True, kw_only=True)
class EncoderEntry:
    """What the manifest records about one encoder."""

    recipe: Json
    """Everything that determines the encoder's output, apart from its input."""
    hint: Json
    """Where the encoder was loaded from. A change here never makes a latent stale."""

    @property
    def is_foreign(self) -> bool:
        """Whether the entry came with a pull, and no job on this machine has run the encoder."""
        return bool(self.hint.get("foreign"))


Encoder = EncoderEntry
"""The pickles of `Cache` and `Samples` that latentcache 0.1 wrote use this name."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """One version of a cache. Two manifests are equal if they differ only in number and time."""

    version: int = field(default=0, compare=False)
    created: float = field(default=0.0, compare=False)
    """When the version was published, in seconds since the Unix epoch."""
    source: Json
    """The source's format and frame rate, and the paths at which to look for it."""
    episodes: str
    """The digest of the episode table."""
    encoders: dict[str, EncoderEntry]
    streams: dict[str, Stream]
    skipped: list[Json]
    """The episodes that `--skip-bad` left out, each with its number, name, reason and encoder."""
    unselected: str
    """The digest of the table that names the source's episodes that no command has asked for."""

    @property
    def unit(self) -> str:
        """The word that messages use for one episode: "episode" or "sample"."""
        return str(self.about("unit"))

    @property
    def has_foreign_source(self) -> bool:
        """Whether `source` came with a pull, and no job on this machine has read the dataset."""
        return is_withheld(self.source["path"])

    def about(self, name: str) -> Any:
        """Return an optional entry of `source`, or its default."""
        return self.source.get(name, SOURCE_DEFAULTS[name])

    def to_json(self) -> bytes:
        data: Json = {"format": FORMAT, **asdict(self)}
        for stream in data["streams"].values():
            stream["kind"] = _qualifiers(stream["reads"]) + stream["kind"]
        return add_checksum(json.dumps(data, indent=1).encode())

    @classmethod
    def parse(cls, content: bytes) -> "Manifest":
        """Check and parse a manifest's file.

        Raises `NewerFormat`, or `ValueError` with a clause that says how the file is damaged.
        """
        has_checksum = passes_checksum(content)
        try:
            data = json.loads(content)
            if data["format"] > FORMAT:
                raise NewerFormat(data["format"])
            if not has_checksum:
                require_consistent(data, SOURCE_DEFAULTS)
            return cls.from_json(data)
        except (json.JSONDecodeError, UnicodeError) as error:
            raise ValueError("it is not the JSON that latentcache writes") from error
        except (LookupError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"it is not a manifest ({error!r})") from error

    @classmethod
    def from_json(cls, data: Json) -> "Manifest":
        """Parse a manifest. Other JSON raises `ValueError`, `KeyError` or `TypeError`."""
        manifest = cls(
            version=int(data["version"]),
            created=float(data["created"]),
            source=dict(data["source"]),
            episodes=data["episodes"],
            encoders={
                name: EncoderEntry(recipe=entry["recipe"], hint=entry["hint"])
                for name, entry in dict(data["encoders"]).items()
            },
            streams={name: _parse_stream(entry) for name, entry in dict(data["streams"]).items()},
            skipped=list(data["skipped"]),
            unselected=data["unselected"],
        )
        # These become file names, so a value such as "../x" would lead out of the cache.
        names = [*manifest.tables(), *(name for pair in manifest.shards() for name in pair)]
        if not all(_DIGEST.fullmatch(name) for name in names):
            raise ValueError("a file's name is not a digest")
        return manifest

    def tables(self) -> Iterator[str]:
        """Yield the digest of each table that this version uses."""
        yield from (self.episodes, self.unselected)
        for stream in self.streams.values():
            yield from filter(None, (stream.index, stream.canary))

    def shards(self) -> Iterator[tuple[str, str]]:
        """Yield each shard's lineage and digest."""
        for stream in self.streams.values():
            yield from ((stream.lineage, shard.digest) for shard in stream.shards)


def _qualifiers(reads: Json) -> str:
    return "".join(word for name, word in _QUALIFIERS.items() if name in reads)


def _parse_stream(entry: Json) -> Stream:
    size, reads = entry["frame_size"], dict(entry.get("reads", {}))
    return Stream(
        kind=entry["kind"].removeprefix(_qualifiers(reads)),
        encoder=entry["encoder"],
        input=entry["input"],
        reads=cast(Reads, reads),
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
