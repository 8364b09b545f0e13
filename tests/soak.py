"""A long, seeded test of builds that fail, which `make soak` runs.

Each round changes the dataset and injects a fault into its build. It then checks that the previous
version is intact, that the newest version holds either the old dataset or the new one, and that
running the build again gives the new one. Throughout, a thread reads training batches from the
cache and checks every row. `file_faults.py` has the faults that damage published files.
"""

import itertools
import os
import random
import signal
import sys
import tempfile
import threading
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import builders
import clusters
import latentcache as lc
from faults import REFUSED, build, build_until_step, exit_code, start
from latentcache.pipeline import encoder_client, executors
from support import AT_SCALE, encode, expected_stamps, stamps

ROUNDS_OF_A_CACHE, ROUNDS_BETWEEN_RAY_FAULTS = 10, 40
STEPS_IN_A_ROUND = 4


class Soak:
    """Runs the rounds, and counts the faults that they inject."""

    def __init__(self, root, nodes, seed):
        self.root, self.nodes, self.chance = root, nodes, random.Random(seed)
        self.source, self.counts = root / "data.h5", Counter()
        self.options = {"args": {"log": str(root / "log"), "pause": 0.002}, "prune": True}
        self.steps = {"kill": 0, "full disk": 0}
        self.made, self.cache = [], root / "cache0"

    def run(self, rounds):
        usual = itertools.cycle(
            [
                self.kill,
                self.full_disk,
                self.truncated_part,
                self.task_twice,
                self.kill,
                self.two_publishers,
            ]
        )
        on_ray = {1: self.ray_worker, 2: self.ray_node}
        for number in range(rounds):
            self.cache = self.root / f"cache{number // ROUNDS_OF_A_CACHE}"
            fault = on_ray.get(number % ROUNDS_BETWEEN_RAY_FAULTS) or next(usual)
            for _ in range(STEPS_IN_A_ROUND if fault == self.kill else 1):
                self.survive(fault)
            self.counts["rounds"] += 1

    def survive(self, fault):
        """Change the dataset, call `fault`, and check the cache before and after a clean build."""
        before = self.latest()
        old, new = before and stamps(before), self.change_dataset()
        fault()
        assert before is None or stamps(lc.open(self.cache, version=before.version)) == old
        assert ((after := self.latest()) and stamps(after)) in (old, new)
        self.encode()
        assert stamps(self.cache) == new
        for check in (lc.verify, lc.status):
            assert (result := check(self.cache, progress=False)).ok, result.problems

    def latest(self):
        """Open the newest version, or return None if none has been published."""
        with suppress(lc.CacheError):
            return lc.open(self.cache)
        assert not any(self.cache.glob("versions/*.json"))
        return None

    def change_dataset(self):
        """Keep two episodes, add four new ones and shuffle them. Return the expected stamps."""
        staying = self.chance.sample(self.made, min(2, len(self.made)))
        unused = sorted(set(range(600)) - {episode.stamps[0] // 100 for episode in self.made})
        new = self.chance.sample(unused, 6 - len(staying))
        self.made = staying + [builders.episode(id, self.chance.randint(3, 9)) for id in new]
        self.chance.shuffle(self.made)
        builders.write_hdf5(draft := self.root / "draft.h5", self.made, cameras=("top",))
        draft.replace(self.source)
        return expected_stamps(self.made)

    def encode(self, **options):
        return encode(self.source, self.cache, AT_SCALE, **self.options | options)

    def at_once(self, *options):
        """Run one job for each dict of options, all at the same time."""
        jobs = [start(build_with, self.source, self.cache, self.options | own) for own in options]
        assert [exit_code(job) for job in jobs] == [0] * len(jobs)

    def at_next_step(self, fault, code, stride):
        """Run a build with a fault that comes `stride` steps later than it did last time.

        The build must exit with `code`. If it finishes before the fault, the steps start over.
        """
        options = self.options | {"encoder": AT_SCALE}
        job = start(build_until_step, self.source, self.cache, self.steps[fault], fault, options)
        if (found := exit_code(job)) == 0:
            self.counts[f"{fault}: sweeps through a whole build"] += 1
            self.steps[fault] = self.chance.randrange(stride)
        else:
            assert found == code
            self.counts[fault] += 1
            self.steps[fault] += stride

    def kill(self):
        self.at_next_step("kill", -signal.SIGKILL, 1)

    def full_disk(self):
        self.at_next_step("full disk", REFUSED, 3)

    def truncated_part(self):
        self.at_once({"shard": "0/2"}, {"shard": "1/3"})
        if parts := sorted(self.cache.glob("parts/*/*.safetensors")):
            part = self.chance.choice(parts)
            part.chmod(0o644)
            os.truncate(part, self.chance.randrange(part.stat().st_size))
            self.counts["truncated part"] += 1
        self.encode(shard="1/2")

    def task_twice(self):
        self.at_once({"shard": "0/2"}, {"shard": "0/2"}, {"shard": "1/2"})
        assert stamps(self.cache) == expected_stamps(self.made)
        self.counts["a shard run twice at once"] += 1

    def two_publishers(self):
        self.at_once({}, {})
        self.counts["two publishers"] += 1

    def ray_worker(self, victim="worker"):
        (trigger := self.root / f"log.{victim}").touch()
        assert self.encode(ray=self.nodes.address, threads=1).published and not trigger.exists()
        self.counts[f"killed Ray {victim}"] += 1

    def ray_node(self):
        self.ray_worker("node")
        clusters.add_node(self.nodes, 1)

    def train(self, done):
        """Read batches until `done` is set, and check that latents and actions match.

        Both carry the stamp of their frame.
        """
        fields = {name: lc.Window(name, range(3)) for name in ("blocks/top", "action")}
        while not done.wait(0.01):
            if any((cache := self.cache).glob("versions/*.json")):
                for batch in lc.open(cache).samples(fields).batches(8, epochs=3, numpy=True):
                    found = builders.read_stamps(batch["blocks/top"].reshape(-1, 8, 8, 3))
                    assert found == batch["action"][..., 0].ravel().tolist()
                    assert (batch["action"][:, 0, 0] % 100 == batch["frame"]).all()
                    self.counts["rows that the reader checked"] += len(found)


def build_with(source, cache, options):
    build(source, cache, AT_SCALE, **options)


def in_this_process(config):
    """Encode in this process unless Ray is used.

    A job with `--shard` would otherwise start a child process, which takes seconds.
    """
    return (executors.make_executor if config.options.ray else executors.LocalExecutor)(config)


encoder_client.make_executor = in_this_process


def main(rounds, seed=0):
    warnings.simplefilter("ignore", lc.LatentCacheWarning)
    with (
        tempfile.TemporaryDirectory() as scratch,
        clusters.cluster(0, 1, 1) as nodes,
        ThreadPoolExecutor(1) as thread,
    ):
        soak, done = Soak(Path(scratch), nodes, seed), threading.Event()
        reader = thread.submit(soak.train, done)
        try:
            soak.run(rounds)
        finally:
            done.set()
        reader.result()
    for name, count in sorted(soak.counts.items()):
        print(f"| {name} | {count:,} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
