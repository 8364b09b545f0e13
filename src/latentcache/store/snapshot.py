"""Mapped reads from one version of a cache."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import Hasher, digest, raw
from latentcache._util.kinds import StreamKind
from latentcache._util.types import Array
from latentcache.errors import CacheError, NotFoundError, UsageError, explain_disk_errors
from latentcache.store.clips import RECORD, ClipInfo, read_clips
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Stream
from latentcache.store.shards import (
    ROWS,
    ChecksumError,
    RowSpec,
    array_to_digests,
    read_block,
    table_to_blocks,
    variants_of,
)
from latentcache.store.tables import Table, label_lines, segment_lists, task_lists
from latentcache.store.tensorfile import TensorFile, numpy_dtype
from latentcache.store.texts import SampleLabels, Segments, Tasks, read_sample, text_uid, texts_of

_MEAN = re.compile(r"(?<=/)(mu|mean)$|^mu")
"""In an encoder's key, or an import's."""


class Snapshot:
    """One version, whatever is published later. Episodes are addressed by table position."""

    def __init__(self, folder: CacheDir, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.table = folder.read_table(manifest.episodes)
        self.uids: Array = self.table["uid"]
        self.numbers: Array = self.table["number"]
        self.lengths: Array = self.table["length"]
        self.keys = {
            key: (name, tensor)
            for name, stream in manifest.streams.items()
            for key, tensor in stream.keys(name).items()
        }
        self._rows: dict[str, StoredKey] = {}
        self._files: dict[tuple[str, str], TensorFile] = {}

    def __reduce__(self) -> tuple[type["Snapshot"], tuple[CacheDir, Manifest]]:
        # A worker process gets the manifest and makes its own maps.
        return Snapshot, (self.folder, self.manifest)

    def require_current(self) -> None:
        self.folder.require_version(self.manifest.version)

    def rows(self, key: str) -> "StoredKey":
        """Look up a key, which may be abbreviated."""
        self.require_current()
        key = text.resolve(key, self.keys, "key")
        if key not in self._rows:
            name, tensor = self.keys[key]
            self._rows[key] = self._locate(key, self.manifest.streams[name], tensor)
        return self._rows[key]

    def is_latent(self, key: str) -> bool:
        """False for a column."""
        manifest = self.manifest
        is_imported = manifest.source["imported"] and key in manifest.about("latents")
        return bool(is_imported or manifest.streams[self.keys[key][0]].encoder)

    @cached_property
    def posteriors(self) -> dict[str, str]:
        """The key of each mean that has a log-variance, and that one's."""
        pairs = {mean: _MEAN.sub("logvar", mean) for mean in self.keys if _MEAN.search(mean)}
        return {mean: logvar for mean, logvar in pairs.items() if logvar in self.keys}

    def file(self, stream: Stream, shard: int) -> TensorFile:
        if (key := (stream.lineage, stream.shards[shard].digest)) not in self._files:
            self._files[key] = self.folder.open_shard(stream, stream.shards[shard])
        return self._files[key]

    def tasks(self, position: int) -> Tasks:
        return self._task_lists[int(self.table["tasks"][position])]

    def segments(self, position: int) -> Segments:
        return self._segment_lists[position]

    def sample(self, position: int) -> SampleLabels:
        return read_sample(self._label_lines[position])

    def name(self, positions: Array) -> str:
        """Episodes as a message names them."""
        return text.episode_list(self.numbers[positions].tolist(), self.manifest.unit)

    @cached_property
    def _task_lists(self) -> list[Tasks]:
        return task_lists(self.table)

    @cached_property
    def _segment_lists(self) -> list[Segments]:
        return segment_lists(self.table)

    @cached_property
    def _label_lines(self) -> list[str]:
        return label_lines(self.table)

    def _locate(self, key: str, stream: Stream, tensor: str) -> "StoredKey":
        if stream.kind not in get_args(StreamKind):
            raise CacheError(
                f"The rows of {key} follow {stream.kind}, which this latentcache cannot read. "
                "Upgrade it to a newer release."
            )
        index = self.folder.read_table(stream.index)
        if index["shard"].max(initial=-1) >= len(stream.shards):
            raise self.folder.damaged(self.folder.path, f"its manifest lacks a shard of {key}")
        if stream.kind == "texts":
            # An episode stands for its first text, and is present once all its texts are.
            texts = [texts_of(self.tasks(at), self.segments(at)) for at in range(len(self.uids))]
            uids = {each: text_uid(each) for each in set().union(*texts)}
            held = set(index["episode"].tolist())
            line, present = _look_up(index, np.array([uids[own[0]] for own in texts], np.uint64))
            present &= [all(uids[each] in held for each in own) for own in texts]
        else:
            line, present = _look_up(index, self.uids)

        def spread(name: str) -> Array:
            column = np.zeros(len(present), np.int64)
            column[present] = index[name][line[present]]
            return column

        return StoredKey(
            key=key,
            snapshot=self,
            stream=stream,
            tensor=tensor,
            index=index,
            present=present,
            shard=spread("shard"),
            start=spread("start"),
            counts=spread("rows"),
            nonfinite=spread("nonfinite"),
        )


