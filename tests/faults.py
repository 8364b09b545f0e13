"""Runs builds in real processes, and kills them or simulates a full disk at a chosen step."""

import errno
import itertools
import multiprocessing
import os
import signal

import latentcache as lc
from latentcache.pipeline.worker import writer
from latentcache.store import parts
from support import blocks, encode

# Children are forked from a server that has already imported torch, so they start in milliseconds.
# A process has only one such server, so its list serves all tests. It cannot import from `tests/`.
PROCESSES = multiprocessing.get_context("forkserver")
_LIBRARIES = "av boto3 filelock h5py hdf5plugin huggingface_hub.hf_api pyarrow.parquet pytest zarr"
_MODULES = "pipeline.api pipeline.executors.pool pipeline.identity pipeline.worker.task_loop"
_MODULES += " remote.pulling remote.pushing sources.hdf5.formats sources.lerobot"
PROCESSES.set_forkserver_preload(
    [*_LIBRARIES.split(), *(f"latentcache.{name}" for name in _MODULES.split())]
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
    """Encode, and exit with the status `REFUSED` if the disk is full.

    A part is saved after every episode, and the shards are tiny, so that even a small dataset goes
    through every step of a build.
    """
    writer.PART_SECONDS, parts.SHARD_BYTES = 0, 3000
    try:
        encode(source, cache, encoder, device="cpu", **options)
    except lc.CacheError as error:
        assert "Free some disk space" in str(error)
        os._exit(REFUSED)


def build_until_step(source, cache, step, fault, options=()):
    """Run `build`, and inject a fault at the file operation with the index `step`.

    If `fault` is "kill", the process is killed just before it renames, links or deletes a file.
    Otherwise an `fsync` fails as if the disk were full.
    """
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
