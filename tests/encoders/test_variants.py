"""Augmentation despite caching. The stand-in encoder keeps the pixels as they came."""

from collections import Counter

import numpy as np
import pytest
import torch

import builders
import latentcache as lc
from support import contents, encode, flip_byte, gather, largest_shard


def pixels(frames):
    return frames * 255


@pytest.fixture
def source(tmp_path):
    """Red grows downwards and green to the right, by 4 a pixel. Blue counts the frames."""
    made = builders.episodes(6, 6, 4)
    for number, episode in enumerate(made):
        frame, down, across = np.indices(episode.frames.shape[:3])
        episode.frames = np.stack([4 * down, 4 * across, 10 * frame + number], -1).astype(np.uint8)
    return builders.write_hdf5(tmp_path / "data.h5", made, cameras=("top",))


def drawn(cache, episode, epochs=40):
    """Each distinct whole episode that training is given, and how often."""
    opened = lc.open(cache).select([episode])
    samples = opened.samples({"z": lc.Window("blocks/top", range(opened.length(episode)))})
    return np.unique(gather(samples, epochs=epochs)["z"], axis=0, return_counts=True)


@pytest.mark.heavy
def test_a_variant_is_one_crop_for_the_whole_episode(source, cache):
    encode(source, cache, pixels, variants=3, variant_crop=0.5, variant_color=0)

    (variants, counts), (others, _) = drawn(cache, 0, 300), drawn(cache, 1)

    assert len(variants) == 3 and all(70 < count < 130 for count in counts)
    assert not np.array_equal(variants[:, :, :2], others[:, :, :2])
    for variant in variants:
        assert (variant[:, :2] == variant[0, :2]).all()
        assert (10 * np.arange(6) == variant[:, 2].T).all()
        kept = np.ptp(variant[0, :2], axis=(1, 2)) / 4 + 1
        assert 16 <= kept[0] <= 32 and kept[1] == pytest.approx(1.5 * kept[0], abs=2)


def test_a_colour_shift_is_one_mild_mixture_for_the_whole_episode(source, cache):
    encode(source, cache, pixels, variants=2, variant_crop=1)
    plain = np.moveaxis(lc.open(cache).read("blocks/top", 0), 1, -1).reshape(-1, 3).astype(float)

    for variant in drawn(cache, 0)[0]:
        shifted = np.moveaxis(variant, 1, -1).reshape(-1, 3)
        inside = ((shifted > 0) & (shifted < 255)).all(1)
        mixture = np.linalg.lstsq(plain[inside], shifted[inside])[0]
        assert np.abs(plain @ mixture - shifted)[inside].max() < 0.6
        assert 0.01 < np.abs(mixture - np.eye(3)).max() < 0.5


def test_all_fields_of_a_sample_share_its_variant(source, cache):
    encode(source, cache, pixels, variants=3, variant_color=0)
    fields = {"now": lc.Window("blocks/top"), "goal": lc.Goal("blocks/top")}

    found = gather(lc.open(cache).samples(fields), epochs=5)

    np.testing.assert_array_equal(found["now"][:, :2], found["goal"][:, :2])
    assert len(Counter(row.tobytes() for row in found["now"][:, :2])) > 3


def test_validation_reads_statistics_and_live_input_get_the_plain_frames(source, cache, tmp_path):
    encode(source, cache, pixels, variants=2)
    encode(source, tmp_path / "plain", pixels)
    varied, plain = lc.open(cache), lc.open(tmp_path / "plain")

    found = gather(varied.split(val=[1])[1].samples({"z": lc.Window("blocks/top")}), shuffle=False)

    assert contents(cache) == contents(tmp_path / "plain")
    np.testing.assert_array_equal(found["z"], plain.read("blocks/top", 1))
    np.testing.assert_array_equal(varied.stats("blocks/top").std, plain.stats("blocks/top").std)
    frame = np.moveaxis(found["z"][0], 0, -1).astype(np.uint8)
    live = varied.encoder("blocks", encoder=pixels)(frame)
    torch.testing.assert_close(live, torch.from_numpy(found["z"][0]))


def test_variants_depend_on_neither_batches_nor_other_episodes(source, cache, tmp_path):
    encode(source, cache, pixels, variants=2, size=16)
    encode(source, tmp_path / "other", pixels, variants=2, size=16, batch_size=1, episodes=[2])

    np.testing.assert_array_equal(drawn(cache, 2)[0], drawn(tmp_path / "other", 2)[0])


def test_the_command_plans_stores_and_verifies_variants(source, cache, factory, cli):
    words = "encode", source, cache, "--encoder", factory, "--variants"

    planned = cli(*words, 3, "--dry-run", "--json").json()
    assert cli(*words, 3).code == 0

    stored = sum(stream["bytes"] for stream in lc.status(cache).streams.values())
    assert planned["new_bytes"] == stored == 16 * (4 * 8 * 8 * 3 * 2 + 2 * 4)
    assert "variants 3" in cli("status", cache).out
    assert cli("verify", cache, "--reencode", 3, "--trust-code").code == 0
    refused = cli(*words, 2)
    assert refused.code == 1 and "variants" in refused.err and "--replace" in refused.err
    flip_byte(largest_shard(cache), 20_000)
    assert cli("verify", cache).code == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variants": -1}, "whole number"),
        ({"variant_crop": 0.5}, "--variants"),
        ({"variants": 2, "variant_crop": 2}, "0.1"),
        ({"variants": 2, "variant_color": -1}, "variant.color"),
        ({"variants": 2, "kind": "clips"}, "variants"),
    ],
)
def test_variants_that_cannot_be_made_are_refused(options, message, source, cache):
    with pytest.raises(lc.UsageError, match=message):
        encode(source, cache, pixels, **options)