def _look_up(index: Table, uids: Array) -> tuple[Array, Array]:
    """Each uid's line in an index, and whether it has one."""
    line = np.searchsorted(index["episode"], uids)
    present = line < len(index["episode"])
    present[present] = index["episode"][line[present]] == uids[present]
    return line, present


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredKey:
    """Where one key's rows lie. Each array has an element for every episode of the version."""

    key: str
    snapshot: Snapshot
    stream: Stream
    tensor: str
    index: Table
    present: Array
    shard: Array
    start: Array
    counts: Array
    nonfinite: Array

    @property
    def spec(self) -> RowSpec:
        return self.stream.tensors[self.tensor]

    @property
    def output(self) -> str:
        """Its name among an encoder's outputs. Empty for a bare tensor or a column."""
        return self.tensor.removeprefix(ROWS).removeprefix("/")

    @property
    def variants(self) -> int:
        """How many each frame has, besides its plain row."""
        spec = self.stream.tensors.get(variants_of(self.tensor))
        return spec.shape[0] if spec else 0

    @property
    def count(self) -> int:
        """Of all episodes or texts."""
        return int((self.index["rows"] if self.stream.kind == "texts" else self.counts).sum())

    @property
    def nbytes(self) -> int:
        return self.count * self.spec.nbytes * (1 + self.variants)

    def input_digest(self, position: int) -> str | None:
        """Return the digest of the input behind an episode's rows, or None if it has no rows."""
        [line], [present] = _look_up(self.index, self.snapshot.uids[position : position + 1])
        return array_to_digests(self.index["input"][line])[0] if present else None

    def identity(self, positions: Array) -> str:
        """A digest of these episodes' stored rows, or of all texts', wherever they lie."""
        checksums = self.index["checksum"]
        if self.stream.kind != "texts":
            checksums = checksums[_look_up(self.index, self.snapshot.uids[positions])[0]]
        return digest(self.stream.lineage, Hasher(raw(checksums)).hexdigest())

    @cached_property
    def _maps(self) -> dict[tuple[int, str], Array]:
        return {}

    def file(self, shard: int) -> TensorFile:
        return self.snapshot.file(self.stream, shard)

    def array(self, shard: int, tensor: str = "") -> Array:
        """All rows of one shard, mapped."""
        if (shard, tensor) not in self._maps:
            with explain_disk_errors(self.snapshot.folder.path):
                self._maps[shard, tensor] = self.file(shard).map(tensor or self.tensor)
        return self._maps[shard, tensor]

    def verified(self, uid: int) -> Array:
        """The block of an episode or text that is present, read past the map and checksummed."""
        line = int(np.searchsorted(self.index["episode"], np.uint64(uid)))
        [block] = table_to_blocks({name: self.index[name][line : line + 1] for name in self.index})
        shard, content = int(self.index["shard"][line]), bytearray()
        try:
            for tensor, piece in read_block(self.file(shard), block, self.stream.tensors):
                content += piece if tensor == self.tensor else b""
        except ChecksumError:
            raise self.damaged(shard, "fails a checksum") from None
        return np.frombuffer(content, numpy_dtype(self.spec.dtype)).reshape(-1, *self.spec.shape)

    def damaged(self, shard: int, fault: str) -> CacheError:
        return CacheError(
            f"{self.file(shard).path} is damaged: {self.key} {fault}. Copy it again, or mend it "
            "with `latentcache verify --repair`."
        )

    def episode(self, position: int, tensor: str = "") -> Array:
        self.require(np.array([position]))
        start = self.start[position]
        return self.array(int(self.shard[position]), tensor)[start : start + self.counts[position]]

    def line(self, line: int, tensor: str = "") -> Array:
        """The block at one line of the index."""
        shard, start, rows = (int(self.index[name][line]) for name in ("shard", "start", "rows"))
        return self.array(shard, tensor)[start : start + rows]

    def find_texts(self, texts: Iterable[str]) -> tuple[Array, Array]:
        """Each text's line in the index, and whether it has one."""
        self._require_kind("texts")
        return _look_up(self.index, np.array([text_uid(words) for words in texts], np.uint64))

    def text_line(self, words: str) -> int:
        [line], [present] = self.find_texts([words])
        if not present:
            raise NotFoundError(
                f"{self.key} has no rows for {text.quote(words)}. It holds the empty text and the "
                "encoded episodes' own, exactly as written. `cache.encoder` encodes any other."
            )
        return int(line)

    def text(self, words: str) -> Array:
        return self.line(self.text_line(words))

    def clips(self, position: int) -> list[ClipInfo]:
        self._require_kind("clips")
        texts = self.snapshot.tasks(position), self.snapshot.segments(position)
        return read_clips(self.episode(position, RECORD), self.stream.reads["stride"], *texts)

    def _require_kind(self, kind: StreamKind) -> None:
        if self.stream.kind != kind:
            raise UsageError(
                f"The rows of {self.key} follow {self.stream.kind}, not {kind}. Name another key."
            )

    def require(self, positions: Array, alternative: str = "") -> None:
        if len(lacking := positions[~self.present[positions]]):
            raise NotFoundError(f"{self.describe_lack(lacking)}{alternative}.")

    def describe_lack(self, positions: Array) -> str:
        numbers = self.snapshot.name(positions)
        departed = self.snapshot.table["departed"][positions].any()
        return (
            f"{self.key} is partial: its rows for {numbers} were never made, or were withdrawn. "
            f"Run `latentcache encode` for it again"
            + (", with --prune, as the source has lost episodes" if departed else "")
        )
