"""Reads the rows of one version of a cache, through memory maps.

An episode is identified in three ways. Its *number* is the one that users see, its *uid* is its
permanent id in the streams' indexes, and its *position* is its line in this version's episode
table. The methods here take positions unless they say otherwise.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import get_args

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import Hasher, array_bytes, digest
from latentcache._util.kinds import StreamKind
from latentcache._util.types import Array
from latentcache.errors import CacheError, NotFoundError, UsageError, explain_disk_errors
from latentcache.store import shards
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Stream
from latentcache.store.tables import (
    RECORD,
    ClipInfo,
    SampleLabels,
    Segments,
    Table,
    Tasks,
    label_lines,
    parse_labels,
    read_clips,
    segment_lists,
    task_lists,
    text_uid,
    texts_of,
)
from latentcache.store.tensorfile import TensorFile, numpy_dtype

_MEAN_KEY = re.compile(r"(?<=/)(mu|mean)$|^mu")
"""Matches the name of a posterior's mean, as in the key `vae/top/mu` or the imported `mu_v1`."""


class Snapshot:
    """One open version of a cache. Versions that are published later do not affect it.

    `table` is the episode table. `uids`, `numbers` and `lengths` are its columns, so they have an
    element for each position.
    """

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
        """For each key, the names of its stream and of its tensor."""
        self._stored_keys: dict[str, StoredKey] = {}
        self._files: dict[tuple[str, str], TensorFile] = {}

    def __reduce__(self) -> tuple[type["Snapshot"], tuple[CacheDir, Manifest]]:
        # Memory maps cannot be pickled, so the receiving process opens the files itself.
        return Snapshot, (self.folder, self.manifest)

    def require_on_disk(self) -> None:
        """Raise `CacheError` if `gc` has deleted this version, or the cache has moved."""
        self.folder.require_version(self.manifest.version)

    def stored_key(self, key: str) -> "StoredKey":
        """Return the object that reads a key's rows. The key may be abbreviated."""
        self.require_on_disk()
        key = text.resolve(key, self.keys, "key")
        if key not in self._stored_keys:
            name, tensor = self.keys[key]
            self._stored_keys[key] = self._locate(key, self.manifest.streams[name], tensor)
        return self._stored_keys[key]

    def is_latent(self, key: str) -> bool:
        """Return whether a key holds latents, encoded or imported, and not an ordinary column."""
        manifest = self.manifest
        is_imported = manifest.source["imported"] and key in manifest.about("latents")
        return bool(is_imported or manifest.streams[self.keys[key][0]].encoder)

    @cached_property
    def posteriors(self) -> dict[str, str]:
        """A mapping from the key of each posterior's mean to the key of its log-variance."""
        pairs = {key: _MEAN_KEY.sub("logvar", key) for key in self.keys if _MEAN_KEY.search(key)}
        return {mean: logvar for mean, logvar in pairs.items() if logvar in self.keys}

    def file(self, stream: Stream, shard: int) -> TensorFile:
        """Return the shard at this position in `stream.shards`. Each is opened only once."""
        key = (stream.lineage, stream.shards[shard].digest)
        if key not in self._files:
            self._files[key] = self.folder.open_shard(stream, stream.shards[shard])
        return self._files[key]

    def tasks(self, position: int) -> Tasks:
        return self._task_lists[int(self.table["tasks"][position])]

    def segments(self, position: int) -> Segments:
        return self._segment_lists[position]

    def sample(self, position: int) -> SampleLabels:
        """Return the labels of a labelled sample."""
        return parse_labels(self._label_lines[position])

    def name_episodes(self, positions: Array) -> str:
        """Return the words for these episodes in a message, such as "episodes 0-3, 7"."""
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
        """Read a stream's index, and look up the block of every episode in it."""
        if stream.kind not in get_args(StreamKind):
            raise CacheError(
                f"The rows of {key} follow {stream.kind}, which this latentcache cannot read. "
                "Upgrade it to a newer release."
            )
        index = self.folder.read_table(stream.index)
        if index["shard"].max(initial=-1) >= len(stream.shards):
            raise self.folder.damaged(self.folder.path, f"its manifest lacks a shard of {key}")
        if stream.kind == "texts":
            # An episode's rows are those of its first text. It counts as present only if all its
            # texts have been encoded.
            episodes = [texts_of(self.tasks(i), self.segments(i)) for i in range(len(self.uids))]
            uids = {words: text_uid(words) for words in set().union(*episodes)}
            encoded = set(index["episode"].tolist())
            first_uids = np.array([uids[texts[0]] for texts in episodes], np.uint64)
            lines, present = _look_up(index, first_uids)
            present &= [all(uids[words] in encoded for words in texts) for texts in episodes]
        else:
            lines, present = _look_up(index, self.uids)

        def by_position(name: str) -> Array:
            column = np.zeros(len(present), np.int64)
            column[present] = index[name][lines[present]]
            return column

        return StoredKey(
            key=key,
            snapshot=self,
            stream=stream,
            tensor=tensor,
            index=index,
            present=present,
            shard=by_position("shard"),
            start=by_position("start"),
            counts=by_position("rows"),
            nonfinite=by_position("nonfinite"),
        )


