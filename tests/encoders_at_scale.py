"""Encoder factories for workers and Ray actors, which load this file by its path."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import torch.nn.functional as F


def blocks(log=None, pause=0.0, crash_on=None, other_in=None):
    """Return an encoder of 8x8 block means, which can also log its work and simulate faults.

    `log` is a path prefix. Each process appends to its own file `LOG-PID`: the word `load` when it
    builds the encoder, and then the stamp of each frame that it encodes. If the file `LOG.worker`
    or `LOG.node` exists, the first process to find it deletes it, and kills its own Ray worker or
    node.

    `pause` is the number of seconds to sleep for each frame. `crash_on` is the stamp of a frame at
    which the process kills itself. `other_in` is a path prefix: only the first process to create
    `OTHER_IN.first` gets the usual encoder, and all others get one with different outputs.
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
        # Skip the canary's frames. Unlike stamped frames, they are not orange at the bottom.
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
