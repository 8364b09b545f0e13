import json
import multiprocessing
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import builders
import latentcache as lc
from builders import TOP, WRIST, episodes, samples, write_frames_npy, write_labels
from support import (
    blocks,
    encode,
    export,
    first_and_last,
    flip_byte,
    head,
    largest_shard,
    posterior,
    tree,
)


@pytest.fixture
def frames(tmp_path):
    return write_frames_npy(tmp_path / "frames", episodes(4, 4, 4))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def visible(folder):
    return {name: data for name, data in tree(folder).items() if not name.startswith(".")}


def believe(labels, cache):
    encode(labels, cache, first_and_last, name="vlm", prune=True)
    encode(labels, cache, head, name="head", parent="vlm")


def test_flat_npy_holds_every_row_and_imports_again(frames, cache, out, tmp_path):
    encode(frames, cache)

    export(cache, out, "flat-npy")

    latents, actions = np.load(out / "latents.npy"), np.load(out / "actions.npy")
    assert (latents.dtype, latents.shape) == (np.float16, (12, 192))
    stamps = [100 * e + t for e in range(3) for t in range(4)]
    assert builders.read_stamps(latents.reshape(-1, 8, 8, 3)) == stamps
    expected = np.array([np.nan if stamp % 100 == 3 else stamp for stamp in stamps])
    np.testing.assert_array_equal(actions[:, 0], expected)
    assert np.load(out / "ep_len.npy").tolist() == [4, 4, 4]
    assert np.load(out / "ep_offset.npy").tolist() == [0, 4, 8]
    stats = json.loads((out / "stats.json").read_text())
    assert stats["latent_dim"] == 192
    assert stats["action_mean"][0] == pytest.approx(np.nanmean(expected))
    assert stats["action_std"][0] == pytest.approx(np.nanstd(expected))
    lc.import_latents(out, tmp_path / "again", format="flat-npy", progress=False)
    export(tmp_path / "again", tmp_path / "twice", "flat-npy")
    assert visible(tmp_path / "twice") == visible(out)


def test_several_candidates_must_be_chosen_among(tmp_path, cache, out, cli):
    source = builders.write_lerobot(tmp_path / "data", episodes(3), cameras=(TOP, WRIST))
    encode(source, cache)

    refused = cli("export", cache, out, "--format", "flat-npy")
    chosen = cli("export", cache, out, "--format", "flat-npy", "--stream", "blocks/wrist", "--json")

    assert refused.code == 2 and f"blocks/{TOP}, blocks/{WRIST}" in refused.err
    assert chosen.code == 0 and "latents.npy" in chosen.json()["written"]
    assert "lingbot-va" in cli("export", cache, out, "--format", "npz").err
    assert (
        "belief-pt, episode-npy, flat-npy." in cli("import", out, cache, "--format", "swm-hdf5").err
    )


def test_swm_hdf5_has_flat_columns_and_episode_bounds(dataset, cache, tmp_path):
    encode(dataset, cache, dtype="bfloat16")

    export(cache, tmp_path / "latents.h5", "swm-hdf5")

    with h5py.File(tmp_path / "latents.h5") as file:
        assert (file["ep_len"].dtype, file["ep_len"][:].tolist()) == (np.int32, [5, 8, 6, 7])
        assert file["ep_offset"][:].tolist() == [0, 5, 13, 19]
        assert builders.read_stamps(file[f"blocks.{TOP}"][:]) == file["action"][:, 0].tolist()
        assert set(file["task"][:]) == {b"push"}
    assert export(cache, tmp_path / "latents.h5", "swm-hdf5").written == []


def test_an_export_into_the_source_is_no_column_and_stales_nothing(frames, cache, tmp_path):
    encode(frames, cache, posterior, name="vae")
    keys = lc.open(cache).keys()

    export(cache, frames, "episode-npy", suffix="_a")
    export(cache, frames, "episode-npy", suffix="b")
    export(cache, frames, "swm-hdf5")

    assert np.load(frames / "mu_b.npy").shape == (3, 4, 192)
    assert lc.status(cache).ok and not encode(frames, cache, posterior, name="vae").published
    assert lc.open(cache).keys() == keys
    lc.import_latents(frames, tmp_path / "imported", format="episode-npy", progress=False)
    imported = lc.open(tmp_path / "imported")
    assert imported.keys() == ["actions", "logvar_a", "logvar_b", "mu_a", "mu_b"]
    assert builders.read_stamps(imported.read("mu_a", 2).reshape(4, 8, 8, 3)) == [
        200,
        201,
        202,
        203,
    ]
    export(tmp_path / "imported", tmp_path / "out", "episode-npy", suffix="b")
    assert (tmp_path / "out/logvar_b.npy").read_bytes() == (frames / "logvar_b.npy").read_bytes()


