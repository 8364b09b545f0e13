"""Ray, with real nodes on 127.0.0.1. Each scenario runs in a process that has no other network."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import builders
import clusters
import latentcache as lc
from support import AT_SCALE, MADE, contents, encode, logged

pytestmark = pytest.mark.processes

TESTS = Path(__file__).parents[1]


def run_isolated(*words):
    command = clusters.isolated(sys.executable, *words)
    environment = os.environ | {"PYTHONPATH": str(TESTS)}
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=200
    ).stdout


def encode_on_two_nodes(root):
    from latentcache.pipeline.executors import ray_actors

    (code := root / "code").mkdir()
    shutil.copy(AT_SCALE.rpartition(":")[0], code / "helper.py")
    (code / "encoder.py").write_text("from helper import blocks\n")

    def connect(*args, original=ray_actors.connect):
        workers = original(*args)
        shutil.rmtree(code)  # The nodes do not have it.
        return workers

    with clusters.cluster(1, 1) as nodes, mock.patch.object(ray_actors, "connect", connect):
        args = {"log": str(root / "log"), "pause": 0.15}
        encode(
            root / "data.h5",
            root / "cache",
            f"{code}/encoder.py:blocks",
            args=args,
            ray=nodes.address,
        )


def test_two_nodes_get_the_encoders_files_and_give_one_processs_bytes(tmp_path, cache):
    encode(builders.write_hdf5(tmp_path / "data.h5", MADE), tmp_path / "alone")

    run_isolated(__file__, tmp_path)

    assert contents(cache) == contents(tmp_path / "alone")
    loads, seen = zip(*logged(tmp_path / "log"), strict=True)
    assert loads == (1, 1) and all(seen)
    assert sorted(seen[0] + seen[1]) == [stamp for episode in MADE for stamp in episode.stamps]


def test_the_command_starts_a_local_ray(dataset, cache, factory, tmp_path):
    encode(dataset, tmp_path / "alone")

    out = run_isolated(
        "-m", "latentcache", "encode", dataset, cache, "--encoder", factory, "--ray", "local"
    )

    assert out.startswith("Encoded 4 episodes") and contents(cache) == contents(tmp_path / "alone")


def test_a_short_soak_meets_every_fault():
    lines = run_isolated(TESTS / "soak.py", 8).splitlines()

    counts = dict(line.strip("| ").split(" | ") for line in lines if line.startswith("|"))
    assert counts.keys() >= {"kill", "full disk", "truncated part", "two publishers"}
    assert counts.keys() >= {"a shard run twice at once", "killed Ray node", "killed Ray worker"}
    assert int(counts["rows that the reader checked"].replace(",", "")) > 1000


def test_without_ray_the_install_command_is_printed(dataset, cache, factory, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "latentcache.pipeline.executors.ray_actors", raising=False)

    with pytest.raises(lc.UsageError, match=r"pip install '\.\[ray\]'"):
        encode(dataset, cache, factory, ray="local")


if __name__ == "__main__":
    encode_on_two_nodes(Path(sys.argv[1]))
