"""The encoders that most tests use, and helpers that examine or damage a cache."""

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
"""These episodes have uneven lengths, to test how work is divided among workers and partitions."""
AT_SCALE = f"{Path(__file__).with_name('encoders_at_scale.py')}:blocks"

needs_cuda = pytest.mark.cuda


def blocks(pixels):
    """Encode each frame as its means over an 8x8 grid, `[8, 8, 3]`, with values from 0 to 255."""
    return F.adaptive_avg_pool2d(pixels * 255, 8).permute(0, 2, 3, 1)


class Counting:
    """The `blocks` encoder, which also records the size of every batch that it is given."""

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
    """Run a script from `examples/` with these arguments, and return its global variables."""
    script = EXAMPLES / f"{name}.py"
    with mock.patch.object(sys, "argv", [str(script), *map(str, words)]):
        return runpy.run_path(str(script), run_name="__main__")


def stamps(cache, key="blocks/top"):
    """Return the stamps of each episode's cached frames, by episode number."""
    opened = cache if isinstance(cache, lc.Cache) else lc.open(cache)
    return {e: builders.read_stamps(opened.read(key, episode=e)) for e in opened.episodes}


def expected_stamps(episodes):
    return {number: episode.stamps for number, episode in enumerate(episodes)}


def contents(cache):
    """Return the bytes of the rows of every key and episode, for comparing two caches."""
    opened = lc.open(cache)
    return {(k, e): opened.read(k, e).tobytes() for k in opened.keys() for e in opened.episodes}  # noqa: SIM118


def gather(samples, batch_size=7, **options):
    """Return all batches of one epoch, concatenated into one array for each field."""
    batches = [
        {name: np.asarray(values).copy() for name, values in batch.items()}
        for batch in samples.batches(batch_size, **options)
    ]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def tree(folder):
    """Return the content of every file under `folder`, by relative path."""
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def edit_json(file, change):
    data = json.loads(file.read_text())
    change(data)
    file.write_text(json.dumps(data))


def edit_parquet(file, change):
    pq.write_table(change(pq.read_table(file)), file)


def largest_shard(cache):
    """Return the largest shard, made writable so that a test can damage it."""
    shard = max(cache.glob("shards/*/*"), key=lambda shard: shard.stat().st_size)
    shard.chmod(0o644)
    return shard


def flip_byte(file, offset):
    file.chmod(0o644)
    content = bytearray(file.read_bytes())
    content[offset] ^= 0x01
    file.write_bytes(content)


def encode_wan(source, cache, wan, **options):
    return lc.encode(source, cache, wan, **{"size": 32, "progress": False} | options)


def export(cache, out, format, **options):
    return lc.export(cache, out, format=format, progress=False, **options)


def posterior(pixels):
    """Act as a VAE whose mean is the block means."""
    mu = blocks(pixels).flatten(1)
    return {"mu": mu, "logvar": -mu / 100}


def first_and_last(images, labels):
    """Act as a belief encoder: return the block means of each sample's first and last image."""
    return torch.stack([blocks(own[[0, -1]]).flatten() for own in images])


def head(beliefs):
    """Act as a head that computes a posterior from the output of `first_and_last`."""
    return {"mean": beliefs[:, :192].sum(1), "logvar": beliefs[:, 192:].mean(1, keepdim=True) - 60}


def logged(log):
    """Return, for each process that ran `AT_SCALE`, its number of loads and the stamps it saw."""
    files = (file.read_text().split() for file in log.parent.glob(f"{log.name}-*"))
    return [(lines.count("load"), [int(n) for n in lines if n != "load"]) for lines in files]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
