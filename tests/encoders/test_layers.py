"""`--layer` against the `hidden_states` of transformers, on tiny models with random weights."""

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

import builders
import latentcache as lc
import models
from families import IMAGENET, cached, noise, normalized
from support import encode

pytestmark = pytest.mark.heavy

WIDTH = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
VISION = WIDTH | {"num_hidden_layers": 4, "patch_size": 8, "image_size": 32}
TEXT = WIDTH | {"num_hidden_layers": 3, "vocab_size": 32, "bos_token_id": 1, "eos_token_id": 1}
STAGES = {"hidden_sizes": [8, 12, 16], "depths": [1, 1, 1]}
FRAMES = noise(2, 32, 32)
BACKBONES = {
    "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**VISION)),
    "dinov3": lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**VISION, num_register_tokens=2)),
    "vit": lambda: hf.ViTModel(hf.ViTConfig(**VISION)),
    "clip": lambda: hf.CLIPModel(hf.CLIPConfig(vision_config=VISION, text_config=TEXT)),
    "siglip": lambda: hf.SiglipModel(hf.SiglipConfig(vision_config=VISION, text_config=TEXT)),
    "resnet": lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=8, **STAGES)),
    "convnext": lambda: hf.DINOv3ConvNextModel(hf.DINOv3ConvNextConfig(**STAGES)),
}


def save(family, folder):
    torch.manual_seed(0)
    model = BACKBONES[family]().eval().requires_grad_(False)
    model.save_pretrained(folder)
    hf.ViTImageProcessorPil(size=32, image_mean=IMAGENET[0], image_std=IMAGENET[1]).save_pretrained(
        folder
    )
    return model


@pytest.mark.parametrize("family", BACKBONES)
def test_a_backbones_layer_is_its_hidden_state(family, tmp_path):
    model = save(family, tmp_path / "model")
    tower = getattr(model, "vision_model", model)
    states = tower(normalized(FRAMES, *IMAGENET), output_hidden_states=True).hidden_states[2]
    expected = states[:, -16:] if states.ndim == 3 else states.flatten(2).transpose(1, 2)

    patches = cached(tmp_path, FRAMES, tmp_path / "model", layer=2, pool="patches")

    np.testing.assert_allclose(patches, expected, atol=1e-5)
    if family in ("siglip", "resnet", "convnext"):
        with pytest.raises(lc.UsageError, match="no class token.*--pool mean"):
            cached(tmp_path, FRAMES, tmp_path / "model", layer=2, pool="cls")
    else:
        summary = cached(tmp_path, FRAMES, tmp_path / "model", layer=2, pool="cls")
        np.testing.assert_allclose(summary, states[:, 0], atol=1e-5)


@pytest.mark.parametrize("family", ["t5", "clip"])
def test_a_text_models_layer_is_its_hidden_state(family, tmp_path, cache):
    folder, words = tmp_path / "model", "push the red cube"
    if family == "clip":
        model = save("clip", folder).text_model
    else:
        config = hf.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_heads=2, num_layers=3)
        (model := hf.T5EncoderModel(config).eval().requires_grad_(False)).save_pretrained(folder)
    (tokenizer := models.tokenizer()).save_pretrained(folder)
    source = builders.write_hdf5(tmp_path / "data.h5", builders.episodes(2, task=words))

    encode(source, cache, folder, name="t", kind="texts", layer=-3, dtype="float32")

    tokens = tokenizer(words, return_tensors="pt").input_ids
    expected = model(tokens, output_hidden_states=True).hidden_states[1][0]
    np.testing.assert_allclose(lc.open(cache).read_text("t/task", words), expected, atol=1e-4)
    with pytest.raises(lc.UsageError, match="final output.*--pool mean"):
        encode(source, cache, folder, kind="texts", layer=1, pool="cls")


def test_a_belief_can_come_from_a_layer_of_the_language_model(tmp_path, cache):
    folder = models.write_vlm(tmp_path / "vlm", layers=3)
    labels = builders.write_labels(tmp_path / "train.json", [{"images": [4], "metadata": {}}])

    encode(labels, cache, folder, name="vlm", prompt="lift it", layer=1)

    expected = models.belief(
        folder, [Image.fromarray(builders.stamped([4])[0])], "lift it", layer=1
    )
    np.testing.assert_allclose(lc.open(cache).read("vlm/images", 0)[0], expected, atol=1e-4)


def test_the_recipe_has_a_layer_only_if_one_was_given(dataset, cache, tmp_path):
    save("dinov2", folder := tmp_path / "model")
    encode(dataset, cache, folder, name="final", episodes=0)
    encode(dataset, cache, folder, name="early", episodes=0, layer=-2)

    recipes = lc.status(cache).encoders
    assert recipes["early"] == recipes["final"] | {"layer": 3}
    assert "layer" not in recipes["final"]
    assert encode(dataset, cache, folder, name="early", episodes=0, layer=3).encoded == 0
    with pytest.raises(lc.MismatchError, match="layer: unset -> 2"):
        encode(dataset, cache, folder, name="final", episodes=0, layer=2)


@pytest.mark.parametrize(
    ("layer", "message"),
    [(5, "no layer 5.*from 1 to 4"), (-5, "no layer -5.*-1 to -4"), (0, "from 1"), ("2", "from 1")],
)
def test_a_layer_that_does_not_exist_is_refused(layer, message, dataset, cache, tmp_path):
    save("clip", tmp_path / "model")

    with pytest.raises(lc.UsageError, match=message):
        encode(dataset, cache, tmp_path / "model", layer=layer)
    assert not cache.exists()


def test_an_encoder_without_layers_refuses_the_option(dataset, cache, wan):
    with pytest.raises(lc.UsageError, match="--layer does not apply to your own encoder"):
        encode(dataset, cache, layer=1)
    with pytest.raises(lc.UsageError, match="--layer does not apply to a AutoencoderKLWan"):
        encode(dataset, cache, wan, layer=1)
