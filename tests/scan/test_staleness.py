"""`samples` and `status` notice a changed source or encoder, and name the command that updates."""

import os
import shlex
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest

import builders
import latentcache as lc
from builders import TOP, WRIST, episode, episodes, video_file
from latentcache.scan import encoder_files, quick_diff, source_state
from latentcache.sources.lerobot.dataset import LeRobotSource
from support import encode, expected_stamps, first_and_last, head, stamps, tree


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    """Keep a busy machine from cutting the check short."""
    monkeypatch.setattr(quick_diff, "_SECONDS_FOR_TIMESTAMPS", 600)
    monkeypatch.setattr(quick_diff, "_SECONDS_FOR_SCANNING", 600)


@pytest.fixture(params=["with notes", "without notes"])
def filled(request, dataset, cache, factory):
    """A cache of `dataset`. Those of latentcache 0.1 have none of the notes that the check uses."""
    encode(dataset, cache, factory, size=16)
    if request.param == "without notes":
        shutil.rmtree(cache / "notes")
    return cache


def warning(cache):
    """Return what `samples` warns of, or the empty text."""
    opened = cache if isinstance(cache, lc.Cache) else lc.open(cache)
    key = next(key for key in opened.keys() if "/" not in key)  # noqa: SIM118
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", lc.LatentCacheWarning)
        opened.samples({"column": lc.Window(key)})
    return "\n".join(str(each.message) for each in caught)


def follow_advice(cli, message):
    for line in message.partition("run:\n")[2].splitlines():
        done = cli(*shlex.split(line)[1:])
        assert done.code == 0, done.err


def replace_video(dataset, number, length):
    other = episode(9, length)
    builders.write_video(video_file(dataset, number), other.frames)
    return other


def test_a_replaced_video_is_named_with_the_command_that_encodes_it(filled, dataset, cli):
    assert warning(filled) == ""
    other = replace_video(dataset, 2, 6)

    message = warning(filled)

    assert "differs in episode 2: observation.images.top changed" in message
    assert lc.status(filled).commands == [message.splitlines()[-1].strip()]
    follow_advice(cli, message)
    assert stamps(filled)[2] == other.stamps
    assert warning(filled) == ""


def test_files_are_examined_once_for_each_opened_cache(filled, dataset):
    replace_video(dataset, 2, 6)
    train, val = lc.open(filled).split([3])

    assert "episode 2" in warning(train)
    assert warning(val) == ""


def test_copied_or_touched_files_give_no_warning_and_nothing_is_written(filled, dataset, tmp_path):
    for name in ("dataset", "cache", "code"):
        shutil.copytree(tmp_path / name, tmp_path / "copy" / name, copy_function=shutil.copyfile)
    video_file(dataset, 1).touch()
    (dataset / "README.md").write_text("Four episodes.")
    before = tree(tmp_path)

    assert warning(filled) == warning(tmp_path / "copy/cache") == ""
    assert tree(tmp_path) == before


@pytest.mark.parametrize("absent", ["dataset", "dataset/videos", "dataset/meta", "code"])
def test_what_is_not_on_this_machine_gives_no_warning(dataset, cache, factory, tmp_path, absent):
    encode(dataset, cache, factory)
    shutil.rmtree(tmp_path / absent)

    assert warning(cache) == ""


def test_a_faulty_video_is_reported_only_if_the_cache_has_rows_of_it(tmp_path, cache):
    dataset = builders.write_lerobot(tmp_path / "data", episodes(5, 6), cameras=(TOP, WRIST))
    video_file(dataset, 0, WRIST).write_bytes(b"no video")
    encode(dataset, cache, cameras="top")
    with pytest.warns(lc.LatentCacheWarning, match="Skipping"):
        encode(dataset, cache, cameras="wrist", skip_bad=True)
    video_file(dataset, 0, WRIST).touch()
    assert warning(cache) == ""

    replace_video(dataset, 1, 4)

    assert f"faulty in episode 1: camera {TOP}: it has 4 frames for 6 rows" in warning(cache)


@pytest.mark.parametrize("error", [PermissionError(13, "Permission denied"), TypeError("a bug")])
def test_a_check_that_fails_does_not_stop_training(dataset, cache, monkeypatch, error):
    encode(dataset, cache)
    video_file(dataset, 1).touch()

    def failing(*args):
        raise error

    monkeypatch.setattr(LeRobotSource, "probe", failing)

    assert warning(cache) == ""


def test_an_untouched_source_is_not_opened(filled, dataset, factory, monkeypatch):
    opened = []
    monkeypatch.setattr(quick_diff, "reopen", lambda *args: opened.append(args))

    assert (warning(filled), opened) == ("", [])
    video_file(dataset, 1).touch()
    assert (
        encode(dataset, filled, factory, size=16).encoded == 0
    )  # This records the new timestamps.
    assert (warning(filled), opened) == ("", [])


def test_without_time_for_all_the_likeliest_episode_is_read_first(dataset, cache, monkeypatch):
    encode(dataset, cache)
    monkeypatch.setattr(quick_diff, "_SECONDS_FOR_SCANNING", 0)
    video_file(dataset, 0).touch()
    video_file(dataset, 1).touch()
    assert warning(cache) == ""

    replace_video(dataset, 2, 6)
    replace_video(dataset, 3, 7)

    message = warning(cache)
    assert "differs in episode 2:" in message
    assert "files of episode 3 have changed in size" in message
    assert "More may have changed" in message


