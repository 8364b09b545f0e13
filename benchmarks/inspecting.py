"""Measures how much longer `inspect` takes on ten times as many episodes, in several formats."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import builders
import latentcache as lc
import writers
from benchmarks.compare import spread, take_turns, timed

COUNTS, LENGTH = (300, 3000), 20
WRITERS = {
    "LeRobot v2.1": builders.write_lerobot,
    "LeRobot v3.0": partial(builders.write_lerobot, version="v3.0", joined=False),
    "robomimic": writers.write_robomimic,
    "ALOHA, JPEG": partial(writers.write_aloha, compress=True),
    "Zarr": partial(builders.write_zarr, chunk=100),
    "Lance": writers.write_lance,
    "A folder of videos": partial(writers.write_folder, template="{episode}.mp4"),
}


def episodes(count: int) -> list[builders.Episode]:
    made = [builders.episode(0, LENGTH) for _ in range(count)]
    for number, episode in enumerate(made):
        episode.action[:] += number
        episode.frames = builders.stamped([number, *range(1, LENGTH)])
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(
        f"| | {' | '.join(f'Seconds, {n:,} episodes' for n in COUNTS)} | Ratio |\n|---|--:|--:|--:|"
    )
    for name, write in WRITERS.items():
        with tempfile.TemporaryDirectory() as scratch:
            sources = (write(Path(scratch, str(count)), episodes(count)) for count in COUNTS)
            runs = {str(s): partial(timed, partial(lc.inspect, s, progress=False)) for s in sources}
            few, many = take_turns(runs, rounds).values()
        ratios = [large / small for small, large in zip(few, many, strict=True)]
        print(
            f"| {name} | {' | '.join(spread(v, '.3g') for v in (few, many, ratios))} |", flush=True
        )


if __name__ == "__main__":
    main()
