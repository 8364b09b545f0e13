"""Commands whose output cannot be written, or cannot be written in the locale."""

import os
import subprocess
import sys

import pytest

import builders
from support import encode

pytestmark = pytest.mark.heavy
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def shell(line, *words, **environment):
    command = ["sh", "-c", f'"$0" -m latentcache {line}', sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("redirection", "message"), [(">/dev/full", "No space left"), (">&-", "stdout is closed")]
)
def test_a_result_that_cannot_be_printed_gives_a_message(redirection, message):
    done = shell(f"--help {redirection}")

    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert line.startswith("error: ") and message in line


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_log_that_cannot_be_written_changes_no_result(redirection):
    done = shell(f"status --no-such-flag --json {redirection}")

    assert done.returncode == 2
    assert done.stdout.startswith('{"error": ')


def test_an_ascii_locale_gives_the_result_or_a_message(tmp_path):
    source = builders.write_lerobot(tmp_path / "größe", builders.episodes(3, task="日本"))
    encode(source, tmp_path / "cache")

    inspected = shell('inspect "$1"', source, **ASCII)
    recorded_path = shell('status "$1"', tmp_path / "cache", **ASCII)

    assert (inspected.returncode, inspected.stderr) == (0, "")
    assert "\\u65e5\\u672c" in inspected.stdout
    assert "Traceback" not in recorded_path.stderr
    assert recorded_path.returncode == 0 or "PYTHONUTF8=1" in recorded_path.stderr
