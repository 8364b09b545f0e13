"""Times reading an RLDS dataset against decoding its JPEGs alone, and measures its peak memory.

Reading means opening the dataset, checking each record's checksum, and taking every episode's
columns, texts and frames, on one core. The synthetic episodes have 40 steps of 256x256 pixels.
"""

import argparse
import io
import struct
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import google_crc32c
import numpy as np
from PIL import Image

from benchmarks.compare import print_table, take_turns, timed
from benchmarks.datasets import camera_frames
from benchmarks.memory import peak_megabytes
from latentcache.sources import open_source
from tests import rlds_files

STEPS, SIDE = 40, 256
ENCODER = "def narrow(): return lambda x: x[:, :, ::28, ::28].flatten(1)"


def checksum(content: bytes) -> bytes:
    """Do what `rlds_files.checksum` does, fast enough for large files."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def write_dataset(root: Path, episodes: int) -> Path:
    """Write episodes that all differ, and have the features of BridgeData, into one file."""
    jpegs = []
    for frame in camera_frames(100, seed=0):
        Image.fromarray(frame).resize((SIDE, SIDE)).save(file := io.BytesIO(), "JPEG", quality=95)
        jpegs.append(file.getvalue())
    widths = {"action": 7, "state": 7, "language_embedding": 512, "reward": 1, "discount": 1}
    flags = "is_first", "is_last", "is_terminal"
    rng, records = np.random.default_rng(0), []
    for _ in range(episodes):
        lists = {name: rng.random(STEPS * width).tolist() for name, width in widths.items()}
        lists |= {name: [0] * STEPS for name in flags}
        lists["image"] = [jpegs[at] for at in rng.integers(0, len(jpegs), STEPS)]
        lists["language_instruction"] = [b"put the carrot on the plate"] * STEPS
        example = rlds_files.example({f"steps/{name}": values for name, values in lists.items()})
        records.append(rlds_files.record(example, checksum))
    steps = rlds_files.group(
        image=rlds_files.image(SIDE, SIDE, 3),
        language_instruction={"text": {}},
        **{name: rlds_files.tensor("float32", width) for name, width in widths.items()},
        **{name: rlds_files.tensor("bool") for name in flags},
    )
    return rlds_files.write_rlds(root, steps, {"train": [records]})


def read_rate(dataset: Path) -> float:
    """Read a whole dataset, and return the frames per second."""
    counts = []

    def read() -> None:
        with closing(open_source(dataset)) as source:
            for episode in source.episodes:
                source.rows(episode)
                for camera in source.cameras:
                    counts.extend(map(len, source.frames(episode, camera)))

    seconds = timed(read)
    return sum(counts) / seconds


def decode_rate(jpegs: list[bytes]) -> float:
    """Return the frames per second at which Pillow turns JPEGs in memory into arrays."""
    return len(jpegs) / timed(lambda: [np.asarray(Image.open(io.BytesIO(j))).size for j in jpegs])


def speed(dataset: Path, rounds: int) -> None:
    examples = (e for file in dataset.glob("*.tfrecord*") for e in rlds_files.read_examples(file))
    values = (value for example in examples for each in example.values() for value in each)
    jpegs = [value for value in values if isinstance(value, bytes) and value[:2] == b"\xff\xd8"]
    contenders = {
        "latentcache": partial(read_rate, dataset),
        "limit: decoding the JPEGs alone": partial(decode_rate, jpegs),
    }
    print_table(take_turns(contenders, rounds), "latentcache", "frames/s")


def memory(dataset: Path, scratch: Path) -> None:
    """Print the peak memory of `encode` for a dataset and one that is ten times as large."""
    (scratch / "encoder.py").write_text(ENCODER)
    peak = partial(peak_megabytes, cache=scratch / "cache", size="224")
    peak = partial(peak, encoder=f"{scratch / 'encoder.py'}:narrow")
    larger = write_dataset(scratch / "larger", episodes=500)
    peaks = {"base": partial(peak, dataset), "ten times the episodes": partial(peak, larger)}
    print_table(take_turns(peaks, rounds=1), "base", "peak MB", inverse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--source", type=Path, help="a small RLDS dataset, for the speed")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        dataset = write_dataset(Path(folder) / "base", episodes=50)
        if options.only != "memory":
            speed(options.source or dataset, options.rounds)
        if options.only != "speed":
            memory(dataset, Path(folder))


if __name__ == "__main__":
    main()
