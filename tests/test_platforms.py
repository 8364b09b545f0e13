"""Opening and sampling a cache use nothing that Python lacks on Windows."""

import subprocess
import sys

import pytest

import builders
from support import encode

WITHOUT_POSIX = """
import ctypes, mmap, os, signal, sys, warnings
import numpy, torch

for module in "resource", "fcntl", "pwd", "grp", "termios":
    sys.modules[module] = None
absent = "pread", "pwrite", "getuid", "geteuid", "fork", "register_at_fork", "sched_", "posix_"
absent += "O_DIRECTORY", "O_NOFOLLOW", "O_CLOEXEC", "statvfs", "uname", "MADV_", "PROT_", "MAP_"
absent += "SIGHUP", "SIGKILL", "SIGBUS", "pthread_", "fdatasync", "fchmod", "sysconf"
for module in os, mmap, signal:
    for name in [name for name in dir(module) if name.startswith(absent)]:
        delattr(module, name)
ctypes.CDLL = None

import latentcache as lc

warnings.simplefilter("error", lc.LatentCacheWarning)
train, _ = lc.open(sys.argv[1]).split(val=[1])
fields = {"z": lc.Window("blocks/top"), "a": lc.Window("action", normalize="minmax")}
[batch] = train.samples(fields).batches(3, shuffle=False)
print(batch["a"][..., 0].ravel().tolist(), train.read("action", 0)[:, 0].tolist())
"""


@pytest.mark.heavy
def test_a_cache_is_opened_and_sampled_without_posix(tmp_path, cache):
    encode(builders.write_lerobot(tmp_path / "data", builders.episodes(3, 4), codec="png"), cache)

    done = subprocess.run([sys.executable, "-c", WITHOUT_POSIX, cache], capture_output=True)

    assert done.stdout.decode() == "[-1.0, 0.0, 1.0] [0.0, 1.0, 2.0]\n", done.stderr.decode()
