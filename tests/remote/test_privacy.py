"""A push holds nothing of the machine that made it, and is still the same cache."""

import getpass
import json
import shutil
import socket

import pytest

import builders
import latentcache as lc
from latentcache._util.private_text import without_addresses
from latentcache.remote import privacy
from latentcache.remote.contents import Contents
from latentcache.store.directory import CacheDir
from strangers import forge, received
from support import contents, encode, first_and_last, tree

TOKEN = "hf_" + "aB3" * 12


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The home folder of the user `mkeller` on the host `gpu7.lab.example`."""
    monkeypatch.setattr(getpass, "getuser", lambda: "mkeller")
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu7.lab.example")
    monkeypatch.setenv("LAB_API_KEY", "correct-horse-battery")
    (folder := tmp_path / "home" / "mkeller" / "my work (old)").mkdir(parents=True)
    return folder


def read(cache):
    folder = CacheDir(cache)
    return Contents.read(folder, folder.published())


def leaks(cache, *words):
    files = tree(cache).items()
    return {(name, word) for name, content in files for word in words if word.encode() in content}


@pytest.mark.filterwarnings("ignore:Skipping 1 bad episode")
def test_a_push_names_no_path_user_host_or_secret_and_nothing_is_encoded_again(
    home, factory, tmp_path
):
    dataset = builders.write_lerobot(home / "mkeller_pick", builders.episodes(5, 8, 6))
    builders.video_file(dataset, 1).write_bytes(b"no video")
    (weights := home / "weights.pt").write_bytes(b"weights")
    args = {
        "cells": 4,
        "ckpt": str(weights),
        "both": [str(weights), 3],
        "scratch": str(home / "absent"),
        "token": "an-unusual-secret",
        "login": {"headers": [{"password": "hunter2"}], "as": "mkeller"},
        "note": f"use {TOKEN}",
        "other": "correct-horse-battery",
        "url": "https://me:swordfish@files.lab.example/w.pt",
        "server": "gpu7:8000",
        "by_path": {str(home): 1},
    }
    encode(dataset, cache := home / "cache", factory, args=args, skip_bad=True)
    pulled = received(cache, tmp_path / "pulled")

    private = "mkeller", "gpu7", "my work", "(old)", str(tmp_path), tmp_path.name, TOKEN, "../"
    secrets = "unusual", "hunter2", "horse", "swordfish", "lab.example", "runtimes"
    assert {word for _, word in leaks(cache, *private, *secrets)} == {*private, *secrets}
    assert not leaks(tmp_path / "pulled-store", *private, *secrets)
    assert contents(pulled) == contents(cache)

    copy = shutil.copytree(dataset, tmp_path / "copy")
    mine = shutil.copy(weights, tmp_path / "mine.pt")
    own = {"cells": 4, "ckpt": mine, "both": [mine, 3], "token": "another", "scratch": "/x/y"}
    with pytest.raises(lc.MismatchError, match=r"args\.cells: 4 -> 2"):
        encode(copy, pulled, factory, args=own | {"cells": 2}, skip_bad=True)
    with pytest.raises(lc.MismatchError, match=r"args\.ckpt"):
        encode(copy, pulled, factory, args=own | {"ckpt": __file__}, skip_bad=True)
    result = encode(copy, pulled, factory, args=own, skip_bad=True)
    assert (result.encoded, result.reused) == (0, 2)
    assert read(pulled).manifest.streams == read(cache).manifest.streams


def test_an_argument_that_was_withheld_cannot_change_rows_unnoticed(dataset, cache, tmp_path):
    (code := tmp_path / "code.py").write_text(
        "def load(auth):\n"
        "    # The canary's batch is smaller than any episode, so only real frames show this.\n"
        "    return lambda x: x.mean((2, 3)) + (len(auth) if len(x) > 4 else 0)\n"
    )
    encode(dataset, cache, f"{code}:load", args={"auth": "a"})
    pulled = received(cache, tmp_path / "pulled")

    with pytest.raises(lc.MismatchError, match="differs from its stored rows"):
        encode(dataset, pulled, f"{code}:load", args={"auth": "longer"})


def test_the_paths_in_labels_are_withheld_and_the_source_is_still_current(home, tmp_path):
    file = builders.write_labels(home / "train.json", builders.samples(3))
    samples = json.loads(file.read_text())
    for sample in samples:
        sample["images"] = [str(home / image) for image in sample["images"]]
        sample["metadata"] |= {"log": str(home / "run.log"), "unit": "m/s", "mood": "/s"}
    file.write_text(json.dumps(samples))
    encode(file, cache := home / "cache", first_and_last, source_args={"root": str(home)})
    pulled = received(cache, tmp_path / "pulled")

    assert not leaks(tmp_path / "pulled-store", "mkeller", "my work")
    expected = {"goal": "lift it", "tta": 0.5, "log": "<withheld>/run.log"}
    assert lc.open(pulled).labels(1) == expected | {"unit": "m/s", "mood": "/s"}
    with pytest.warns(lc.LatentCacheWarning, match="without the pulled cache's root"):
        assert lc.status(pulled, source=file, progress=False).ok
    assert encode(file, pulled, first_and_last, source_args={"root": str(home)}).encoded == 0


def test_scrubbing_twice_changes_nothing_even_for_another_user(
    dataset, cache, factory, monkeypatch
):
    encode(dataset, cache, factory, args={"mode": "dataset", "out": "/no/such"})
    once = privacy.scrub(read(cache))
    monkeypatch.setattr(getpass, "getuser", lambda: "dataset")

    assert privacy.scrub(once) == once
    assert once.manifest.encoders["blocks"].recipe["args"] == {
        "mode": "dataset",
        "out": "<withheld>",
    }


def test_the_paths_in_a_models_config_are_withheld_but_not_its_tokens(dataset, cache, home):
    encode(dataset, cache)
    config = {"text": {"_name_or_path": "runs/7", "eos_token": "</s>"}, "file": "~/w.pt", "n": 3}
    forge(cache, lambda data: data["encoders"]["blocks"]["recipe"].update(config=config))

    assert privacy.scrub(read(cache)).manifest.encoders["blocks"].recipe["config"] == {
        "text": {"_name_or_path": "<withheld>", "eos_token": "</s>"},
        "file": "<withheld>",
        "n": 3,
    }


@pytest.mark.parametrize("task", ["see {cache}/notes", f"use {TOKEN}", "correct-horse-battery"])
def test_a_task_with_a_local_path_or_a_secret_stops_the_push(home, cache, task):
    episodes = builders.episodes(5, task=task.format(cache=cache))
    encode(builders.write_lerobot(home / "data", episodes), cache)

    with pytest.raises(lc.CacheError, match="cannot be pushed") as raised:
        received(cache, home / "pulled")
    assert not (home / "pulled-store").exists()
    assert TOKEN not in str(raised.value)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("it has 3 frames for 4 rows, at 2 m/s and/or 1/2", None),
        ("a file is missing (videos/top/1.mp4)", None),
        ("cannot open '/data/Jo Smith/a (1)/b.mp4': no", "cannot open '<withheld>/b.mp4': no"),
        ("missing (../../home/jo/b.png)", "missing (<withheld>/b.png)"),
        (r"C:\Users\jo\b.mp4 is short", "<withheld>/b.mp4 is short"),
        (r"\\nas\jo\b.mp4", "<withheld>/b.mp4"),
        ("in /home/jo, twice", "in <withheld>/, twice"),
        ("file:/home/jo/b.mp4", "file:<withheld>/b.mp4"),
        ("~jo/b.mp4", "<withheld>/b.mp4"),
        ("https://jo:pw@nas.lab/a/b.mp4?sig=a/b failed", "<withheld>/b.mp4 failed"),
        ("no answer from http://nas.lab:80", "no answer from <withheld>/"),
        ("from jo@nas.lab:data/b.mp4", "from <withheld>/b.mp4"),
    ],
)
def test_paths_and_urls_in_a_message_are_cut_to_their_last_component(written, expected):
    assert without_addresses(written) == (expected or written)
    assert without_addresses(expected or written) == (expected or written)
