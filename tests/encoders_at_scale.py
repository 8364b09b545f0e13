"""Factories for workers and Ray actors, which load this file by its path."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import torch.nn.functional as F


def blocks(log=None, pause=0.0, crash_on=None, other_in=None):
    """Block means. `log` is the start of a path, with a file for each process that loads this.

    It kills its process at the frame with the stamp `crash_on`, and is another encoder in all but
    the first process to make the file `other_in`. Whoever finds the file `LOG.worker` or `LOG.node`
    takes it, and kills that part of Ray.
    """
    white, own = 255, log and Path(f"{log}-{os.getpid()}")
    if own:
        with own.open("a") as file:
            file.write("load\n")
    if other_in:
        try:
            Path(f"{other_in}.first").touch(exist_ok=False)
        except FileExistsError:
            white = 250

    def encode(pixels):
        means = F.adaptive_avg_pool2d(pixels * white, 8).permute(0, 2, 3, 1)
        # The bottom of a stamped frame has one colour, and the canary's does not.
        real = means[(means[:, -1, :, 0] - 200).abs().amax(1) < 9]
        bits = real[:, :4:2, :, 0].flatten(1) > 127
        stamps = [int("".join("01"[bit] for bit in row), 2) for row in bits.tolist()]
        if crash_on in stamps:
            os.kill(os.getpid(), signal.SIGSEGV)
        for victim, pids in (("worker", []), ("node", [os.getppid()])) if log and stamps else ():
            with suppress(FileNotFoundError):
                Path(f"{log}.{victim}").unlink()
                for pid in (*pids, os.getpid()):
                    os.kill(pid, signal.SIGKILL)
        if own:
            with own.open("a") as file:
                file.writelines(f"{stamp}\n" for stamp in stamps)
        time.sleep(pause * len(stamps))
        return means

    return encode
