"""Real processes, killed or starved of disk at every step of a build."""

import itertools
import os
import random
import resource
import shlex
import shutil
import signal
import time
from types import SimpleNamespace

import pytest

import builders
import latentcache as lc
from builders import episode, episodes
from faults import PROCESSES, REFUSED, build, build_until_step, exit_code, start
from latentcache.pipeline.worker import writer
from support import blocks, contents, encode, expected_stamps, stamps, wait_for

pytestmark = pytest.mark.processes


def slow_blocks(pixels):
    time.sleep(0.004 * len(pixels))
    return blocks(pixels)


def announced_build(source, cache, began, options):
    def encoder(pixels):
        began.set()
        return slow_blocks(pixels)

    build(source, cache, encoder, batch_size=4, **options)


def started_build(source, cache, **options):
    began = PROCESSES.Event()
    process = start(announced_build, source, cache, began, options)
    assert began.wait(120)
    return process


@pytest.mark.parametrize("fault", ["kill", "full disk"])
@pytest.mark.parametrize("first_build", [True, False])
def test_a_fault_at_any_step_leaves_a_whole_version_or_none(first_build, fault, tmp_path):
    source, made, old = tmp_path / "data.h5", episodes(5, 4), None
    if not first_build:
        encode(builders.write_hdf5(source, made), tmp_path / "before")
        old = contents(tmp_path / "before")
    encode(builders.write_hdf5(source, [made[0], episode(7), episode(8)]), tmp_path / "clean")
    new = contents(tmp_path / "clean")

    for step in itertools.count():
        cache = tmp_path / f"cache{step}"
        if old:
            shutil.copytree(tmp_path / "before", cache)
        code = exit_code(start(build_until_step, source, cache, step, fault))
        if code == 0:
            break
        assert code == (-signal.SIGKILL if fault == "kill" else REFUSED)
        try:
            assert contents(cache) in (old, new)
        except lc.CacheError as error:
            assert first_build and ("unfinished" in str(error) or "no cache" in str(error))
        encode(source, cache)
        assert contents(cache) == new
        assert lc.verify(cache).ok and lc.status(cache).ok
    assert step > 20


def test_kills_at_random_moments_add_up_to_a_clean_run(tmp_path, cache):
    source = builders.write_lerobot(tmp_path / "data", episodes(*[10] * 30), "v3.0")
    encode(source, tmp_path / "clean")
    moments, reused = random.Random(0), []

    for _ in range(6):
        process = started_build(source, cache)
        wait_for(lambda: encode(source, cache, dry_run=True).reused)
        time.sleep(moments.uniform(0, 0.4))
        process.kill()
        exit_code(process)
        reused.append(encode(source, cache, dry_run=True).reused)
    encode(source, cache)

    assert reused == sorted(reused) and reused[-1] > 0
    assert contents(cache) == contents(tmp_path / "clean")


def test_ctrl_c_keeps_finished_work_and_the_printed_command_finishes(tmp_path, cli, factory):
    made, cache = episodes(*[10] * 60), tmp_path / "my cache; $HOME"
    source = builders.write_hdf5(tmp_path / "data.h5", made)
    calls = itertools.count()
    with pytest.MonkeyPatch.context() as patch:
        original = writer.RowWriter.write

        def interrupting(self, task, *rows):
            if "blocks" in task.name and next(calls) == 12:
                os.kill(os.getpid(), signal.SIGINT)
            original(self, task, *rows)

        patch.setattr(writer.RowWriter, "write", interrupting)
        words = "--encoder", factory, "--arg", "cells=8", "--arg", 'tag="1"', "--size", "32x48"
        assert cli("encode", source, cache, *words, "--batch-size", 10).code == 130

    with pytest.raises(lc.CacheError, match="unfinished") as error:
        lc.open(cache)
    assert cli("status", cache).code == 1
    program, *command = shlex.split(str(error.value).splitlines()[-1])
    finished = cli(*command, "--json").json()

    assert program == "latentcache"
    assert finished["published"] and 0 < finished["reused"] < 60
    assert stamps(cache, "blocks/pixels") == expected_stamps(made)
    assert cli("status", cache).code == 0


def build_with_small_files(source, cache):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    build(source, cache)


def test_a_write_that_the_system_cuts_short_loses_nothing(tmp_path, cache):
    source = tmp_path / "data.h5"
    encode(builders.write_hdf5(source, episodes(5)), cache)
    builders.write_hdf5(source, episodes(5, 99))

    assert exit_code(start(build_with_small_files, source, cache)) == REFUSED

    assert stamps(cache, "blocks/pixels") == expected_stamps(episodes(5))
    assert not list(cache.rglob("*.tmp"))
    assert encode(source, cache).encoded == 1


def test_too_little_disk_is_refused_beforehand(dataset, cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5000))

    with pytest.raises(lc.CacheError, match="needs .* and 5 kB is free"):
        encode(dataset, cache)

    assert not cache.exists()


@pytest.mark.parametrize("names", [("a", "b"), ("a", "a")])
def test_two_jobs_at_once_both_land(names, tmp_path, cache):
    made = episodes(*[10] * 12)
    source = builders.write_hdf5(tmp_path / "data.h5", made)

    jobs = [started_build(source, cache, name=name) for name in names]

    assert [exit_code(job) for job in jobs] == [0, 0]
    for name in names:
        assert stamps(cache, f"{name}/pixels") == expected_stamps(made)
    assert lc.verify(cache).ok


def test_gc_and_drop_leave_a_running_job_alone(tmp_path, cache):
    source = builders.write_hdf5(tmp_path / "data.h5", episodes(*[20] * 100))
    job = started_build(source, cache)
    wait_for(lambda: any(cache.glob("parts/*/*.safetensors")))
    os.kill(job.pid, signal.SIGSTOP)
    try:
        assert lc.gc(cache, keep=0).files == 0
        assert "is running" in lc.status(cache).problems[0]
        with pytest.raises(lc.CacheError, match="being encoded"):
            lc.drop(cache, "blocks")
    finally:
        job.kill()
        exit_code(job)

    assert lc.gc(cache, keep=0).files > 0
    assert not any(cache.glob("parts/*"))


def build_and_sample_with_few_files(source, cache):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    encode(source, cache)
    samples = lc.open(cache).samples({"z": lc.Window("blocks/top"), "a": lc.Window("action")})
    assert sum(len(batch["z"]) for batch in samples.batches(64)) == 200 * 2


def test_open_files_do_not_grow_with_the_episodes(tmp_path, cache):
    source = builders.write_lerobot(tmp_path / "data", episodes(*[2] * 200))

    assert exit_code(start(build_and_sample_with_few_files, source, cache)) == 0