def test_a_large_copy_that_kept_its_timestamps_is_not_opened(dataset, cache, tmp_path, monkeypatch):
    encode(dataset, cache)
    dataset.rename(tmp_path / "original")
    shutil.copytree(tmp_path / "original", dataset)
    opened = []
    monkeypatch.setattr(source_state, "_MANY_FILES", 5)
    monkeypatch.setattr(quick_diff, "reopen", lambda *args: opened.append(args))

    assert (warning(cache), opened) == ("", [])


def test_only_the_edited_episode_of_a_shared_file_is_named(tmp_path, cache):
    made, source = episodes(6, 6, 6), tmp_path / "data.h5"
    encode(builders.write_hdf5(source, made), cache)
    made[1].frames, before = episode(9).frames, source.stat()
    os.utime(builders.write_hdf5(source, made), ns=(before.st_atime_ns, before.st_mtime_ns))

    message = warning(cache)

    assert "differs in episode 1: pixels changed" in message
    assert message.endswith("the lc.encode call that made blocks")


def test_a_deleted_episode_is_reported_until_it_is_pruned(tmp_path, cache, factory, cli):
    made, source = episodes(5, 6, 7), tmp_path / "data.h5"
    encode(builders.write_hdf5(source, made), cache, factory)
    builders.write_hdf5(source, made[1:])
    assert "no longer has episode 0" in warning(cache) and "--prune" in warning(cache)

    with pytest.warns(lc.LatentCacheWarning, match="--prune"):
        encode(source, cache, factory)

    opened, status = lc.open(cache), cli("status", cache)
    messages = [warning(opened), warning(opened), status.out]
    assert all("serves episode -1" in each and "--prune" in each for each in messages)
    assert status.code == 1
    assert warning(opened.select([0, 1])) == ""
    follow_advice(cli, messages[0])
    assert stamps(cache, "blocks/pixels") == expected_stamps(made[1:])
    assert warning(cache) == "" and lc.status(cache).ok


def test_the_command_keeps_to_the_chosen_episodes_and_adds_new_ones(tmp_path, cache, factory, cli):
    made, source = episodes(5, 6, 7, 8, 9), tmp_path / "data.h5"
    encode(builders.write_hdf5(source, made[:4]), cache, factory, episodes="0,2")
    builders.write_hdf5(source, made)

    message = warning(cache)

    assert "gained episode 4" in message
    follow_advice(cli, message)
    assert lc.open(cache).episodes == [0, 2, 4]
    assert warning(lc.open(cache, version=1)) == ""


@pytest.mark.parametrize("most_bytes", [1 << 30, 0], ids=["read whole", "sampled"])
def test_new_weights_are_reported_and_a_copy_is_not(
    dataset, cache, factory, tmp_path, cli, monkeypatch, most_bytes
):
    monkeypatch.setattr(encoder_files, "_MOST_BYTES_TO_READ", most_bytes)
    weights, rng = tmp_path / "weights.bin", np.random.default_rng(0)
    weights.write_bytes(first := rng.bytes(3 << 20))
    encode(dataset, cache, factory, args={"weights": str(weights)})
    weights.write_bytes(first)
    assert warning(cache) == ""

    weights.write_bytes(rng.bytes(3 << 20))

    message = warning(cache)
    assert "blocks is stale, as its encoder changed: args.weights" in message
    assert message.endswith("--replace")
    follow_advice(cli, message)
    assert warning(cache) == ""


def test_labelled_samples_and_their_head_are_updated_in_order(tmp_path, cache):
    labels = builders.write_labels(tmp_path / "labels.json", builders.samples(4))
    encode(labels, cache, first_and_last, name="z")
    encode(labels, cache, head, name="a", parent="z")
    assert warning(cache) == ""

    shutil.copy(tmp_path / "images/1.png", tmp_path / "images/4.png")

    for _ in ("with notes", "without notes"):
        message = warning(cache)
        assert "differs in sample 3:" in message
        assert message.endswith("made z\n  the lc.encode call that made a")
        shutil.rmtree(cache / "notes", ignore_errors=True)


def test_an_imported_cache_names_the_import_command(flat_cache, tmp_path, cli):
    path = flat_cache(3, 4).path
    latents = np.load(file := tmp_path / "flat/latents.npy")
    np.save(file, latents)
    assert warning(path) == ""

    latents[5] = -1
    np.save(file, latents)

    assert "differs in episode 1: latents changed" in warning(path)
    follow_advice(cli, warning(path))
    assert lc.open(path).read("latents", 1)[2].tolist() == [-1] * 3


@pytest.mark.heavy
def test_the_check_imports_neither_torch_nor_the_encoder(dataset, cache, factory):
    encode(dataset, cache, factory)
    replace_video(dataset, 2, 6)
    script = (
        "import sys, latentcache as lc; lc.open(sys.argv[1]).samples({'a': lc.Window('action')}); "
        "print(sorted({'torch', 'transformers', 'helper', 'huggingface_hub'} & set(sys.modules)))"
    )

    done = subprocess.run([sys.executable, "-c", script, cache], capture_output=True, text=True)

    assert done.stdout == "[]\n" and "episode 2" in done.stderr