def test_an_export_never_overwrites_a_dataset(frames, cache, tmp_path):
    other = shutil.copytree(frames, tmp_path / "other")
    hdf5 = builders.write_hdf5(tmp_path / "pixels.h5", episodes(3))
    encode(frames, cache)
    before = visible(tmp_path)

    for out, format in (frames, "flat-npy"), (other, "flat-npy"), (hdf5, "swm-hdf5"):
        with pytest.raises(lc.UsageError, match="belongs to a dataset"):
            export(cache, out, format)

    assert {name: data for name, data in visible(tmp_path).items() if data} == {
        name: data for name, data in before.items() if data
    }


def test_unequal_or_missing_episodes_are_named(dataset, frames, cache, out, tmp_path):
    encode(dataset, cache, posterior)
    encode(frames, tmp_path / "gaps", posterior, episodes=[0, 2])

    with pytest.raises(lc.CacheError, match="episode 0: 5 frames\n  episode 2: 6 frames"):
        export(cache, out, "episode-npy")
    with pytest.raises(lc.CacheError, match="lacks episode 1.*would not line up"):
        export(tmp_path / "gaps", out, "episode-npy")
    assert not out.exists()


def test_a_stale_damaged_or_overflowing_cache_is_not_exported(frames, cache, out, tmp_path):
    encode(frames, cache)
    encode(frames, tmp_path / "large", lambda x: blocks(x) * 1e3, dtype="float32")
    export(cache, out, "flat-npy")
    before = tree(out)

    with pytest.raises(lc.CacheError, match="episode 0.*exceeds the range of float16"):
        export(tmp_path / "large", out, "flat-npy")
    flip_byte(largest_shard(cache), 5000)
    with pytest.raises(lc.CacheError, match="checksum"):
        export(cache, out, "flat-npy")
    write_frames_npy(frames, episodes(4, 4, 4)[::-1])
    with pytest.raises(lc.MismatchError, match="behind its source"):
        export(cache, out, "flat-npy")

    assert tree(out) == before


def _export_and_die(cache, out, moves):
    original, count = Path.replace, iter(range(moves, -1, -1))
    Path.replace = lambda *paths: original(*paths) if next(count) else os._exit(9)
    export(cache, out, "episode-npy", streams="new")


@pytest.mark.heavy
def test_a_kill_at_any_step_leaves_no_mixture_and_ctrl_c_loses_nothing(
    frames, cache, out, monkeypatch
):
    encode(frames, cache, posterior, name="old")
    encode(frames, cache, lambda x: posterior(1 - x), name="new")
    export(cache, out, "episode-npy", streams="new")
    new, original = visible(out), Path.replace
    for moves in range(6):
        export(cache, out, "episode-npy", streams="old")
        old, count = visible(out), iter(range(moves, -99, -1))

        def interrupt(*paths, count=count):
            if not next(count):
                raise KeyboardInterrupt
            return original(*paths)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, "replace", interrupt)
            export(cache, out, "episode-npy", streams="new")
        assert visible(out) == old

        child = multiprocessing.get_context("fork").Process(
            target=_export_and_die, args=(cache, out, moves)
        )
        child.start()
        child.join()
        assert child.exitcode == 9
        left = visible(out).items()
        assert left <= old.items() or left <= new.items()
        assert "latent_meta.json" not in dict(left) or len(left) == 3
    export(cache, out, "episode-npy", streams="new")
    assert visible(out) == new and not (out / ".latentcache-staging").exists()


