"""A seeded test of damaged and half-copied caches, which runs in one process.

`python tests/file_faults.py 2000` injects that many faults, each into a fresh copy of a small
cache. After each, every read must give the right rows or raise our own error, and a repair must
give the original bytes. `soak.py` has the faults that need several processes.
"""

import errno
import itertools
import json
import os
import random
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
from filelock import FileLock, Timeout

import builders
import latentcache as lc
from latentcache.store import parts
from support import Counting, blocks, encode, tree

FILES = {
    "marker": "latentcache.json",
    "manifest": "versions/*.json",
    "table": "tables/*",
    "shard": "shards/*/*",
    "spare": "spares/*",
    "part": "parts/*/*",
    "note": "notes/*",
    "job": "jobs/*",
}
DAMAGES = ("zeroed", "truncated", "flipped", "swapped", "missing")
EVENTS = (
    "copy during a publish",
    "encode over damage",
    "full disk",
    "gc during a job",
    "gc cut short",
)
FAULTS = [
    *itertools.product(DAMAGES, FILES),
    *itertools.product(DAMAGES, ["manifest", "table", "shard"]),  # These hold the data.
    *((event, "") for event in EVENTS * 3),
]
FAULTS_IN_A_HISTORY = 100
KEYS = ("blocks/top", "action")


def expected_rows(episodes):
    """Return the bytes that a cache of these episodes must serve, by key and episode."""
    rows = {}
    for number, episode in enumerate(episodes):
        rows["blocks/top", number] = builders.block_means(episode.frames).astype("f2").tobytes()
        rows["action", number] = episode.action.tobytes()
    return rows


