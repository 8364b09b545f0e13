"""`status` and a repeated `encode` skip the scan only if it could find nothing."""

import shlex
import shutil
from dataclasses import replace

import pytest

import builders
import latentcache as lc
from builders import episode, video_file
from latentcache.maintenance import status as status_module
from latentcache.pipeline import api, publish
from latentcache.pipeline.options import EncodeOptions
from latentcache.pipeline.request import Request
from latentcache.pipeline.update_commands import update_commands
from latentcache.sources import Location
from latentcache.sources.lerobot import dataset as lerobot
from latentcache.store.directory import CacheDir
from latentcache.store.snapshot import Snapshot
from support import DATA, blocks, encode, first_and_last, stamps


def test_a_plugin_whose_selector_changes_is_encoded_again(dataset, cache, monkeypatch):
    shown = {0: 0, 1: 1, 2: 2, 3: 3}
    other = episode(9, 6)
    builders.write_video(video_file(dataset, 4), other.frames)

    class Takes(lerobot.LeRobotSource):
        """A source in which a setting outside the dataset chooses each episode's video."""

        def locate(self, episode, camera):
            return Location(super().locate(episode, camera).files, [camera, shown[episode.number]])

        def find_frames(self, episode, camera):
            return self._reader.video(camera, video_file(dataset, shown[episode.number])), 0

    monkeypatch.setattr(lerobot, "LeRobotSource", Takes)
    encode(dataset, cache)
    assert lc.status(cache).ok

    shown[2] = 4

    assert "differs in episode 2" in lc.status(cache).problems[0]
    assert encode(dataset, cache).encoded == 1
    assert stamps(cache)[2] == other.stamps


@pytest.mark.parametrize("records_inputs", [True, False], ids=["now", "latentcache 0.1"])
@pytest.mark.parametrize("fault", ["missing", "undecodable"])
def test_a_repaired_episode_is_noticed(dataset, cache, monkeypatch, fault, records_inputs):
    video, frames = video_file(dataset, 2), lerobot.LeRobotSource.frames
    original, skipped = video.read_bytes(), publish._skipped

    def failing(source, episode, camera):
        if episode.number == 2 and video.read_bytes() == original:
            raise ValueError("invalid data")
        return frames(source, episode, camera)

    def without_inputs(plan):
        return [{k: v for k, v in skip.items() if k != "inputs"} for skip in skipped(plan)]

    monkeypatch.setattr(lerobot.LeRobotSource, "frames", failing)
    monkeypatch.setattr(publish, "_skipped", skipped if records_inputs else without_inputs)
    if fault == "missing":
        video.unlink()
    with pytest.warns(lc.LatentCacheWarning, match="Skipping"):
        encode(dataset, cache, skip_bad=True)
    video_file(dataset, 0).touch()
    assert lc.status(cache).commands == []

    builders.write_video(video, episode(9, 6).frames)
    encode(dataset, cache, episodes=[0])  # A job that does not try it must not hide the repair.

    status = lc.status(cache)
    assert "The source can now give episode 2, which --skip-bad left out." in status.notes
    assert status.ok and status.commands
    assert encode(dataset, cache).encoded == 1
    assert lc.status(cache).ok


def test_a_label_files_images_are_watched_without_a_scan(tmp_path, cache, monkeypatch):
    labels = builders.write_labels(tmp_path / "labels.json", builders.samples(4))
    (tmp_path / "images/4.png").rename(tmp_path / "found.png")
    with pytest.warns(lc.LatentCacheWarning, match="Skipping"):
        encode(labels, cache, first_and_last, skip_bad=True)

    with monkeypatch.context() as patch:
        patch.delattr(status_module, "reopen")
        assert lc.status(cache).ok
    (tmp_path / "found.png").rename(tmp_path / "images/4.png")
    shutil.copy(tmp_path / "images/1.png", tmp_path / "images/0.png")

    status = lc.status(cache)
    assert "differs in sample 0" in status.problems[0]
    assert "can now give sample 3" in status.notes[-1]


def test_an_edited_helper_of_the_encoder_is_named(dataset, cache, factory, tmp_path):
    encode(dataset, cache, factory)
    (tmp_path / "code/helper.py").write_text("WHITE = 255  # Full intensity.\n")

    status = lc.status(cache)

    assert status.ok and "has been edited (helper.py)" in status.unchecked[0]


def test_a_cache_of_a_training_run_names_that_command(dataset, cache):
    request = Request.parse(blocks, EncodeOptions(episodes="0:3", progress=False))
    request = replace(request, spec=replace(request.spec, command="lerobot-train"))
    folder = CacheDir(cache)
    api.make_build(dataset, folder, request, api.locate(dataset, folder, request)).run()
    builders.write_video(video_file(dataset, 2), episode(9, 6).frames)

    status = lc.status(cache)

    assert status.commands[0].startswith(f"latentcache lerobot-train --cache {cache}  # with")
    words = " ".join([*status.notes, *status.unchecked, *status.problems])
    assert not any(wrong in words for wrong in ("Python object", "encode ", "--episodes"))


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["episodes", "samples", "imported"])
def test_the_commands_give_the_recipes_of_released_caches(name, tmp_path, cli):
    root = shutil.copytree(DATA / "release-1", tmp_path / "release")
    folder = CacheDir(root / "caches" / name)
    manifest = folder.published()
    source = (folder.path / manifest.source["relative"]).resolve()

    commands = update_commands(Snapshot(folder, manifest), source, stale=manifest.encoders)

    assert len(commands) == max(1, len(manifest.encoders))
    for command in commands:
        done = cli(*shlex.split(command)[1:], "--json")
        assert (done.code, done.json().get("new_bytes")) == (0, 0), (command, done.out)
