"""Reads the rows of one version of a cache, through memory maps.

An episode is identified in three ways. Its *number* is the one that users see, its *uid* is its
permanent id in the streams' indexes, and its *position* is its line in this version's episode
table. The methods here take positions unless they say otherwise.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import Hasher, array_bytes, digest
from latentcache._util.kinds import StreamKind
from latentcache._util.types import Array
from latentcache.errors import CacheError, NotFoundError, UsageError
from latentcache.store import memory_map, shards
from latentcache.store.checks import BlockChecks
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

_MEAN_KEY = re.compile(r"(?<=/)(mu|mean)$|^mu(?=[^/]*$)")
"""Matches the name of a posterior's mean, as in the key `vae/top/mu` or the imported `mu_v1`."""


class Snapshot:
    """One open version of a cache. Versions that are published later do not affect it.

    `table` is the episode table. `uids`, `numbers` and `lengths` are its columns, so they have an
    element for each position. Unless `verify` is false, a block can be read only after it has
    passed its checksum.
    """

    def __init__(self, folder: CacheDir, manifest: Manifest, verify: bool = True) -> None:
        self.folder, self.manifest, self.verify = folder, manifest, verify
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
        self._checks: dict[str, BlockChecks] = {}

    def __reduce__(self) -> tuple[type["Snapshot"], tuple[CacheDir, Manifest, bool]]:
        # Memory maps cannot be pickled, so the receiving process opens the files itself.
        return Snapshot, (self.folder, self.manifest, self.verify)

    def require_on_disk(self) -> None:
        """Raise `CacheError` if `gc` has deleted this version, or the cache has moved.

        A shard that has been written to since it was checked is checked again from here on.
        """
        self.folder.require_version(self.manifest.version)
        for checks in list(self._checks.values()):
            checks.notice_edits()

    def stored_key(self, key: str) -> "StoredKey":
        """Return the object that reads a key's rows. The key may be abbreviated."""
        self.folder.require_version(self.manifest.version)
        key = text.resolve(key, self.keys, "key")
        if key not in self._stored_keys:
            self._stored_keys[key] = self._locate(key, *self.keys[key])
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

    def _locate(self, key: str, name: str, tensor: str) -> "StoredKey":
        """Read the index of the stream `name`, and look up the block of every episode in it."""
        stream = self.manifest.streams[name]
        if stream.kind not in get_args(StreamKind):
            raise CacheError(
                f"The rows of {key} follow {stream.kind}, which this latentcache cannot read. "
                "Upgrade it to a newer release."
            )
        if name not in self._checks:
            index = self.folder.read_table(stream.index)
            self._checks[name] = BlockChecks(self.folder, stream, index, verify=self.verify)
        index = self._checks[name].index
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
            checks=self._checks[name],
            present=present,
            lines=lines * present,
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
    default, and can read another tensor of the same stream. Every method that returns rows checks
    their block first.
    """

    key: str
    """The key's full name."""
    snapshot: Snapshot
    stream: Stream
    tensor: str
    """The name of the key's tensor in the stream's shards."""
    index: Table
    """The stream's index, which has a line for each block, in order of uid."""
    checks: BlockChecks
    """The stream's shards and checks, which all of its keys share."""
    present: Array
    """Whether the episode has rows."""
    lines: Array
    """The line of the episode's block in the index."""
    shard: Array
    """The position in `stream.shards` of the shard that holds the episode's rows."""
    start: Array
    """The episode's first row in that shard."""
    counts: Array
    """The episode's number of rows."""
    nonfinite: Array
    """The number of the episode's rows that hold NaN or infinity."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot.stored_key, (self.snapshot, self.key)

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

    def check(self, lines: Array) -> None:
        """Raise `CacheError` unless the blocks on these lines of the index pass their checksums.

        Each block is read for this only once, so this is cheap enough to call for every batch.
        """
        is_known = np.count_nonzero(self.checks.passed.take(lines)) == lines.size
        if not is_known and len(damaged := self.checks.find_damaged(lines)):
            raise self._checksum_error(damaged)

    def read_verified(self, uid: int) -> Array:
        """Read the rows of an episode or text into memory, and check their checksum.

        The uid must be in the index. This reads the file directly, without the memory map.
        """
        line = int(np.searchsorted(self.index["episode"], np.uint64(uid)))
        entry = {name: column[line : line + 1] for name, column in self.index.items()}
        [block] = shards.table_to_blocks(entry)
        file = self.checks.unchecked_file(int(self.index["shard"][line]))
        try:
            return shards.load_block(file, block, self.stream.tensors, [self.tensor])[self.tensor]
        except shards.ChecksumError:
            raise self._checksum_error(np.array([line])) from None

    def damaged(self, shard: int, problem: str) -> CacheError:
        """Return the error for damaged rows in one of this key's shards."""
        folder = self.snapshot.folder
        path = folder.shard_path(self.stream.lineage, self.stream.shards[shard].digest)
        return CacheError(
            f"{path} is damaged: {self.key} {problem}. Copy that file again, or run "
            f"`{folder.repair_command}`. Then open the cache again."
        )

    def _checksum_error(self, lines: Array) -> CacheError:
        """Return the error for damaged blocks. It names those in the first one's shard."""
        shard = self.index["shard"][lines[0]]
        lines = lines[self.index["shard"][lines] == shard]
        numbers = self.snapshot.numbers[self.present & np.isin(self.lines, lines)].tolist()
        where = text.some_episodes(numbers, self.snapshot.manifest.unit) if numbers else "a text"
        return self.damaged(int(shard), f"fails its checksum in {where}")

    def episode(self, position: int, tensor: str = "") -> Array:
        """Return a read-only view of one episode's rows. Raises `NotFoundError` if it has none."""
        self.require(np.array([position]))
        return self.block_at(int(self.lines[position]), tensor)

    def block_at(self, line: int, tensor: str = "") -> Array:
        """Return a read-only view of the block that one line of the index describes."""
        shard, start, rows = (int(self.index[name][line]) for name in ("shard", "start", "rows"))
        self.checks.notice_edits(shard)
        self.check(np.array([line]))
        return self.checks.unchecked_file(shard).map(tensor or self.tensor)[start : start + rows]

    def copy_rows(self, position: int, rows: Array) -> Array:
        """Return a copy of some of an episode's rows, and keep none of the shard in memory.

        Otherwise the pages that a run has touched would add up in the memory of every worker.
        """
        block = self.episode(position)
        first = block.ctypes.data + np.sort(rows) * self.spec.nbytes
        memory_map.request_pages(first, first + self.spec.nbytes)
        copied = block.take(rows, 0)
        file = self.checks.unchecked_file(int(self.shard[position]))
        memory_map.release_pages(file.mapping.memory)
        return copied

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
