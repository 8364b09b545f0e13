"""An export over an earlier one."""

import signal
import subprocess
import sys

import pytest

import latentcache as lc
from latentcache.bundle import check
from latentcache.bundle.save import staging
from support import tree


@pytest.mark.parametrize("exchanges", [True, False], ids=["in one step", "in two"])
def test_a_failed_export_leaves_the_previous_one_and_a_good_one_replaces_it(
    exchanges, lab, monkeypatch
):
    if not exchanges:
        monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    lab.prepare()
    lab.save()
    before = tree(lab.out)

    with monkeypatch.context() as failing, pytest.raises(lc.BundleError, match="Nothing was exp"):
        failing.setattr(check, "try_in_fresh_process", lambda *_: {"policy": {"problem": "no"}})
        lab.save(exec_n=2)
    assert tree(lab.out) == before

    lab.save(exec_n=2)
    assert lab.load().card["exec_n"] == 2
    assert {path.name for path in lab.root.glob(".ship*")} <= {".ship.lock"}


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_killed_export_leaves_a_whole_bundle(renames, lab):
    """Where two folders cannot change places at once, a kill can come between two renames."""
    lab.prepare()
    lab.save()
    before, new = tree(lab.out), lab.root / "new"
    lab.save(out=new, exec_n=2)
    program = f"""
import os, pathlib, shutil, sys
from latentcache.bundle.save import staging

staging._exchange, left, rename = lambda *_: False, [{renames}], pathlib.Path.rename
def counted(*places):
    left[0] -= 1
    return os.kill(os.getpid(), 9) if left[0] < 0 else rename(*places)
pathlib.Path.rename = counted
with staging.staged(pathlib.Path(sys.argv[1])) as (folder, _):
    shutil.copytree(sys.argv[2], folder, dirs_exist_ok=True)
"""

    assert subprocess.call([sys.executable, "-c", program, lab.out, new]) == -signal.SIGKILL

    if renames == 1:
        with pytest.raises(lc.BundleError, match="cut off. Rename .*.ship.previous"):
            lab.load()
    with pytest.raises(lc.UsageError):
        lab.save(exec_n=9)
    assert tree(lab.out) == (tree(new) if renames == 2 else before)
    assert {path.name for path in lab.root.glob(".ship*")} <= {".ship.lock"}


@pytest.mark.parametrize("name", ["trials.csv", "policy/card.yaml", "SHA256SUMS"])
def test_no_file_of_the_users_is_lost_to_an_export(name, lab):
    lab.prepare()
    with pytest.raises(lc.BundleError, match="is no bundle"):
        lab.save(out=lab.repo)
    lab.save()
    (lab.out / name).write_text("9 of 10")

    with pytest.warns(lc.LatentCacheWarning, match=f"{name}, so it is kept as"):
        lab.save()

    assert [file.read_text() for file in lab.root.glob(f"ship-*/{name}")] == ["9 of 10"]
    assert lc.check_bundle(lab.out).ok
