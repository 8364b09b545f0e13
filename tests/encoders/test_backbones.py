"""Hugging Face backbones against transformers called directly.

DINOv2-small has its real weights. The other families are tiny models of the real classes, with
random weights.
"""

import json

import h5py
import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import latentcache as lc
from support import DATA, encode

pytestmark = pytest.mark.heavy

TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
VISION = {**TINY, "patch_size": 8, "image_size": 32}
TEXT = {**TINY, "vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
MEAN, STD = [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]
FRAMES = np.random.default_rng(0).integers(0, 256, (1, 3, 32, 64, 3), np.uint8)
RESIZED = {"interpolate_pos_encoding": True}


def tokens(model, pixels, skip, **options):
    output = model(pixels, **options)
    return output.last_hidden_state[:, 0], output.last_hidden_state[:, skip:]


def tower(model, pixels, skip):
    output = model.vision_model(pixels, **RESIZED)
    return output.pooler_output, output.last_hidden_state[:, skip:]


def feature_map(model, pixels):
    output = model.resnet(pixels)
    return output.pooler_output[:, :, 0, 0], output.last_hidden_state.flatten(2).transpose(1, 2)


FAMILIES = {
    "dinov2": (lambda: hf.Dinov2Model(hf.Dinov2Config(**VISION)), lambda m, x: tokens(m, x, 1)),
    "dinov2 with registers": (
        lambda: hf.Dinov2WithRegistersModel(
            hf.Dinov2WithRegistersConfig(**VISION, num_register_tokens=4)
        ),
        lambda m, x: tokens(m, x, 5),
    ),
    "dinov3": (
        lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**VISION, num_register_tokens=2)),
        lambda m, x: tokens(m, x, 3),
    ),
    "dinov3 convnext": (
        lambda: hf.DINOv3ConvNextModel(
            hf.DINOv3ConvNextConfig(hidden_sizes=[8, 16], depths=[1, 1])
        ),
        lambda m, x: tokens(m, x, 1),
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**VISION)),
        lambda m, x: tokens(m.vit, x, 1, **RESIZED),
    ),
    "clip": (
        lambda: hf.CLIPModel(hf.CLIPConfig(vision_config=VISION, text_config=TEXT)),
        lambda m, x: tower(m, x, 1),
    ),
    "siglip": (
        lambda: hf.SiglipModel(hf.SiglipConfig(vision_config=VISION, text_config=TEXT)),
        lambda m, x: tower(m, x, 0),
    ),
    "resnet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        ),
        feature_map,
    ),
}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/frames.npy", FRAMES)
    return tmp_path / "data"


def save(family, folder, seed=0):
    torch.manual_seed(seed)
    model = FAMILIES[family][0]().eval()
    model.save_pretrained(folder)
    processor = {"image_mean": MEAN, "image_std": STD, "size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_each_pooling_matches_transformers(family, source, cache, tmp_path):
    model = save(family, tmp_path / "model")
    pixels = torch.tensor((FRAMES[0] / 255 - MEAN) / STD, dtype=torch.float32).permute(0, 3, 1, 2)
    with torch.no_grad():
        summary, patches = (part.numpy() for part in FAMILIES[family][1](model, pixels))
    expected = {
        "cls": summary,
        "patches": patches,
        "mean": patches.mean(1),
        "2x4": patches.reshape(3, 2, 2, 4, 2, 16).mean((2, 4)).reshape(3, 8, 16),
    }

    for pool, values in expected.items():
        encode(
            source, cache, tmp_path / "model", name=pool, pool=pool, size="32x64", dtype="float32"
        )
        np.testing.assert_allclose(lc.open(cache).read(f"{pool}/frames", 0), values, atol=1e-4)


def test_real_dinov2_matches_transformers_within_float16_rounding(tmp_path, cache):
    with h5py.File(DATA / "upstream/swm_hdf5/pusht.h5") as file:
        frames = file["pixels_wrist"][40:43]
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/frames.npy", frames[None])

    lc.encode(tmp_path / "data", cache, "facebook/dinov2-small")

    # The uint8 resize of transformers' own processors, which need torchvision to be called.
    planes = torch.from_numpy(frames).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(planes, 224, mode="bicubic", antialias=True)
    scaled = resized.permute(0, 2, 3, 1).numpy() / 255
    scaled = (scaled - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with torch.no_grad():
        model = hf.AutoModel.from_pretrained("facebook/dinov2-small")
        output = model(torch.tensor(scaled, dtype=torch.float32).permute(0, 3, 1, 2))
    expected = (
        output.last_hidden_state[:, 1:].reshape(3, 4, 4, 4, 4, 384).mean((2, 4)).flatten(1, 2)
    )
    opened = lc.open(cache)
    np.testing.assert_allclose(opened.read("dinov2-small/frames", 0), expected, 1e-3, 1e-3)
    np.testing.assert_allclose(opened.encoder("dinov2-small")(frames).cpu(), expected, 1e-3, 1e-3)


def test_new_weights_are_seen_by_status_without_loading_them(source, cache, tmp_path):
    save("dinov2", tmp_path / "model")
    encode(source, cache, tmp_path / "model")
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    assert lc.status(cache, encoder=moved).ok
    assert encode(source, cache, moved).encoded == 0

    save("dinov2", moved, seed=1)

    assert "weights" in lc.status(cache).problems[0]
    with pytest.raises(lc.MismatchError, match="weights"):
        encode(source, cache, moved)


def test_a_size_that_would_lose_the_border_is_refused(source, cache, tmp_path):
    save("dinov2", tmp_path / "model")

    with pytest.raises(lc.UsageError, match="--size 24"):
        encode(source, cache, tmp_path / "model", size=30)


def test_missing_weights_are_not_made_up(source, cache, tmp_path):
    save("dinov2", tmp_path / "model")
    weights = load_file(tmp_path / "model/model.safetensors")
    del weights["layernorm.weight"]
    save_file(weights, tmp_path / "model/cut.safetensors")
    (tmp_path / "model/cut.safetensors").replace(tmp_path / "model/model.safetensors")

    with pytest.raises(lc.EncoderError, match=f"layernorm.weight.*transformers {hf.__version__}"):
        encode(source, cache, tmp_path / "model")


def test_another_kind_of_model_is_pointed_to_a_factory(source, cache, tmp_path):
    hf.BertModel(hf.BertConfig(**TEXT)).save_pretrained(tmp_path / "model")

    with pytest.raises(lc.EncoderError, match="'bert'.*file.py:factory"):
        encode(source, cache, tmp_path / "model")


def test_a_given_size_serves_a_processor_that_states_no_usable_size(dataset, cache, tmp_path):
    hf.Dinov2Model(hf.Dinov2Config(**VISION)).save_pretrained(tmp_path / "model")
    processor = {"size": {"longest_edge": 32}}
    (tmp_path / "model/preprocessor_config.json").write_text(json.dumps(processor))

    assert encode(dataset, cache, tmp_path / "model", size=32).encoded == 4