def write_tree(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@contextmanager
def at_each_step(names, action):
    """Call `action` with a running number before each call of these functions of `os`."""
    steps, is_busy = itertools.count(), False

    def guarded(original):
        def call(*args, **options):
            nonlocal is_busy
            if not is_busy:
                is_busy = True
                try:
                    action(next(steps))
                finally:
                    is_busy = False
            return original(*args, **options)

        return call

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(mock.patch.object(os, name, guarded(getattr(os, name))))
        yield


class History:
    """A cache of one to three versions, and its files at each step of a job that adds another."""

    def __init__(self, root, chance):
        self.source, self.cache = root / "data.h5", root / "cache"
        shutil.rmtree(self.cache, ignore_errors=True)
        self.newest = chance.randint(1, 3)
        new = (builders.episode(id, chance.randint(3, 6)) for id in chance.sample(range(600), 20))
        made, self.rows, self.moments = [next(new)], {}, []
        for version in range(1, self.newest + 2):
            if version == 2 and self.newest > 1:
                made[0] = next(new)  # This leaves a block that only version 1 uses.
            made += itertools.islice(new, 2)
            self.rows[version] = expected_rows(made)
            builders.write_hdf5(self.source, made, cameras=("top",))
            if version <= self.newest:
                encode(self.source, self.cache, threads=1, prune=True)
        with at_each_step(("replace", "link", "unlink"), self.record):
            encode(self.source, self.cache, threads=1)
        self.record()
        # The last moment before the job's first shard has parts, notes and the job's record.
        shards = [{name for name in files if name.startswith("shards")} for files in self.moments]
        self.interrupted = self.moments[shards.count(shards[0]) - 1]

    def record(self, step=None):
        self.moments.append(tree(self.cache))


class FileFaults:
    """Injects the faults, and counts them."""

    def __init__(self, root, seed):
        self.root, self.seed, self.counts = root, seed, Counter()

    def run(self, numbers):
        """Inject the faults with these numbers. Each depends only on its number and the seed."""
        with mock.patch.object(parts, "SHARD_BYTES", 3000), warnings.catch_warnings():
            warnings.simplefilter("ignore", lc.LatentCacheWarning)
            for batch, group in itertools.groupby(numbers, lambda n: n // FAULTS_IN_A_HISTORY):
                self.history = History(self.root, random.Random(f"{self.seed} history {batch}"))
                self.cache, self.source = self.history.cache, self.history.source
                for number in group:
                    self.inject(number)
        return self.counts

    def inject(self, number):
        self.chance = random.Random(f"{self.seed} {number}")
        fault, kind = FAULTS[number % len(FAULTS)]
        write_tree(self.cache, self.history.interrupted)
        try:
            if kind:
                self.damaged_file(fault, kind)
            else:
                getattr(self, fault.replace(" ", "_"))()
        except BaseException as error:
            error.add_note(f"This was fault {number} of seed {self.seed}: {fault} {kind}")
            raise
        self.counts[fault, kind] += 1

    def damaged_file(self, damage, kind):
        history, chance = self.history, self.chance
        has_spare = kind not in ("manifest", "table") or chance.random() < 0.6
        if not has_spare:  # latentcache 0.1 wrote none.
            shutil.rmtree(self.cache / "spares")
        before = tree(self.cache)
        damaged = self.damage(damage, kind)
        # Without a spare, nothing shows that a manifest which is missing has ever existed.
        is_untraceable = not has_spare and (damage, kind) == ("missing", "manifest")

        whole = [v for v in range(1, history.newest + 1) if not damaged & files_of(before, v)]
        assert set(self.check_reads(None if is_untraceable else history.newest)) >= set(whole)
        if chance.random() < 0.3:
            lc.gc(self.cache, keep=0)
            assert set(self.check_reads()) >= set(whole[-1:])

        has_lost_rows = any(name.startswith("shards") for name in damaged)
        if has_spare and not has_lost_rows:
            self.source.rename(away := self.root / "away.h5")
            try:
                assert lc.verify(self.cache, repair=True, progress=False).ok
            finally:
                away.rename(self.source)
            needed = files_of(before, history.newest) | {"latentcache.json"}
            assert all((self.cache / name).read_bytes() == before[name] for name in needed)
        elif has_spare or history.newest > 1 or kind != "manifest":
            encoder = Counting()
            assert lc.verify(self.cache, repair=True, encoder=encoder, progress=False).ok
            assert encoder.frames <= 2 * len(damaged) + sum(rows_in(before, damaged))
        else:
            with suppress(lc.CacheError):  # The recipe is lost, so only `encode` can publish.
                lc.verify(self.cache, repair=True, progress=False)
            self.finish_job(most_encoded=2)
            return
        if has_spare:
            assert self.served() == history.rows[history.newest]
        elif not is_untraceable:  # A rebuilt version may include the interrupted job's episodes.
            assert self.served() in (history.rows[history.newest], history.rows[history.newest + 1])
        if kind in ("part", "note", "job") or not has_spare:
            self.finish_job(most_encoded=2 if not is_untraceable else 5)

    def damage(self, damage, kind):
        """Damage a file of this kind in place, and return the names of the files that changed."""
        chance = self.chance
        candidates = sorted(self.cache.glob(FILES[kind]))
        file = chance.choice([file for file in candidates if file.stat().st_size])
        content = bytearray(file.read_bytes())
        at, changed = chance.randrange(len(content)), {file}
        if damage == "missing":
            file.unlink()
        elif damage == "swapped":
            others = [other for other in candidates if other.read_bytes() != content]
            # A table and the spare together would be both copies of that table.
            unlike = sorted(self.cache.glob("notes/*" if kind == "spare" else "tables/*"))
            other = chance.choice(others or unlike)
            file.write_bytes(other.read_bytes())
            other.write_bytes(content)
            changed.add(other)
        else:
            if damage == "zeroed":
                start, stop = chance.choice([(0, len(content)), (0, at + 1), (at, len(content))])
                content[start:stop] = bytes(stop - start)
            elif damage == "truncated":
                del content[chance.choice([0, at]) :]
            else:
                content[at] ^= 1 << chance.randrange(8)
            if kind == "marker" and content in (b'{"format": %d}' % n for n in (3, 5, 9)):
                content[-2:] = b"0}"  # Those are the markers of a later format, and no damage.
            file.write_bytes(content)
        return {str(path.relative_to(self.cache)) for path in changed}

    def copy_during_a_publish(self):
        """Copy each folder as it was at another moment of the job."""
        history, files = self.history, {}
        folders = sorted({name.split("/")[0] for name in history.moments[-1]} | {"jobs"})
        for folder in folders:
            moment = self.chance.choice([*history.moments, *history.moments[-1:] * 10])
            files |= {name: data for name, data in moment.items() if name.split("/")[0] == folder}
        write_tree(self.cache, files)
        assert history.newest in self.check_reads()
        if self.chance.random() < 0.5:
            lc.gc(self.cache, keep=0)
            assert max(self.check_reads()) >= history.newest
        self.repair_and_finish_job()

    def encode_over_damage(self):
        """Add episodes to a cache that has not been repaired, which must not hide the damage."""
        self.damage(self.chance.choice(DAMAGES), self.chance.choice(["manifest", "table", "shard"]))
        with suppress(lc.CacheError):
            encode(self.source, self.cache, threads=1)
        self.check_reads()
        self.repair_and_finish_job()

    def full_disk(self):
        self.during_a_job(("fsync",), self.fail(errno.ENOSPC), steps=24)

    def gc_during_a_job(self):
        collect = mock.Mock(side_effect=lambda: lc.gc(self.cache, keep=0))
        self.during_a_job(("replace", "link", "unlink", "fsync"), collect, steps=60)

    def during_a_job(self, functions, fault, steps):
        """Call the mock `fault` at one step of an `encode`, or of the repair of a damaged file."""
        is_repair, at = self.chance.random() < 0.5, self.chance.randrange(steps)

        def at_step(step):
            if step >= at and not fault.called:
                with suppress(Timeout):  # While a job holds this lock, `gc` would wait.
                    FileLock(self.cache / "latentcache.lock").acquire(timeout=0).lock.release()
                    fault()

        while not fault.called:
            write_tree(self.cache, self.history.interrupted)
            if is_repair:
                self.damage(self.chance.choice(DAMAGES), self.chance.choice(["shard", "table"]))
            with at_each_step(functions, at_step):
                try:
                    if is_repair:
                        lc.verify(self.cache, repair=True, encoder=blocks, progress=False)
                    else:
                        encode(self.source, self.cache, threads=1)
                except lc.CacheError as error:
                    assert "Free some disk space" in str(error)
            at //= 2  # The job may have had fewer steps.
        assert self.check_reads() or is_repair
        self.repair_and_finish_job()

    def gc_cut_short(self):
        """Stop `gc` between two of its deletions, while the newest version is being read."""
        write_tree(self.cache, self.history.moments[-1])
        opened, at = lc.open(self.cache), self.chance.randrange(4)
        fail = self.fail(errno.EIO)
        with suppress(lc.CacheError), at_each_step(("unlink",), lambda s: s == at and fail()):
            lc.gc(self.cache, keep=0)
        assert fail.called
        assert self.served(opened) == self.history.rows[self.history.newest + 1]
        assert self.check_reads() == sorted(int(f.stem) for f in self.cache.glob("versions/*.json"))

    def fail(self, code):
        return mock.Mock(side_effect=OSError(code, os.strerror(code)))

    def check_reads(self, newest=None):
        """Read every version in every way, and return the versions that serve all their rows."""
        whole = []
        with suppress(lc.CacheError):
            assert newest in (None, lc.open(self.cache).version)
        for version in self.history.rows:
            expected = self.history.rows[version]
            try:
                opened = lc.open(self.cache, version=version)
            except lc.CacheError:
                continue
            if version > self.history.newest and len(opened.episodes) * len(KEYS) < len(expected):
                expected = self.history.rows[version - 1]  # A repair published this version.
            assert {(key, e) for key in KEYS for e in opened.episodes} == expected.keys()
            # Batches come first, so that no check that `read` makes can protect them.
            with suppress(lc.CacheError):
                self.check_batches(opened, expected)
            served = {}
            for key, episode in expected:
                with suppress(lc.CacheError):
                    served[key, episode] = opened.read(key, episode).tobytes()
            assert served.items() <= expected.items()
            whole += [version] if served == expected else []
        with suppress(lc.CacheError):
            lc.status(self.cache, progress=False)
        return whole

    def check_batches(self, opened, expected):
        samples = opened.samples({key: lc.Window(key) for key in KEYS})
        for batch in samples.batches(16, numpy=True, prefetch=0):
            for key, dtype in zip(KEYS, ("f2", "f4"), strict=True):
                for row, e, frame in zip(batch[key], batch["episode"], batch["frame"], strict=True):
                    stored = np.frombuffer(expected[key, e], dtype).reshape(-1, row.size)
                    assert (row.ravel() == stored[frame]).all()
                    self.counts["rows that batches served", ""] += 1
        actions = [np.frombuffer(expected["action", e], "f4") for e in opened.episodes]
        mean = np.concatenate(actions).reshape(-1, 2).mean(0, dtype=float)
        assert np.allclose(opened.stats("action").mean, mean)

    def served(self, opened=None):
        opened = opened or lc.open(self.cache)
        return {(key, e): opened.read(key, e).tobytes() for key in KEYS for e in opened.episodes}

    def repair_and_finish_job(self):
        rows, newest = self.history.rows, self.history.newest
        assert lc.verify(self.cache, repair=True, encoder=blocks, progress=False).ok
        assert self.served() in (rows[newest], rows[newest + 1])
        self.finish_job(most_encoded=2)

    def finish_job(self, most_encoded):
        """Run the interrupted job again. It may encode its own two episodes, and no old ones."""
        assert encode(self.source, self.cache, threads=1, prune=True).encoded <= most_encoded
        assert self.served() == self.history.rows[self.history.newest + 1]
        assert lc.verify(self.cache, progress=False).ok


def files_of(files, version):
    """Return the names of the files that a version needs, as docs/format.md specifies them."""
    manifest = json.loads(files[path := f"versions/{version:08d}.json"])
    streams = manifest["streams"].values()
    tables = [manifest["episodes"], manifest["unselected"]]
    tables += [stream[name] for stream in streams for name in ("index", "canary") if stream[name]]
    names = [f"tables/{digest}" for digest in tables]
    names += [f"shards/{s['lineage']}/{shard['digest']}" for s in streams for shard in s["shards"]]
    return {path, *(f"{name}.safetensors" for name in names)}


def rows_in(files, names):
    """Yield the number of latents in each of these files that is a shard of latents."""
    for name in names:
        if name.startswith("shards"):
            content = files[name]
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            yield header["rows"]["shape"][0] * (header["rows"]["dtype"] == "F16")


def main(count, first=0, seed=0):
    with tempfile.TemporaryDirectory() as scratch:
        counts = FileFaults(Path(scratch), seed).run(range(first, first + count))
    for (fault, kind), times in sorted(counts.items()):
        print(f"| {f'{fault} {kind}'.strip()} | {times:,} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
