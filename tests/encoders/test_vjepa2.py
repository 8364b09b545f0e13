"""V-JEPA 2 against transformers called directly. Only the slow test has real weights."""

import numpy as np
import pytest
import torch
import transformers as hf

import latentcache as lc
from families import IMAGENET, cached, noise, normalized, require_same_latents_everywhere

pytestmark = pytest.mark.heavy

MEAN, STD = [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]
FRAMES = noise(8, 32, 32)
PIXELS = normalized(FRAMES, MEAN, STD)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    widths = {"hidden_size": 24, "num_attention_heads": 2, "num_hidden_layers": 3}
    widths |= {f"pred_{name}": value for name, value in widths.items()}
    config = hf.VJEPA2Config(
        crop_size=32, patch_size=8, frames_per_clip=4, initializer_range=0.2, **widths
    )
    hf.VJEPA2Model(config).save_pretrained(folder := tmp_path_factory.mktemp("vjepa2"))
    processor = f'{{"image_mean": {MEAN}, "image_std": {STD}}}'
    (folder / "video_preprocessor_config.json").write_text(processor)
    return folder


def load(folder, **options):
    return hf.VJEPA2Model.from_pretrained(folder, **options).requires_grad_(False)


def test_each_frame_is_encoded_as_a_clip_of_two_equal_frames(folder, tmp_path):
    expected = load(folder).get_vision_features(torch.stack([PIXELS, PIXELS], 1))

    np.testing.assert_allclose(
        cached(tmp_path, FRAMES, folder, pool="patches"), expected, atol=1e-4
    )


def test_a_clip_has_the_trained_length_and_one_latent_for_two_frames(folder, tmp_path):
    expected = load(folder).get_vision_features(PIXELS.unflatten(0, (2, 4))).reshape(4, 16, 24)

    latents = cached(tmp_path, FRAMES, folder, kind="clips", pool="patches")

    np.testing.assert_allclose(latents, expected, atol=1e-4)
    live = lc.open(tmp_path / "cache").encoder("z")
    np.testing.assert_allclose(live(FRAMES[4:]), expected[2:], atol=1e-4)
    assert lc.verify(tmp_path / "cache", reencode=1).ok
    with pytest.raises(lc.UsageError, match="3 frames.*multiple of 2"):
        live(FRAMES[:3])


def test_a_layer_of_a_longer_and_smaller_clip(folder, tmp_path):
    model = load(folder, crop_size=16)
    states = model(PIXELS[None, ..., :16, :16], output_hidden_states=True).hidden_states[1]

    options = {"kind": "clips", "clip_frames": 8, "size": 16, "layer": 1, "pool": "mean"}
    latents = cached(tmp_path, FRAMES[:, :16, :16], folder, **options)

    np.testing.assert_allclose(latents, states.reshape(4, 4, 24).mean(1), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "clips", "clip_frames": 5}, "--clip-frames 4"),
        ({"kind": "clips", "size": "32,frames=16"}, "one --size for all cameras"),
        ({"size": "16x32"}, "square"),
        ({"size": 20}, "multiples? of 8"),
        ({"pool": "cls"}, "--pool mean"),
    ],
)
def test_what_the_model_would_get_wrong_is_refused(options, message, folder, tmp_path):
    with pytest.raises(lc.UsageError, match=message):
        cached(tmp_path, FRAMES, folder, **options)


def test_it_runs_live_and_in_a_bundle(folder, lab):
    require_same_latents_everywhere(lab, folder, layer=2)


@pytest.mark.slow
def test_real_vjepa2_matches_transformers(tmp_path):
    name, frames = "facebook/vjepa2-vitl-fpc64-256", noise(2, 256, 256)
    model, pixels = load(name), normalized(frames, *IMAGENET)

    each = cached(tmp_path, frames, name, pool="patches")
    np.testing.assert_allclose(each, model.get_vision_features(pixels[:, None]), atol=5e-3)
    clip = cached(tmp_path, frames, name, pool="patches", kind="clips", clip_frames=2)
    np.testing.assert_allclose(clip, model.get_vision_features(pixels[None]), atol=5e-3)
