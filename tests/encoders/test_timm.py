"""timm's models against timm itself, which needs the torchvision of LeRobot's environment.

ResNet-18 and ViT-Tiny have their real weights, and the other architectures have random ones.
"""

import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import latentcache as lc
from families import cached, noise, normalized, require_same_latents_everywhere

RESNET, VIT = "timm/resnet18.a1_in1k", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"


def create(name, **options):
    import timm

    return timm.create_model(name, **options).eval().requires_grad_(False)


def pixels_for(model, frames):
    return normalized(frames, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def cells(planes):
    return planes.flatten(2).transpose(1, 2)


@pytest.mark.lerobot
def test_real_resnet18_equals_timm_with_its_own_transform(tmp_path):
    import timm

    model, frames = create(f"hf-hub:{RESNET}", pretrained=True, num_classes=0), noise(2, 224, 224)
    config = timm.data.resolve_model_data_config(model) | {"crop_pct": 1}
    pixels = torch.stack([timm.data.create_transform(**config)(Image.fromarray(f)) for f in frames])
    stages = create(f"hf-hub:{RESNET}", pretrained=True, features_only=True)(pixels)

    for options, expected in [
        ({"pool": "cls"}, model(pixels)),
        ({"pool": "patches"}, cells(model.forward_features(pixels))),
        ({"pool": "patches", "layer": -2}, cells(stages[-2])),
    ]:
        np.testing.assert_allclose(cached(tmp_path, frames, RESNET, **options), expected, atol=1e-4)
    with pytest.raises(lc.UsageError, match="no layer 6.*from 1 to 5"):
        cached(tmp_path, frames, RESNET, layer=6)


@pytest.mark.lerobot
def test_real_vit_equals_timm_at_another_size_and_layer(tmp_path):
    model, frames = create(f"hf-hub:{VIT}", pretrained=True, img_size=(32, 64)), noise(2, 32, 64)
    third = []
    model.blocks[2].register_forward_hook(lambda block, args, output: third.append(output))
    tokens = model.forward_features(pixels_for(model, frames))

    for options, expected in [
        ({"pool": "cls"}, tokens[:, 0]),
        ({"pool": "2x1"}, tokens[:, 1:].unflatten(1, (2, 4)).mean(2)),
        ({"pool": "cls", "layer": 3}, third[0][:, 0]),
        ({"pool": "patches", "layer": 3}, third[0][:, 1:]),
    ]:
        latents = cached(tmp_path, frames, VIT, size="32x64", **options)
        np.testing.assert_allclose(latents, expected, atol=1e-4)
    with pytest.raises(lc.UsageError, match="--size 32"):
        cached(tmp_path, frames, VIT, size=40)


def save(name, folder):
    from timm.models import save_for_hf

    torch.manual_seed(0)
    save_for_hf(model := create(name), folder, safe_serialization=True)
    return model


@pytest.mark.lerobot
def test_a_model_with_channels_last_gives_the_same_cells(tmp_path):
    model, frames = save("test_mambaout", tmp_path / "model"), noise(2, 64, 96)
    expected = model.forward_features(pixels_for(model, frames)).flatten(1, 2)

    latents = cached(tmp_path, frames, tmp_path / "model", size="64x96", pool="patches")

    np.testing.assert_allclose(latents, expected, atol=1e-4)


@pytest.mark.lerobot
def test_class_tokens_are_not_taken_for_patches(tmp_path):
    save("pit_ti_224", tmp_path / "model")

    with pytest.raises(lc.UsageError, match="no patches.*--layer -1"):
        cached(tmp_path, noise(1, 32, 32), tmp_path / "model")


@pytest.mark.lerobot
def test_it_runs_live_and_in_a_bundle(fresh_lab):
    require_same_latents_everywhere(fresh_lab, RESNET, size=64, layer=4)


def test_without_timm_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    config = {"architecture": "resnet18", "pretrained_cfg": {"input_size": [3, 32, 32]}}
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").touch()

    with pytest.raises(lc.EncoderError, match=r"needs timm.*pip install '\.\[timm\]'"):
        cached(tmp_path, noise(1, 32, 32), folder)
