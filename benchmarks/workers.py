"""Compares four workers and four Ray actors with one process.

An encoder that sleeps stands in for four GPUs. The rates exclude start-up: they are measured from
when all processes have begun to encode until the cache is published.
"""

import shutil
import tempfile
from pathlib import Path

import latentcache as lc
from benchmarks.compare import print_table, take_turns
from tests import builders, clusters

WORKERS, EPISODES, LENGTH, SECONDS_A_FRAME = 4, 120, 50, 0.01
ENCODER = """
import os, time


def sleeping(log, seconds):
    def encode(pixels):
        if len(pixels) > 2:  # The canary has two.
            started = time.time()
            time.sleep(seconds * len(pixels))
            with open(f"{log}-{os.getpid()}", "a") as file:
                print(started, time.time(), len(pixels), file=file)
        return pixels[:, :, ::8, ::8]

    return encode
"""


def rate(root: Path, episodes: int, **way: object) -> float:
    """Return the frames per second of one job. `way` holds the options that choose the executor."""
    for old in root.glob("log-*"):
        old.unlink()
    shutil.rmtree(root / "cache", ignore_errors=True)
    args = {"log": str(root / "log"), "seconds": SECONDS_A_FRAME}
    encoder = f"{root}/encoder.py:sleeping"
    lc.encode(
        root / "data.h5",
        root / "cache",
        encoder,
        args=args,
        episodes=f":{episodes}",
        progress=False,
        **way,
    )
    published = (root / "cache/versions/00000001.json").stat().st_mtime
    logs = [
        [list(map(float, line.split())) for line in log.read_text().splitlines()]
        for log in root.glob("log-*")
    ]
    began = max(log[0][0] for log in logs)
    frames = sum(
        count * min(1, (end - began) / (end - start))
        for log in logs
        for start, end, count in log
        if end > began
    )
    return frames / (published - began)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, clusters.cluster(2, 2) as nodes:
        root = Path(scratch)
        builders.write_hdf5(root / "data.h5", builders.episodes(*[LENGTH] * EPISODES))
        (root / "encoder.py").write_text(ENCODER)
        ways = {
            "one process": lambda: rate(root, EPISODES // WORKERS),
            "four workers": lambda: rate(root, EPISODES, workers=WORKERS),
            "four Ray actors": lambda: rate(root, EPISODES, ray=nodes.address, threads=1),
        }
        print_table(take_turns(ways, rounds=2), "one process", "frames/s", inverse=True)


if __name__ == "__main__":
    main()
