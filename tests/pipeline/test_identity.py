"""Rows are reused exactly when their recipe and canary are unchanged."""

from pathlib import Path

import pytest
import torch

import latentcache as lc
from support import blocks, encode, posterior, stamps


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8, 8), torch.nn.Flatten())


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"size": 16}, r"size: \[32, 32\] -> \[16, 16\]"),
        ({"fit": "crop"}, 'fit: "stretch" -> "crop"'),
        ({"interpolation": "bicubic"}, "interpolation"),
        ({"dtype": "float32"}, "dtype"),
        ({"precision": "bfloat16"}, "precision"),
        ({"args": {"cells": 4}}, "args.cells: unset -> 4"),
    ],
)
def test_a_changed_recipe_is_refused_with_the_difference(
    change, difference, dataset, cache, factory
):
    encode(dataset, cache, factory, size=32)

    with pytest.raises(lc.MismatchError, match=f"(?s){difference}.*--as.*--replace"):
        encode(dataset, cache, factory, **{"size": 32} | change)

    assert lc.open(cache).version == 1


def test_a_changed_recipe_goes_beside_the_old_or_replaces_it(dataset, cache, factory):
    encode(dataset, cache, factory)
    encode(dataset, cache, factory, args={"cells": 4}, name="coarse")
    old = lc.open(cache)

    result = encode(dataset, cache, factory, args={"cells": 2}, replace=True)

    assert (result.encoded, set(result.reasons.values())) == (4, {"the recipe changed"})
    assert lc.open(cache).read("blocks/top", 0).shape == (5, 2, 2, 3)
    assert lc.open(cache).read("coarse/top", 0).shape == (5, 4, 4, 3)
    assert stamps(old)[0] == [0, 1, 2, 3, 4]


def test_the_smallest_change_of_weights_is_caught(dataset, cache):
    encode(dataset, cache, network(0))
    assert encode(dataset, cache, network(0)).encoded == 0
    nudged = network(0)
    nudged[0].bias.data[0] += 1e-7

    with pytest.raises(lc.MismatchError, match="weights"):
        encode(dataset, cache, nudged)


def test_an_edited_helper_is_caught_and_a_comment_is_not(dataset, cache, factory):
    file = Path(factory.rpartition(":")[0])
    encode(dataset, cache, factory)
    file.write_text(file.read_text() + "# A remark.\n")
    assert encode(dataset, cache, factory).encoded == 0

    file.with_name("helper.py").write_text("WHITE = 254\n")

    with pytest.raises(lc.MismatchError, match="canary"):
        encode(dataset, cache, factory)
    assert "canary" in lc.verify(cache, reencode=1, trust_code=True).problems[0]


@pytest.mark.parametrize("fault", [lambda x: x.flip(1), lambda x: x.flip(2), lambda x: x.flip(3)])
def test_the_canary_sees_swapped_channels_and_flips(fault, dataset, cache):
    encode(dataset, cache)

    with pytest.raises(lc.MismatchError, match="canary"):
        encode(dataset, cache, lambda pixels: blocks(fault(pixels)))


def test_a_file_argument_counts_by_content_not_by_path(dataset, cache, factory, tmp_path):
    (tmp_path / "a.pt").write_text("weights")
    encode(dataset, cache, factory, args={"ckpt": tmp_path / "a.pt"})
    moved = (tmp_path / "a.pt").rename(tmp_path / "b.pt")
    assert encode(dataset, cache, factory, args={"ckpt": str(moved)}).encoded == 0

    moved.write_text("WEIGHTS")

    assert "args.ckpt" in lc.status(cache).problems[0]
    with pytest.raises(lc.MismatchError, match="args.ckpt"):
        encode(dataset, cache, factory, args={"ckpt": moved})


def test_an_interrupted_runs_work_is_not_reused_by_edited_code(dataset, cache):
    calls = []

    def interrupted(pixels):
        calls.append(None)
        if len(calls) == 8:
            raise KeyboardInterrupt
        return blocks(pixels) + 1

    with pytest.raises(KeyboardInterrupt):
        encode(dataset, cache, interrupted, batch_size=5, threads=1)

    assert encode(dataset, cache, lambda x: blocks(x) + 1, dry_run=True).reused == 3
    assert encode(dataset, cache).reused == 0


def test_code_that_only_the_cache_names_needs_trust(dataset, cache, factory):
    encode(dataset, cache, factory)
    opened = lc.open(cache)

    with pytest.raises(lc.EncoderError, match="--trust-code"):
        opened.encoder("blocks")
    with pytest.raises(lc.EncoderError, match="--trust-code"):
        lc.verify(cache, reencode=1)
    assert lc.verify(cache, reencode=1, encoder=factory).ok


def test_a_live_encoder_must_be_the_original(dataset, cache):
    encode(dataset, cache, network(0))
    opened = lc.open(cache)

    with pytest.raises(lc.EncoderError, match="Python object"):
        opened.encoder("blocks")
    with pytest.raises(lc.MismatchError, match="weights"):
        opened.encoder("blocks", encoder=network(1))


def test_a_word_is_not_taken_for_the_folder_of_that_name(dataset, cache, factory, monkeypatch):
    monkeypatch.chdir(cache.parent)

    encode(dataset, cache, factory, args={"mode": "code", "folder": "./code"})

    args = lc.status(cache).encoders["blocks"]["args"]
    assert args["mode"] == "code" and args["folder"].startswith("<content ")


def test_replacing_with_fewer_episodes_says_what_is_lost(dataset, cache):
    encode(dataset, cache)

    with pytest.warns(lc.LatentCacheWarning, match="episodes 1-3 would be withdrawn, as --replace"):
        encode(dataset, cache, size=16, episodes=0, replace=True, dry_run=True)


def test_one_huge_channel_does_not_blind_the_canary(dataset, cache):
    def scaled(factor):
        huge = torch.tensor([30_000.0, 0, 0])
        return lambda x: x.mean((2, 3)) * torch.tensor([0, factor, factor]) + huge

    encode(dataset, cache, scaled(1), device="cpu")

    with pytest.raises(lc.MismatchError, match="canary"):
        encode(dataset, cache, scaled(1.5), device="cpu")


@pytest.mark.parametrize("name", ["mujoco_vae", "mu", "mean"])
def test_a_posterior_is_found_whatever_the_encoders_name(name, dataset, cache):
    encode(dataset, cache, posterior, name=name)

    samples = lc.open(cache).samples({"z": lc.Window(f"{name}/top", [0], draw=True)})

    assert next(samples.batches(2))["z"].shape == (2, 1, 192)
