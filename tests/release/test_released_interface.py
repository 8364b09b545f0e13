"""Programs and shell scripts that were written against version 0.1.0 keep working.

A failure here means that a change breaks them. Correct the change, not the test or its data.
"""

import json
import subprocess
import sys
from importlib.metadata import entry_points

import pytest
import released_files as released
import released_interface as interface

import latentcache as lc
from latentcache.cli import main

SIGNALLING_ENCODER = """
import os
import time


def load(signal):
    def encode(pixels):
        if len(pixels) == 7:  # Only the batches of real frames have this size.
            os.kill(os.getpid(), signal)
            time.sleep(30)
        return pixels.mean((2, 3))

    return encode
"""


@pytest.mark.parametrize("part", interface.PARTS)
def test_nothing_that_was_released_is_gone_or_changed(part, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    now = interface.PARTS[part]()

    assert interface.breaks(released.stored("interface.json")[part], now) == []


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (lambda path, size=1, *, fit="pad": None, None),
        (lambda path, size=1, flip=None, *, fit="pad", pool=None: None, None),
        (lambda path=".", size=1, fit="pad": None, None),
        (lambda path, size=1: None, "f: fit is gone"),
        (lambda path, size=2, *, fit="pad": None, "now has ['position 1', 'by name', 'default 2']"),
        (lambda path, flip=None, size=1, *, fit="pad": None, "f: size had ['position 1']"),
        (lambda path, *, size=1, fit="pad": None, "f: size had ['position 1']"),
        (lambda path, /, size=1, *, fit="pad": None, "f: path had ['by name']"),
        (lambda path, size=1, *, fit="pad", pool: None, "f: pool is now required"),
    ],
)
def test_the_comparison_allows_additions_to_a_function_and_nothing_else(later, expected):
    old = interface.describe_function("f", lambda path, size=1, *, fit="pad": None)

    found = interface.breaks(old, interface.describe_function("f", later))

    assert [expected in line for line in found] == ([True] if expected else [])


def test_the_comparison_allows_a_new_nested_key_and_reports_a_lost_one():
    old, more, less = (
        interface.describe_value("result", {"skipped": [record]}, {})
        for record in ({"episode": 1}, {"episode": 2, "reason": "short"}, {"number": 1})
    )

    assert interface.breaks(old, more) == []
    assert interface.breaks(old, less) == ["result['skipped'][]['episode'] is gone"]


def test_the_installed_command_prints_its_version_and_its_help():
    [script] = set(entry_points(group="console_scripts", name="latentcache"))

    version, usage = released.run("--version"), released.run("encode", "-h")

    assert script.load() is main
    assert (version.code, version.out.strip()) == (0, lc.__version__)
    assert usage.code == 0 and "--encoder" in usage.out


@pytest.mark.parametrize(("signal", "status"), [(2, 130), (15, 143)])
def test_a_signal_ends_a_build_with_its_own_exit_status(signal, status, tmp_path):
    (tmp_path / "signalling.py").write_text(SIGNALLING_ENCODER)
    words = ["encode", released.RELEASE / "datasets/episodes", "cache", "--batch-size", "7"]
    words += ["--encoder", "signalling.py:load", "--arg", f"signal={signal}", "--device", "cpu"]

    done = subprocess.run(
        [sys.executable, "-m", "latentcache", *words, "--json"], cwd=tmp_path, capture_output=True
    )

    assert done.returncode == status, done.stderr
    assert "error" in json.loads(done.stdout)


@pytest.mark.slow
def test_the_demo_prints_the_released_keys(tmp_path):
    done = released.run("demo", tmp_path, "--json")

    assert done.code == 0, done.err
    assert json.loads(done.out).keys() >= {
        *("trials", "successes", "random_successes"),
        *("cached_rate", "live_rate", "speedup", "bundle", "picture"),
    }
