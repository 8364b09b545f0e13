"""Small files that declare too much are refused before the memory is asked for."""

import io
import json
import os
import struct
import tracemalloc
import zlib

import h5py
import numpy as np
import pytest
import zarr
from PIL import Image

import builders
import latentcache as lc
from builders import episodes
from latentcache._util import limits
from support import edit_json

BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(25)
)


def sparse(name, size):
    def make(root):
        os.truncate(builders.write_lerobot(root, episodes(2)) / name, size)

    return make


def nested(depth):
    def make(root):
        file = builders.write_lerobot(root, episodes(2)) / "meta/info.json"
        file.write_text(file.read_text()[:-1] + f', "x": {"[" * depth}{"]" * depth}}}')

    return make


def pipe(root):
    (file := builders.write_lerobot(root, episodes(2)) / "meta/episodes.jsonl").unlink()
    os.mkfifo(file)


def long_episode(root):
    builders.write_lerobot(root, episodes(2))
    edit_json(root / "meta/episodes.jsonl", lambda record: record.update(length=10**12))


def hdf5(name, shape, dtype, **options):
    def make(root):
        with h5py.File(builders.write_hdf5(root, episodes(2)), "a") as file:
            file.pop(name, None)
            file.create_dataset(name, shape, dtype, **{"chunks": True} | options)

    return make


def buffer(name, shape, chunks):
    def make(root):
        group = zarr.open_group(builders.write_zarr(root, episodes(2)))
        group.create_array(name, shape=shape, chunks=chunks, dtype="u1", overwrite=True)

    return make


def image(side):
    def make(root):
        Image.new("RGB", (1, 1)).save(content := io.BytesIO(), "PNG")
        png = content.getvalue()
        header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
        root.mkdir()
        (root / "0.png").write_bytes(
            png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
        )

    return make


def wide_video(root):
    builders.write_video(root / "0.avi", np.zeros((1, 16, 16_400, 3), np.uint8), "ffv1")


CASES = {
    "info.json": (sparse("meta/info.json", 10**9), "takes 1 GB, and the limit is 16 MB"),
    "episodes.jsonl": (sparse("meta/episodes.jsonl", 10**10), "10 GB, and the limit is 2 GB"),
    "nesting": (nested(limits.NESTING), "nested more than 64 deep"),
    "deep nesting": (nested(100_000), "nested more than 64 deep"),
    "pipe": (pipe, "not a plain file"),
    "length": (long_episode, "1,000,000,000,000 frames, and the limit is 10,000,000"),
    "hdf5 episodes": (hdf5("ep_len", (10**11,), "i8"), "100,000,000,000 episodes"),
    "hdf5 frames": (hdf5("pixels", (2, 10**5, 10**5, 3), "u1"), "frames are 100000x100000"),
    "hdf5 column": (hdf5("action", (2, 10**10), "f4"), "a column takes 80 GB"),
    "zarr episodes": (buffer("meta/episode_ends", (10**11,), (10**6,)), "100,000,000,000 episodes"),
    "zarr chunk": (buffer("data/state", (2, 4), (10**10, 4)), "a chunk takes 40 GB"),
    "zarr grid": (buffer("data/img", (2, 8000, 8000, 3), (1, 1, 1, 1)), "chunks in a row"),
    "image": (image(11_000), "frames are 11000x11000"),
    "huge image": (image(100_000), "limit of 100,000,000 pixels"),
    "video": (wide_video, "frames are 16x16400"),
}


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("case", CASES)
def test_a_source_past_a_limit_is_refused_in_little_memory(case, tmp_path, cli):
    make, message = CASES[case]
    make(tmp_path / "data")
    cli("inspect", builders.write_lerobot(tmp_path / "warm", episodes(1)))

    tracemalloc.start()
    try:
        result = cli("inspect", tmp_path / "data")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert (result.code, message in result.out + result.err) == (1, True), result
    assert peak < 50e6


def test_nesting_up_to_the_limit_is_read(tmp_path):
    nested(limits.NESTING - 1)(tmp_path / "data")

    assert lc.inspect(tmp_path / "data").ok


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BOMB, "over 200,000 values"),
        (MERGES, "over 200,000 values"),
        ("a: &a [*a]", "nested more than 64"),
        ("a: " + "[" * 5000, "nested more than 64"),
        ("#" * 3_000_000, "the limit is 2 MB"),
    ],
    ids=["aliases", "merges", "cycle", "nesting", "size"],
)
def test_a_set_file_past_a_limit_is_refused(content, message, tmp_path):
    (tmp_path / "set.yaml").write_text(content)

    with pytest.raises(lc.UsageError, match=message):
        lc.build_bundle(tmp_path / "set.yaml", tmp_path / "ship")


def test_references_that_multiply_are_refused(tmp_path):
    config = {"a0": "x"} | {f"a{n + 1}": f"${{a{n}}}" * 8 for n in range(15)}
    (tmp_path / ".hydra").mkdir()
    (tmp_path / ".hydra/config.yaml").write_text(json.dumps(config))
    (tmp_path / "snapshot.pt").touch()
    run = {"path": ".", "build": "${a15}", "encoder": "e", "views": ["top"]}
    (tmp_path / "set.yaml").write_text(json.dumps({"version": 1, "runs": {"a": run}}))

    with pytest.raises(lc.UsageError, match="references come to over"):
        lc.build_bundle(tmp_path / "set.yaml", tmp_path / "ship")
