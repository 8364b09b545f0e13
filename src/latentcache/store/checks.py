"""Checks each block's checksum before the first use of its rows.

The checksum is computed from the same memory map that the rows are then read from, so it holds even
if another file has taken the shard's name meanwhile.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from latentcache._util.parallel import default_threads
from latentcache._util.types import Array
from latentcache.errors import explain_disk_errors
from latentcache.store import check_log, memory_map, shards
from latentcache.store.check_log import CheckLog, file_state
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Stream
from latentcache.store.tables import Table
from latentcache.store.tensorfile import TensorFile

_GROUP_BYTES = 16 << 20
"""Blocks are requested from the disk, and shared among threads, in groups of about this size."""
_MIN_THREADED_BYTES = 16 << 10
"""With smaller blocks than this, threads would mostly wait for the interpreter's lock."""


class _MappedShard:
    """A shard in memory, and what is known about one state of its file."""

    def __init__(self, file: TensorFile, stat: os.stat_result, index: Table, shard: int) -> None:
        self.file, self.stat = file, stat
        self.lines = np.flatnonzero(index["shard"] == shard)
        """The lines of the stream's index whose blocks are in this shard."""
        self._log = CheckLog(file.path, stat) if stat.st_size >= check_log.MIN_BYTES else None
        self._index = index
        if self._log:
            entries = self._log.entries(index["checksum"][self.lines], index["start"][self.lines])
            # Episodes with identical input share a block, so an entry may stand for several lines.
            self._entries, self._entry_of_line = np.unique(entries, return_inverse=True)

    def recall(self) -> Array:
        """Return lines that the log has gained since the last call."""
        if not (self._log and len(entries := self._log.read_new())):
            return self.lines[:0]
        at = self._entries.searchsorted(entries).clip(max=len(self._entries) - 1)
        is_logged = np.zeros(len(self._entries), bool)
        is_logged[at[self._entries[at] == entries]] = True
        found: Array = self.lines[is_logged[self._entry_of_line]]
        return found

    def remember(self, lines: Array) -> None:
        if self._log:
            index = self._index
            self._log.add(self._log.entries(index["checksum"][lines], index["start"][lines]))


class BlockChecks:
    """Maps one stream's shards, and knows which of its blocks have passed their checksums.

    A block is given by its line in the stream's index. Checking a block twice does no harm, so
    threads and forked processes need no lock.
    """

    def __init__(self, folder: CacheDir, stream: Stream, index: Table, *, verify: bool) -> None:
        self._folder, self._stream, self.index, self._verify = folder, stream, index, verify
        self.passed = np.full(len(index["shard"]), not verify)
        """For each line, whether its rows may be read. Without `verify`, all may."""
        self._shards: dict[int, _MappedShard] = {}

    def unchecked_file(self, shard: int) -> TensorFile:
        """Return the shard at this position in `stream.shards`. Read only blocks that passed."""
        return self._shard(shard).file

    def find_damaged(self, lines: Array) -> Array:
        """Check those of these blocks that have not passed yet, and return the ones that fail."""
        lines = np.unique(lines[~self.passed[lines]])
        for shard in set(self.index["shard"][lines].tolist()):
            self.passed[self._shard(shard).recall()] = True
        lines = lines[~self.passed[lines]]
        if not len(lines):
            return np.empty(0, np.int64)
        nbytes = self.index["rows"][lines] * shards.row_bytes(self._stream.tensors)
        groups = self._group(lines, nbytes)
        if len(groups) > 1 and nbytes.mean() >= _MIN_THREADED_BYTES:
            with ThreadPoolExecutor(default_threads(shared=True), "latentcache-check") as threads:
                list(threads.map(self._check, groups))
        else:
            for group in groups:
                self._check(group)
        damaged: Array = lines[~self.passed[lines]]
        return damaged

    def notice_edits(self, shard: int | None = None) -> None:
        """Forget the checks of a mapped shard, or of any, if it has been written to since."""
        for position in list(self._shards) if shard is None else self._shards.keys() & {shard}:
            old = self._shards[position]
            # The map outlives a file that was deleted or replaced, and then nothing can change it.
            with suppress(OSError):
                stat = old.file.path.stat()
                if file_state(stat) != file_state(old.stat) and os.path.samestat(stat, old.stat):
                    self._folder.open_shard(self._stream, self._stream.shards[position])
                    self._shards[position] = _MappedShard(old.file, stat, self.index, position)
                    self.passed[old.lines] = not self._verify

    def _shard(self, shard: int) -> _MappedShard:
        if shard not in self._shards:
            with explain_disk_errors(self._folder.path):
                file = self._folder.open_shard(self._stream, self._stream.shards[shard])
                mapped = _MappedShard(file, file.mapping.stat, self.index, shard)
            self._shards.setdefault(shard, mapped)  # Another thread may have been quicker.
        return self._shards[shard]

    def _group(self, lines: Array, nbytes: Array) -> list[Array]:
        """Divide blocks into groups that each lie in one shard, in the order of the file."""
        if len(lines) == 1:
            return [lines]
        in_shard = self.index["shard"][lines]
        order = np.lexsort((self.index["start"][lines], in_shard))
        is_last = np.diff(in_shard[order]) | np.diff(nbytes[order].cumsum() // _GROUP_BYTES)
        return np.split(lines[order], np.flatnonzero(is_last) + 1)

    def _check(self, lines: Array) -> None:
        """Compute the checksums of one group of blocks, and note the ones that pass."""
        mapped = self._shard(int(self.index["shard"][lines[0]]))
        starts = self.index["start"][lines]
        stops = starts + self.index["rows"][lines]
        tensors = {name: mapped.file.map(name) for name in self._stream.tensors}
        for name, spec in self._stream.tensors.items():
            first = tensors[name].ctypes.data + starts * spec.nbytes
            # The operating system reads ahead by itself once it is well into a large block.
            nbytes = np.minimum((stops - starts) * spec.nbytes, 2 * _GROUP_BYTES)
            memory_map.request_pages(first, first + nbytes)
        found = shards.compute_checksums(tensors, starts.tolist(), stops.tolist())
        intact = lines[(found == self.index["checksum"][lines]).all(1)]
        self.passed[intact] = True
        mapped.remember(intact)
