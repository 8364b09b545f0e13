import numpy as np
import pytest

import builders
import latentcache as lc

STATS = {"action_mean": [10, 7], "action_std": [2, 0]}


def test_values_keep_their_type_and_their_episode(tmp_path, cache):
    latents = np.arange(18, dtype=np.float16).reshape(6, 3)
    files = builders.write_flat_npy(tmp_path / "flat", latents, np.arange(6), np.array([2, 4]))
    np.save(files / "ep_offset.npy", [4, 0])

    result = lc.import_latents(files, cache, format="flat-npy")

    opened = lc.open(cache)
    assert (result.encoded, opened.keys()) == (2, ["action", "latents"])
    assert opened.read("latents", 0).tobytes() == latents[4:].tobytes()
    assert opened.read("action", 1).tolist() == [0, 1, 2, 3]
    assert lc.import_latents(files, cache, format="flat-npy").published is False


def test_its_statistics_serve_the_unsplit_cache_only(flat_cache):
    cache = flat_cache(3, 3, stats=STATS)

    assert (cache.stats("action").mean.tolist(), cache.stats("action").std.tolist()) == (
        [10, 7],
        [2, 1],  # The second dimension has no spread, and is not magnified.
    )
    assert cache.split(val=[1])[1].stats("action").mean.tolist() == [1, 7]


def test_poisoned_statistics_are_computed_instead(flat_cache):
    with pytest.warns(lc.LatentCacheWarning, match="NaN"):
        cache = flat_cache(3, stats={**STATS, "action_mean": [float("nan"), 0]})

    assert cache.stats("action").mean.tolist() == [1, 7]


def test_status_sees_edited_files(flat_cache, tmp_path):
    cache = flat_cache(3, 3)
    latents = np.load(tmp_path / "flat/latents.npy")
    latents[4] += 1
    np.save(tmp_path / "flat/latents.npy", latents)

    assert lc.status(cache.path).problems == ["The source differs in episode 1: latents changed."]


def test_nan_latents_are_refused(flat_cache):
    with pytest.raises(lc.SourceError, match="episode 1, frame 2 of latents"):
        flat_cache(3, 4, edit=lambda latents, _: latents[5].fill(np.nan))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("ep_len", [3, 4], "it has 6 rows, and the episodes have 7"),
        ("ep_offset", [0, 2], "overlaps"),
        ("ep_offset", [0], "lists 1 episodes"),
        ("actions", np.zeros(5), "actions.npy: it has 5 rows"),
        ("latents", np.array([{}] * 6), "whole .npy file of numbers"),
    ],
)
def test_files_that_disagree_are_refused(name, values, message, tmp_path, cache):
    files = builders.write_flat_npy(tmp_path / "f", np.zeros((6, 2)), np.zeros(6), np.array([3, 3]))
    np.save(files / f"{name}.npy", values)

    with pytest.raises(lc.SourceError, match=message):
        lc.import_latents(files, cache, format="flat-npy")
    assert not cache.exists()
