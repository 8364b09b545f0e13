"""Builds in real processes, which are killed or starved of disk at a chosen step."""

import errno
import itertools
import multiprocessing
import os
import signal

import latentcache as lc
from latentcache.pipeline.worker import writer
from latentcache.store import parts
from support import blocks, encode

# Children fork from a server that has imported torch, so each costs milliseconds.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["builders", "h5py", "pytest", "latentcache.pipeline.worker.worker"]
)
REFUSED = 3


def start(target, *args):
    process = PROCESSES.Process(target=target, args=args)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    return process.exitcode


def build(source, cache, encoder=blocks, **options):
    """Commit after every episode, and pack into several shards, so that every step occurs."""
    writer.PART_SECONDS, parts.SHARD_BYTES = 0, 3000
    try:
        encode(source, cache, encoder, device="cpu", **options)
    except lc.CacheError as error:
        assert "Free some disk space" in str(error)
        os._exit(REFUSED)


def build_until_step(source, cache, step, fault, options=()):
    steps = itertools.count()

    def guarded(original):
        def call(*args, **options):
            if next(steps) == step:
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return original(*args, **options)

        return call

    for name in ("replace", "link", "unlink") if fault == "kill" else ("fsync",):
        setattr(os, name, guarded(getattr(os, name)))
    build(source, cache, threads=1, **dict(options))
