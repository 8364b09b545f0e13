"""The vision towers of vision-language models, against their own processors and transformers.

Only SmolVLM has real weights. Most processors need the torchvision of LeRobot's environment.
"""

import json
import sys

import numpy as np
import pytest
import torch
import transformers as hf

import builders
import latentcache as lc
from families import cached, noise, require_same_latents_everywhere
from support import encode

pytestmark = pytest.mark.heavy

WIDTH = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
TEXT = WIDTH | {"num_hidden_layers": 2, "vocab_size": 32, "num_key_value_heads": 2, "head_dim": 8}
TEXT |= {"pad_token_id": 0}
VISION = WIDTH | {"num_hidden_layers": 2, "patch_size": 8, "image_size": 32}
QWEN = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 16, "initializer_range": 0.3}
MERGED = QWEN | {"intermediate_size": 16, "out_hidden_size": 16}
SQUARE = {"size": {"height": 32, "width": 32}}
EDGE = {"longest_edge": 32}
SPLIT = {"do_image_splitting": False, "size": EDGE, "max_image_size": EDGE}
PATCHES = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 10_000}}
TOWERS = {
    "paligemma": (VISION | {"projection_dim": 16}, {}, "Siglip", SQUARE),
    "gemma3": (VISION, {"mm_tokens_per_image": 4}, "Gemma3", SQUARE),
    "internvl": (VISION, {}, "GotOcr2", SQUARE),
    "idefics3": (VISION, {}, "Idefics3", SPLIT),
    "smolvlm": (VISION, {}, "SmolVLM", SPLIT),
    "qwen2_vl": (QWEN | {"embed_dim": 16}, {}, "Qwen2VL", PATCHES),
    "qwen2_5_vl": (MERGED | {"window_size": 16}, {}, "Qwen2VL", PATCHES),
    "qwen3_vl": (MERGED | {"deepstack_visual_indexes": [0]}, {}, "Qwen2VL", PATCHES),
}
"""For each model type: its tower's config, the rest of its config, and its processor."""


@torch.no_grad()
def image_features(model, processor, frame, **options):
    inputs = processor(images=[frame], return_tensors="pt", **options)
    inputs = {name: value for name, value in inputs.items() if not name.startswith("num_")}
    return model.base_model.get_image_features(**inputs, output_hidden_states=True)


def image_tokens(model, processor, frames, **options):
    outputs = (image_features(model, processor, frame, **options) for frame in frames)
    return torch.stack([output.pooler_output[0] for output in outputs])


@pytest.mark.lerobot
@pytest.mark.parametrize("model_type", TOWERS)
def test_a_tower_gives_the_tokens_that_its_language_model_would_get(model_type, tmp_path):
    torch.manual_seed(0)
    tower, rest, processor_name, options = TOWERS[model_type]
    config = hf.AutoConfig.for_model(
        model_type, vision_config=dict(tower), text_config=dict(TEXT), **rest
    )
    model = hf.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():  # Gemma's projection starts as zeros.
        weight.add_(torch.randn_like(weight) / 10)
    processor = getattr(hf, f"{processor_name}ImageProcessor")(**options)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    size = (24, 40) if "qwen" in model_type else (32, 32)
    frames, given = noise(2, *size), {"kind": "frames", "size": size, "pool": "patches"}
    expected = image_tokens(model, processor, frames)

    tokens = cached(tmp_path, frames, tmp_path / "model", **given)
    last = torch.tensor(cached(tmp_path, frames, tmp_path / "model", layer=-1, **given))[0]

    np.testing.assert_allclose(tokens, expected, 1e-3, 1e-4)
    if "qwen" in model_type:  # Only patches that are in row order merge to the right tokens.
        squares = last.reshape(3, 2, 5, 2, 16).transpose(1, 2).reshape(60, 16)
        np.testing.assert_allclose(model.model.visual.merger(squares), expected[0], 1e-3, 1e-4)
    else:
        states = image_features(model, processor, frames[0]).hidden_states[2]
        np.testing.assert_allclose(last, states[0, -16:], 1e-3, 1e-4)


def test_llava_gives_its_projected_patches(vlm, tmp_path):
    model, frames = hf.AutoModelForImageTextToText.from_pretrained(vlm), noise(2, 16, 16)
    expected = image_tokens(model, hf.AutoProcessor.from_pretrained(vlm).image_processor, frames)

    tokens = cached(tmp_path, frames, vlm, kind="frames", pool="patches")

    np.testing.assert_allclose(tokens, expected, atol=1e-5)


def test_it_runs_live_and_in_a_bundle(vlm, lab):
    require_same_latents_everywhere(lab, vlm, kind="frames", pool="2x2")


def test_what_a_tower_cannot_do_is_refused(vlm, dataset, cache, tmp_path):
    with pytest.raises(lc.UsageError, match="pass --kind frames"):
        encode(dataset, cache, vlm)
    with pytest.raises(lc.UsageError, match="only frames of 16x16"):
        encode(dataset, cache, vlm, kind="frames", size=32)
    with pytest.raises(lc.UsageError, match="--prompt does not apply"):
        encode(dataset, cache, vlm, kind="frames", prompt="lift")
    config = json.loads((vlm / "config.json").read_text()) | {"model_type": "llava_next"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(lc.EncoderError, match="not of llava_next.*file.py:factory"):
        encode(dataset, cache, tmp_path, kind="frames")


def test_a_processor_that_misses_a_package_names_the_extra(vlm, tmp_path, cache, monkeypatch):
    def refuse(folder):
        raise ImportError("Package `num2words` is required to run SmolVLM processor.")

    monkeypatch.setattr(hf.AutoProcessor, "from_pretrained", refuse)
    monkeypatch.setitem(sys.modules, "num2words", None)
    labels = builders.write_labels(tmp_path / "train.json", [{"images": [4], "metadata": {}}])

    with pytest.raises(lc.EncoderError, match=r"needs num2words.*pip install '\.\[vlm\]'"):
        encode(labels, cache, vlm)


@pytest.mark.slow
def test_real_smolvlm_matches_transformers(tmp_path):
    name, frames = "HuggingFaceTB/SmolVLM-256M-Instruct", noise(1, 512, 512)
    model = hf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = hf.AutoProcessor.from_pretrained(name).image_processor
    expected = image_tokens(model, processor, frames, do_image_splitting=False, do_resize=False)

    tokens = cached(tmp_path, frames, name, kind="frames", pool="patches")

    np.testing.assert_allclose(tokens, expected, 1e-3, 1e-3)