def test_belief_pt_follows_the_label_file_and_imports_again(tmp_path, cache, out):
    listed = samples(4)
    labels = write_labels(tmp_path / "val.json", listed)
    believe(labels, cache)
    write_labels(labels, listed[:0:-1])
    believe(labels, cache)

    export(cache, out, "belief-pt")

    saved = torch.load(out / "val.pt", weights_only=True)
    assert {name: (t.dtype, *t.shape) for name, t in saved.items()} == {
        "beliefs": (torch.float32, 3, 384),
        "tta_means": (torch.float32, 3),
        "tta_vars": (torch.float32, 3),
    }
    firsts = saved["beliefs"][:, :192]
    assert builders.read_stamps(firsts.reshape(3, 8, 8, 3).numpy()) == [3, 2, 1]
    torch.testing.assert_close(saved["tta_means"], firsts.sum(1))
    logvar = saved["beliefs"][:, 192:].mean(1) - 60
    torch.testing.assert_close(saved["tta_vars"], logvar.exp())
    lc.import_latents(out / "val.pt", tmp_path / "again", format="belief-pt", progress=False)
    export(tmp_path / "again", tmp_path / "twice", "belief-pt")
    assert visible(tmp_path / "twice") == visible(out)


def test_belief_pt_clamps_the_log_variance_and_needs_a_head(tmp_path, cache, out):
    labels = write_labels(tmp_path / "val.json", samples(2))
    encode(labels, cache, first_and_last, name="vlm")
    with pytest.raises(lc.UsageError, match="--parent"):
        export(cache, out, "belief-pt")

    def extreme(beliefs):
        return {"mean": beliefs[:, 0], "logvar": (beliefs[:, :192].sum(1) - 11000) * 100}

    encode(labels, cache, extreme, name="head", parent="vlm")
    export(cache, out / "other.pt", "belief-pt")

    variances = torch.load(out / "other.pt")["tta_vars"]
    torch.testing.assert_close(variances, torch.tensor([-20.0, 20.0]).exp())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty or half written"),
        (b"version https://git-lfs", "Git LFS pointer"),
        ({"beliefs": torch.zeros(3, 4)}, "must hold a dict"),
        ({"beliefs": Path("x")}, "pickled pathlib"),
    ],
)
def test_a_bad_belief_file_is_explained(content, message, tmp_path, cache):
    file = tmp_path / "train.pt"
    file.write_bytes(content) if isinstance(content, bytes) else torch.save(content, file)

    with pytest.raises(lc.SourceError, match=message):
        lc.import_latents(file, cache, format="belief-pt", progress=False)


def test_posteriors_that_end_in_zeros_are_imported_with_a_warning(tmp_path, cache):
    values = np.ones((4, 3, 2), np.float32)
    np.save(tmp_path / "logvar.npy", values)
    values[2:] = 0
    np.save(tmp_path / "mu.npy", values)

    with pytest.warns(lc.LatentCacheWarning, match="mu.npy ends in zeros"):
        lc.import_latents(tmp_path, cache, format="episode-npy", progress=False)


@pytest.mark.parametrize(
    ("format", "name"), [("flat-npy", "actions.npy"), ("swm-hdf5", "latents.h5")]
)
def test_an_unknown_file_in_the_way_needs_replace(format, name, frames, cache, out):
    encode(frames, cache)
    out.mkdir()
    (out / name).write_text("mine")

    with pytest.raises(lc.UsageError, match="did not write.*--replace"):
        export(cache, out, format)
    assert visible(out) == {name: b"mine"}
    with pytest.warns(lc.LatentCacheWarning, match="Replacing 1 file"):
        assert name in export(cache, out, format, replace=True).written


def test_a_killed_scripts_posteriors_are_replaced_and_outdated_ones_named(frames, cache):
    for name in ("mu", "logvar"):
        np.save(frames / f"{name}.npy", np.zeros((3, 4, 2), np.float32))
    encode(frames, cache, posterior)
    with pytest.warns(lc.LatentCacheWarning, match="Replacing 2 files"):
        export(cache, frames, "episode-npy")
    write_frames_npy(frames, episodes(4, 4, 4)[::-1])
    encode(frames, cache, posterior)

    with pytest.warns(lc.LatentCacheWarning, match="latent_meta.json are of other frames"):
        export(cache, frames, "episode-npy", suffix="new")


def test_another_column_is_the_actions_only_by_name(frames, cache, out):
    (frames / "actions.npy").rename(frames / "states.npy")
    encode(frames, cache)

    with pytest.raises(lc.UsageError, match="Name their column"):
        export(cache, out, "flat-npy")
    assert "actions.npy" in export(cache, out, "flat-npy", streams="states").written
