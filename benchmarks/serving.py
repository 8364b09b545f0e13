"""Measures what `latentcache serve` adds to a step on two 480x640 cameras, and its memory.

The encoder and the policy cost almost nothing, so that the server's own work shows. Run this with
`PYTHONPATH=tests`.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import numpy as np

import builders
import latentcache as lc
from benchmarks.compare import Measure, spread, take_turns, timed
from benchmarks.datasets import camera_frames
from served import client, serving_process

CODE = """
from torch import nn


def encoder():
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten())


def policy():
    return nn.Sequential(nn.Flatten(), nn.Linear(96, 16), nn.Unflatten(1, (8, 2)))
"""
BARE_SERVER = """
import asyncio
from websockets.asyncio.server import serve

async def answer(connection):
    await connection.send(b"\\x80")  # This is an empty map in msgpack.
    async for _ in connection:
        await connection.send(b"\\x80")

async def main():
    server = await serve(answer, "127.0.0.1", 0, compression=None, max_size=None)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()

asyncio.run(main())
"""


@contextmanager
def bare_server() -> Iterator[str]:
    """Run a server that only receives each request and answers, and yield its `HOST:PORT`."""
    command = [sys.executable, "-c", BARE_SERVER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.terminate()


def ship(root: Path, frames: np.ndarray) -> Path:
    root.mkdir()
    episode = builders.episode(0, len(frames))
    episode.frames = frames
    dataset = builders.write_hdf5(root / "data.h5", [episode], cameras=("top", "wrist"))
    (code := root / "code.py").write_text(CODE)
    lc.encode(dataset, root / "cache", f"{code}:encoder", name="grid", size=32, progress=False)
    fields = {"view": lc.Window(["grid/top", "grid/wrist"]), "act": lc.Window("action", range(8))}
    exec(CODE, source := {})
    samples = lc.open(root / "cache").samples(fields)
    names = {"inputs": ["view"], "target": "act", "build": f"{code}:policy"}
    lc.save_bundle(root / "ship", source["policy"](), samples=samples, action_hz=30, **names)
    return root / "ship"


def milliseconds(call: Callable[[dict], object], frames: np.ndarray, steps: int) -> Measure:
    """Return a function that measures the median time of `call` on an observation."""
    observations = cycle({"top": frame, "wrist": frame} for frame in frames)

    def measure() -> float:
        return 1000 * statistics.median(
            timed(lambda each=each: call(each)) for each in islice(observations, steps)
        )

    return measure


def resident_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="of the latency; 0 skips it")
    parser.add_argument("--requests", type=int, default=100_000, help="for the memory; 0 skips it")
    options = parser.parse_args()
    frames = np.stack(list(camera_frames(16, 0)))
    with tempfile.TemporaryDirectory() as scratch:
        if options.rounds:
            latency(ship(Path(scratch, "large"), frames), frames, options.rounds)
        if options.requests:
            small = np.ascontiguousarray(frames[:, ::15, ::20])
            memory(ship(Path(scratch, "small"), small), small, options.requests)


def latency(bundle: Path, frames: np.ndarray, rounds: int) -> None:
    runner = lc.load_bundle(bundle, trust_code=True, device="cpu")
    with (
        serving_process(bundle) as (_, address),
        client(address) as robot,
        bare_server() as bare_address,
        client(bare_address) as bare,
    ):
        calls = {"served": robot.infer, "in process": runner.predict}
        calls["limit: only the client and a WebSocket"] = bare.infer
        times = take_turns({n: milliseconds(f, frames, 60) for n, f in calls.items()}, rounds)
    times["added"] = [a - b for a, b in zip(times["served"], times["in process"], strict=True)]
    for name, values in times.items():
        print(f"{name}: {spread(values, '.2f')} ms")


def memory(bundle: Path, frames: np.ndarray, requests: int) -> None:
    with serving_process(bundle) as (process, address), client(address) as robot:
        for tenth in range(1, 11):
            milliseconds(robot.infer, frames, requests // 10)()
            megabytes = resident_megabytes(process.pid)
            print(f"{tenth * requests // 10:,} requests: {megabytes:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
