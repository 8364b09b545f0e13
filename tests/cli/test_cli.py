import re
import subprocess
import sys
from pathlib import Path

import pytest

import builders
import latentcache as lc
from builders import TOP, episode, episodes
from support import encode, flip_byte, largest_shard


def test_encode_prints_one_json_object_whatever_the_encoder_prints(cli, dataset, cache, factory):
    file = Path(factory.rpartition(":")[0])
    file.write_text(file.read_text() + "print('hello')\n")
    builders.video_file(dataset, 3).unlink()

    done = cli("encode", dataset, cache, "--encoder", factory, "--skip-bad", "--json")

    result = done.json()
    assert (done.code, result["encoded"], result["reused"], result["published"]) == (0, 3, 0, True)
    assert [skip["episode"] for skip in result["skipped"]] == [3]
    assert "missing" in result["skipped"][0]["reason"]
    assert "hello" in done.err and "warning: Skipping" in done.err


def test_a_cache_from_first_command_to_last(cli, dataset, cache, factory):
    command = "encode", dataset, cache, "--encoder", factory, "--as", "b", "--arg", "cells=2"

    assert "episodes 0-3: new\nDisk: " in cli(*command, "--dry-run").out
    assert "Encoded 4 episodes (26 frames" in cli(*command).out
    assert "Nothing new to publish" in cli(*command).out
    assert f"b/{TOP}  float16 [2, 2, 3]" in cli("status", cache).out
    assert "All is well" in cli("verify", cache, "--reencode", 1, "--trust-code").out
    assert cli("drop", cache, "b", "--json").json() == {"dropped": [f"b/{TOP}"]}
    assert "Versions removed: none" in cli("gc", cache).out
    assert cli("gc", cache, "--keep", "0s", "--json").json()["versions"] == [1]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("change", "line"),
    [
        (lambda made: made.append(episode(5)), "has gained episode 3"),
        (lambda made: made.pop(), "no longer has episode 2"),
        (lambda made: made.reverse(), "episodes 0, 2: the episode's number changed"),
        (lambda made: made[1].frames.fill(9), "episode 1: pixels changed"),
        (lambda made: made[1].action.fill(9), "episode 1: action changed"),
        (lambda made: setattr(made[0], "task", "pull"), "episode 0: the task text changed"),
    ],
)
def test_status_says_what_changed(change, line, cli, tmp_path, cache):
    made, source = episodes(4, 5, 6), tmp_path / "data.h5"
    encode(builders.write_hdf5(source, made), cache)
    builders.write_hdf5(source, made)
    assert cli("status", cache).code == 0
    change(made)
    builders.write_hdf5(source, made)

    report = cli("status", cache)

    assert report.code == 1 and line in report.out


def test_a_failed_check_exits_1(cli, dataset, cache):
    encode(dataset, cache)
    flip_byte(largest_shard(cache), 5000)

    checked = cli("verify", cache, "--json")

    assert (checked.code, checked.json()["ok"]) == (1, False)


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--frobnicate"], 2, "frobnicate"),
        (["--size", "big"], 2, "240x320"),
        (["--dtype", "int8"], 2, "float16"),
        (["--batch-size", "0"], 2, "1 or more"),
        (["--pool", "cls"], 2, "does not apply to your own encoder"),
        (["--arg", "cells"], 2, "KEY=VALUE"),
        (["--as", "../x"], 2, "cannot be named"),
        (["--device", "cuda:99"], 2, "not available"),
        (["--cameras", "side"], 1, TOP),
        (["--arg", "cells=many"], 1, "encoder.py:5"),
    ],
)
def test_bad_input_gets_a_message_and_no_cache(words, code, message, cli, dataset, cache, factory):
    refused = cli("encode", dataset, cache, "--encoder", factory, *words)

    assert refused.code == code
    assert refused.err.startswith("error: ") and message in refused.err
    assert not cache.exists()


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        ("absent.py:make", "no file"),
        ("{file}:absent", "name one of: blocks"),
        ("{file}", "file.py:factory"),
        ("no_such_module:make", "ModuleNotFoundError"),
        ("~nobody/" + "x" * 5000 + ".py:make", "no file"),
        ("./no/such/folder", "Hugging Face name or folder"),
    ],
)
def test_an_encoder_that_is_not_there_is_explained(encoder, message, cli, dataset, cache, factory):
    encoder = encoder.format(file=factory.rpartition(":")[0])

    refused = cli("encode", dataset, cache, "--encoder", encoder)

    assert refused.code == 1 and message in refused.err


def test_names_from_a_dataset_cannot_drive_the_terminal(cli, tmp_path, cache, factory):
    source = builders.write_hdf5(tmp_path / "d.h5", episodes(3), cameras=["[red]\x1b[2Jcam"])

    shown = cli("encode", source, cache, "--encoder", factory).out + cli("status", cache).out

    assert "\x1b" not in shown and shown.count(r"[red]\x1b[2Jcam") == 2


@pytest.mark.heavy
def test_quick_commands_import_nothing_heavy(dataset, cache, factory):
    encode(dataset, cache, factory)
    script = (
        "import sys, latentcache as lc; from latentcache.cli import run\n"
        "assert run(['--help']) == run(['status', sys.argv[1]]) == 0\n"
        "train, _ = lc.open(sys.argv[1]).split([0]); train.read('blocks/top', 1)\n"
        "assert len(train.samples({'a': lc.Window('action', normalize='zscore')})) == 21\n"
        "assert not {'torch', 'transformers', 'av', 'pyarrow', 'h5py'} & sys.modules.keys()"
    )

    subprocess.run([sys.executable, "-c", script, cache], check=True)


def test_every_public_name_exists():
    assert all(getattr(lc, name).__name__ == name for name in lc.__all__)


@pytest.mark.parametrize("before", [True, False])
def test_verbose_shows_the_log_for_that_command_only(before, dataset, cache, factory, cli):
    words = ["encode", dataset, cache, "--encoder", factory, "--json"]

    verbose = cli("-v", *words) if before else cli(*words, "--verbose")
    quiet = cli(*words, "--replace", "--size", "16")

    assert verbose.json()["encoded"] == quiet.json()["encoded"] == 4
    assert re.search(r"^\[ *[\d.]+ s\] .*version 1", verbose.err, re.MULTILINE)
    assert quiet.err == ""
