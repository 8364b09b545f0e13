"""`--workers`: real child processes, some of which die."""

import os
import pickle
import signal
import subprocess
import sys

import pytest
import torch

import builders
import latentcache as lc
from latentcache.pipeline import executors
from latentcache.pipeline.executors import pool, processes
from simulated_cuda import simulate
from support import (
    AT_SCALE,
    MADE,
    blocks,
    contents,
    encode,
    encode_wan,
    expected_stamps,
    logged,
    stamps,
    wait_for,
)

pytestmark = pytest.mark.processes


def test_two_workers_load_once_and_give_one_processs_bytes_each_episode_once(
    source, cache, tmp_path
):
    encode(source, tmp_path / "alone")
    args = {"log": str(log := tmp_path / "log"), "pause": 0.1}

    result = encode(source, cache, AT_SCALE, args=args, workers=2)

    assert contents(cache) == contents(tmp_path / "alone") and result.encoded == 7
    loads, seen = zip(*logged(log), strict=True)
    assert loads == (1, 1) and all(seen)
    assert sorted(seen[0] + seen[1]) == [stamp for episode in MADE for stamp in episode.stamps]


def test_an_episode_that_crashes_its_worker_is_named_and_the_rest_finish(
    source, cache, monkeypatch
):
    monkeypatch.setattr(pool, "_TRIES", 2)
    options = {"args": {"crash_on": 303}, "workers": 2}

    with (
        pytest.warns(lc.LatentCacheWarning, match="workers ended early"),
        pytest.raises(lc.SourceError, match=r"episode 3: its worker died 2 times.*Segmentation"),
    ):
        encode(source, cache, AT_SCALE, **options)

    result = encode(source, cache, AT_SCALE, args=options["args"], episodes="0:3,4:")
    assert (result.encoded, result.reused) == (0, 6)
    assert stamps(cache) == {e: own for e, own in expected_stamps(MADE).items() if e != 3}


def test_a_worker_with_another_encoder_writes_nothing(source, cache, tmp_path):
    args = {"other_in": str(tmp_path / "race"), "pause": 0.3}

    with pytest.raises(lc.MismatchError, match="(?s)has another encoder.*the canary"):
        encode(source, cache, AT_SCALE, args=args, workers=2)

    (tmp_path / "race.first").unlink()
    encode(source, cache, AT_SCALE, args=args, episodes=[0])
    assert lc.open(cache).read("blocks/top", 0).max() == 255


def test_clips_and_texts_go_through_workers(wan, tmp_path, cache):
    source = builders.write_lerobot(tmp_path / "data", builders.episodes(5, 9))
    encode_wan(source, tmp_path / "alone", wan, dtype="float32")

    encode_wan(source, cache, wan, dtype="float32", workers=1)

    ours, alone = lc.open(cache), lc.open(tmp_path / "alone")
    for key in ("wan/top", "wan/task"):
        torch.testing.assert_close(ours.read(key, 1), alone.read(key, 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("words", [[], ["--workers", "2"]], ids=["one process", "workers"])
def test_sigterm_commits_finished_work_and_status_shows_progress(
    words, source, cache, tmp_path, cli
):
    command = ["encode", source, cache, "--encoder", AT_SCALE, "--batch-size", "1"]
    command += ["--arg", f"log={(log := tmp_path / 'log')}", "--arg", "pause=0.15"]
    job = subprocess.Popen(
        [sys.executable, "-m", "latentcache", *command, *words], stderr=subprocess.PIPE
    )
    # Episode 0 is through, and well before the first commit on a timer.
    wait_for(lambda: sum(len(seen) for _, seen in logged(log)) > 10)
    shown = cli("status", cache)

    job.terminate()

    assert job.wait(60) == 143 and b"Finished work is kept" in job.stderr.read()
    assert "Encoding blocks on" in shown.out and "/91 frames" in shown.out
    assert cli(*command, "--dry-run", "--json").json()["reused"] >= 1
    for file in tmp_path.glob("log-*"):
        if (pid := int(file.name[4:])) != os.getpid():
            with pytest.raises(ProcessLookupError):
                os.kill(pid, 0)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_every_visible_gpu_gets_a_worker_by_default(source, cache, monkeypatch):
    """With a stand-in for the cards, and no child started."""
    started = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    monkeypatch.setattr(
        processes, "SubprocessWorker", lambda config, environment: (config, environment)
    )
    monkeypatch.setattr(
        pool,
        "PoolExecutor",
        lambda workers: (
            started.extend(workers) or executors.LocalExecutor(pickle.loads(workers[0][0]))
        ),
    )

    with simulate(gpus=3):
        encode(source, cache, AT_SCALE)
        encode(source, cache, AT_SCALE, device="cpu")

    assert [environment["CUDA_VISIBLE_DEVICES"] for _, environment in started] == ["4", "6", "7"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "workers cannot be 0"),
        ({"workers": 2, "shard": "0/2"}, "Give one"),
        ({"shard": "2/2"}, "I from 0 to N-1"),
        ({"shard": "auto"}, "RANK and WORLD_SIZE"),
        ({"ray": ""}, "HOST:PORT"),
        ({"workers": 2, "encoder": lambda pixels: blocks(pixels)}, "file.py:factory"),
    ],
)
def test_bad_ways_to_share_the_work_are_refused(options, message, source, cache):
    with pytest.raises(lc.UsageError, match=message):
        encode(source, cache, **options)


def test_a_workers_error_is_the_jobs_error(source, cache):
    with pytest.raises(lc.EncoderError, match="unexpected keyword argument 'depth'"):
        encode(source, cache, AT_SCALE, args={"depth": 1}, workers=2)
