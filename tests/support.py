"""The encoder that most tests use, and ways to look at what it left in a cache."""

import json
import runpy
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

import builders
import latentcache as lc

DATA = Path(__file__).parent / "data"
EXAMPLES = Path(__file__).parent.parent / "examples"
MADE = builders.episodes(5, 30, 8, 12, 9, 20, 7)
"""Episodes of uneven lengths, for the ways of sharing work."""
AT_SCALE = f"{Path(__file__).with_name('encoders_at_scale.py')}:blocks"

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def blocks(pixels):
    """8x8 block means in 0..255."""
    return F.adaptive_avg_pool2d(pixels * 255, 8).permute(0, 2, 3, 1)


class Counting:
    """Block means that count the frames and batches they are given."""

    def __init__(self):
        self.batches = []

    def __call__(self, pixels):
        self.batches.append(len(pixels))
        return blocks(pixels)

    @property
    def frames(self):
        return sum(self.batches)


def encode(source, cache, encoder=blocks, **options):
    return lc.encode(source, cache, encoder, **{"name": "blocks", "progress": False} | options)


def run_example(name, *words):
    script = EXAMPLES / f"{name}.py"
    with mock.patch.object(sys, "argv", [str(script), *map(str, words)]):
        return runpy.run_path(str(script), run_name="__main__")


def stamps(cache, key="blocks/top"):
    """The stamps of each episode's cached frames."""
    opened = cache if isinstance(cache, lc.Cache) else lc.open(cache)
    return {e: builders.read_stamps(opened.read(key, episode=e)) for e in opened.episodes}


def expected_stamps(episodes):
    return {number: episode.stamps for number, episode in enumerate(episodes)}


def contents(cache):
    opened = lc.open(cache)
    return {(k, e): opened.read(k, e).tobytes() for k in opened.keys() for e in opened.episodes}  # noqa: SIM118


def gather(samples, batch_size=7, **options):
    """All batches, joined as arrays."""
    batches = [
        {name: np.asarray(values).copy() for name, values in batch.items()}
        for batch in samples.batches(batch_size, **options)
    ]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def tree(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def edit_json(file, change):
    data = json.loads(file.read_text())
    change(data)
    file.write_text(json.dumps(data))


def edit_parquet(file, change):
    pq.write_table(change(pq.read_table(file)), file)


def largest_shard(cache):
    return max(cache.glob("shards/*/*"), key=lambda shard: shard.stat().st_size)


def flip_byte(file, offset):
    content = bytearray(file.read_bytes())
    content[offset] ^= 0x01
    file.write_bytes(content)


def encode_wan(source, cache, wan, **options):
    return lc.encode(source, cache, wan, **{"size": 32, "progress": False} | options)


def export(cache, out, format, **options):
    return lc.export(cache, out, format=format, progress=False, **options)


def posterior(pixels):
    """A stand-in VAE whose mean is the block means."""
    mu = blocks(pixels).flatten(1)
    return {"mu": mu, "logvar": -mu / 100}


def first_and_last(images, labels):
    """A stand-in belief: the block means of a sample's first and last image."""
    return torch.stack([blocks(own[[0, -1]]).flatten() for own in images])


def head(beliefs):
    return {"mean": beliefs[:, :192].sum(1), "logvar": beliefs[:, 192:].mean(1, keepdim=True) - 60}


def logged(log):
    """What each process of `AT_SCALE` wrote: how often it loaded, and the stamps that it saw."""
    files = (file.read_text().split() for file in log.parent.glob(f"{log.name}-*"))
    return [(lines.count("load"), [int(n) for n in lines if n != "load"]) for lines in files]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