def _look_up(index: Table, uids: Array) -> tuple[Array, Array]:
    """Return each uid's line in a stream's index, and a mask of the uids that have a line."""
    lines = np.searchsorted(index["episode"], uids)
    present = lines < len(index["episode"])
    present[present] = index["episode"][lines[present]] == uids[present]
    return lines, present


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredKey:
    """Locates and reads the rows of one key.

    The arrays from `present` to `nonfinite` have an element for each episode's position, which is
    zero if the episode has no rows. Methods with a `tensor` parameter read this key's own tensor by
    default, and can read another tensor of the same stream.
    """

    key: str
    """The key's full name."""
    snapshot: Snapshot
    stream: Stream
    tensor: str
    """The name of the key's tensor in the stream's shards."""
    index: Table
    """The stream's index, which has a line for each block, in order of uid."""
    present: Array
    """Whether the episode has rows."""
    shard: Array
    """The position in `stream.shards` of the shard that holds the episode's rows."""
    start: Array
    """The episode's first row in that shard."""
    counts: Array
    """The episode's number of rows."""
    nonfinite: Array
    """The number of the episode's rows that hold NaN or infinity."""
    _maps: dict[tuple[int, str], Array] = field(default_factory=dict, init=False, repr=False)

    @property
    def spec(self) -> shards.RowSpec:
        """The type and shape of one row."""
        return self.stream.tensors[self.tensor]

    @property
    def output(self) -> str:
        """The name of the encoder's output, such as "mu". It is "" if unnamed, or for a column."""
        return self.tensor.removeprefix(shards.ROWS).removeprefix("/")

    @property
    def variants(self) -> int:
        """The number of augmented variants of each frame, not counting the original."""
        spec = self.stream.tensors.get(shards.variants_of(self.tensor))
        return spec.shape[0] if spec else 0

    @property
    def count(self) -> int:
        """The total number of rows of all episodes, or in a text stream, of all texts."""
        return int((self.index["rows"] if self.stream.kind == "texts" else self.counts).sum())

    @property
    def nbytes(self) -> int:
        """The total size of the rows and their variants."""
        return self.count * self.spec.nbytes * (1 + self.variants)

    def input_digest(self, position: int) -> str | None:
        """Return the digest of the input behind an episode's rows, or None if it has no rows."""
        [line], [present] = _look_up(self.index, self.snapshot.uids[position : position + 1])
        return shards.array_to_digests(self.index["input"][line])[0] if present else None

    def identity(self, positions: Array) -> str:
        """Return a digest of these episodes' rows, or in a text stream, of the rows of all texts.

        The digest does not depend on which shards hold the rows.
        """
        checksums = self.index["checksum"]
        if self.stream.kind != "texts":
            lines, _ = _look_up(self.index, self.snapshot.uids[positions])
            checksums = checksums[lines]
        return digest(self.stream.lineage, Hasher(array_bytes(checksums)).hexdigest())

    def file(self, shard: int) -> TensorFile:
        return self.snapshot.file(self.stream, shard)

    def array(self, shard: int, tensor: str = "") -> Array:
        """Return all rows of one shard, as a read-only memory map."""
        if (shard, tensor) not in self._maps:
            with explain_disk_errors(self.snapshot.folder.path):
                self._maps[shard, tensor] = self.file(shard).map(tensor or self.tensor)
        return self._maps[shard, tensor]

    def read_verified(self, uid: int) -> Array:
        """Read the rows of an episode or text into memory, and check their checksum.

        The uid must be in the index. This reads the file directly, without the memory map.
        """
        line = int(np.searchsorted(self.index["episode"], np.uint64(uid)))
        entry = {name: column[line : line + 1] for name, column in self.index.items()}
        [block] = shards.table_to_blocks(entry)
        shard = int(self.index["shard"][line])
        content = bytearray()
        try:
            for tensor, piece in shards.read_block(self.file(shard), block, self.stream.tensors):
                if tensor == self.tensor:
                    content += piece
        except shards.ChecksumError:
            raise self.damaged(shard, "fails a checksum") from None
        return np.frombuffer(content, numpy_dtype(self.spec.dtype)).reshape(-1, *self.spec.shape)

    def damaged(self, shard: int, problem: str) -> CacheError:
        """Return the error for damaged rows in one of this key's shards."""
        return CacheError(
            f"{self.file(shard).path} is damaged: {self.key} {problem}. Copy it again, or mend it "
            "with `latentcache verify --repair`."
        )

    def episode(self, position: int, tensor: str = "") -> Array:
        """Return a read-only view of one episode's rows. Raises `NotFoundError` if it has none."""
        self.require(np.array([position]))
        start = self.start[position]
        return self.array(int(self.shard[position]), tensor)[start : start + self.counts[position]]

    def block_at(self, line: int, tensor: str = "") -> Array:
        """Return a read-only view of the block that one line of the index describes."""
        shard, start, rows = (int(self.index[name][line]) for name in ("shard", "start", "rows"))
        return self.array(shard, tensor)[start : start + rows]

    def find_texts(self, texts: Iterable[str]) -> tuple[Array, Array]:
        """Return each text's line in the index, and a mask of the texts that have a line."""
        self._require_kind("texts")
        return _look_up(self.index, np.array([text_uid(words) for words in texts], np.uint64))

    def text_line(self, words: str) -> int:
        """Return a text's line in the index. Raises `NotFoundError` if it was not encoded."""
        [line], [present] = self.find_texts([words])
        if not present:
            raise NotFoundError(
                f"{self.key} has no rows for {text.quote(words)}. It holds the empty text and the "
                "encoded episodes' own, exactly as written. `cache.encoder` encodes any other."
            )
        return int(line)

    def text(self, words: str) -> Array:
        """Return a read-only view of one text's rows."""
        return self.block_at(self.text_line(words))

    def clips(self, position: int) -> list[ClipInfo]:
        """Return the clips of one episode in a clip stream."""
        self._require_kind("clips")
        record, stride = self.episode(position, RECORD), self.stream.reads["stride"]
        tasks, segments = self.snapshot.tasks(position), self.snapshot.segments(position)
        return read_clips(record, stride, tasks, segments)

    def _require_kind(self, kind: StreamKind) -> None:
        if self.stream.kind != kind:
            raise UsageError(
                f"The rows of {self.key} follow {self.stream.kind}, not {kind}. Name another key."
            )

    def require(self, positions: Array, alternative: str = "") -> None:
        """Raise `NotFoundError` unless all these episodes have rows.

        `alternative` is appended to the message, to offer the user a second remedy.
        """
        if len(missing := positions[~self.present[positions]]):
            raise NotFoundError(f"{self.describe_missing(missing)}{alternative}.")

    def describe_missing(self, positions: Array) -> str:
        """Return a message, without a final full stop, that says these episodes have no rows."""
        numbers = self.snapshot.name_episodes(positions)
        departed = self.snapshot.table["departed"][positions].any()
        return (
            f"{self.key} is partial: its rows for {numbers} were never made, or were withdrawn. "
            f"Run `latentcache encode` for it again"
            + (", with --prune, as the source has lost episodes" if departed else "")
        )
