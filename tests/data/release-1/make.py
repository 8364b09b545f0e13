"""The script that wrote this folder, with latentcache 0.1.0 (commit 2b878b1).

It is kept as a record. Do not run it with a later version, because the files are only useful if
the release wrote them. It was run as:

    PYTHONPATH=tests:tests/release python tests/data/release-1/make.py
"""

import contextlib
import io
import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import diffusers
import numpy as np
import released_files as released
import released_interface as interface
import torch
import transformers as hf

import builders
import latentcache as lc
import models

HERE = Path(__file__).resolve().parent
CODE = ["released_encoders.py", "released_policy.py"]
TINY = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
VISION = {**TINY, "patch_size": 4, "image_size": 8, "initializer_range": 0.3}
TEXT = {**TINY, "vocab_size": 32, "max_position_embeddings": 8, "pad_token_id": 0}
TEXT |= {"bos_token_id": 2, "eos_token_id": 1}
T5 = {"vocab_size": 32, "d_model": 4, "d_kv": 4, "d_ff": 4, "num_heads": 1, "num_layers": 1}


def write_models(folder):
    torch.manual_seed(0)
    made = {
        "dinov2": hf.Dinov2Model(hf.Dinov2Config(**VISION)),
        "registers": hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**VISION)),
        "dinov3": hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**VISION, num_register_tokens=2)),
        "vit": hf.ViTModel(hf.ViTConfig(**VISION), add_pooling_layer=False),
        "clip": hf.CLIPModel(
            hf.CLIPConfig(vision_config=VISION, text_config=TEXT, projection_dim=2)
        ),
        "siglip": hf.SiglipModel(hf.SiglipConfig(vision_config=VISION, text_config=TEXT)),
        "resnet": hf.ResNetModel(
            hf.ResNetConfig(embedding_size=2, hidden_sizes=[4], depths=[1], layer_type="basic")
        ),
        "vae": diffusers.AutoencoderKL(
            block_out_channels=(2,),
            latent_channels=1,
            norm_num_groups=1,
            mid_block_add_attention=False,
        ),
        "t5": hf.T5EncoderModel(hf.T5Config(**T5)),
        "wan/vae": diffusers.AutoencoderKLWan(
            base_dim=2,
            z_dim=2,
            dim_mult=[1, 1, 1, 1],
            num_res_blocks=1,
            latents_mean=[0.1, -0.2],
            latents_std=[0.5, 1.5],
        ),
        "wan/text_encoder": hf.UMT5EncoderModel(hf.UMT5Config(**T5)),
        "vlm": hf.LlavaForConditionalGeneration(
            hf.LlavaConfig(
                vision_config=hf.CLIPVisionConfig(**VISION),
                text_config=hf.LlamaConfig(vocab_size=32, initializer_range=0.3, **TINY),
                image_token_index=3,
                vision_feature_layer=-1,
            )
        ),
    }
    for name, model in made.items():
        model.save_pretrained(folder / name)
    for name in ("clip", "siglip", "t5", "wan/tokenizer"):
        models.tokenizer().save_pretrained(folder / name)
    (folder / "wan/model_index.json").write_text(json.dumps({"_class_name": "WanPipeline"}))
    processor = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7], "size": 8}
    (folder / "resnet/preprocessor_config.json").write_text(json.dumps(processor | {"resample": 2}))
    hf.LlavaProcessor(
        hf.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8),
        models.tokenizer(ends=False, extra=["<image>"], padding_side="left"),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=models._CHAT,
    ).save_pretrained(folder / "vlm")


def write_datasets(folder):
    episodes = [
        builders.episode(0, 5, size=(16, 16), task="push the cube"),
        builders.episode(1, 10, size=(16, 16), segments=[(0, 5, "lift it"), (5, 10, "pull")]),
        builders.episode(2, 6, size=(16, 16), task="open the drawer"),
    ]
    builders.write_lerobot(folder / "episodes", episodes)
    builders.write_labels(folder / "samples/train.json", builders.samples(3))
    latents, actions = np.random.default_rng(0).normal(size=(2, 9, 2)).astype(np.float32)
    actions[3, 0] = np.nan
    builders.write_flat_npy(folder / "latents", latents, actions, np.array([4, 5]))


def write_caches(root):
    for command in released.COMMANDS.values():
        assert (done := released.run(*command.split())).code == 0, done.err
    for cache in Path("caches").iterdir():
        lc.gc(cache, keep=0)
        # Notes only save time, and they name this machine's files. So do the manifest's hints.
        for name in ("notes", "parts", "jobs"):
            shutil.rmtree(cache / name, ignore_errors=True)
        for file in cache.glob("versions/*.json"):
            file.write_text(file.read_text().replace(str(root), "/nowhere"))


def write_pickle(name, value):
    """Paths are stored relative to this folder, so that the pickle loads in any copy of it."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            if isinstance(value, Path) and value.is_absolute():
                return type(value), (os.path.relpath(value),)
            return NotImplemented

    Pickler(written := io.BytesIO()).dump(value)
    Path(f"pickles/{name}.pkl").write_bytes(written.getvalue())


def write_samplers(expected):
    for name in released.SAMPLERS:
        samples = released.samples(name)
        batches = samples.batches(2, seed=3, epoch=1, epochs=2)
        expected["batches"][name] = [released.plain(next(batches))]
        expected["states"][name] = batches.state_dict()
        expected["batches"][name].append(released.plain(next(batches)))
        write_pickle(f"samples-{name}", samples)
    training, validation = lc.open("caches/episodes").split([2])
    training.stats("action")
    write_pickle("cache", (training, validation))
    write_pickle("fields", {name: released.fields(name) for name in released.SAMPLERS})
    write_pickle("stats", lc.Stats([1, 2], [4, 8]))


def write_sets(expected):
    """The set keeps two policies. Of a second set, only each family's `encoder.pt` is kept."""
    runs = {
        "dinov2": {
            "encoder": "models/dinov2",
            "text_encoder": "models/t5",
            "encode": {"pool": "2x2"},
            "normalize": {"action": {"mean": [100, -100], "std": 50}},
        },
        "blocks": {
            "cache": "caches/episodes",
            "encoder": "blocks",
            "normalize": {"action": "zscore"},
        },
    }
    options = {"allow_pickle": True, "write_pickles": True, "trust_code": True}
    lc.build_bundle(released.write_set(Path(), runs), "set", **options)
    runs = {name: {"cache": "caches/episodes", "encoder": name} for name in released.FAMILIES}
    runs["vae"]["views"] = ["top/mu"]
    lc.build_bundle(released.write_set(Path(), runs), "families", **options)
    for name in released.FAMILIES:
        shutil.copyfile(f"families/{name}_e0001/encoder.pt", f"pickles/encoder-{name}.pt")
    # diffusers notes the folder that it loaded the VAE from, which is one of this machine's.
    posterior = torch.load("pickles/encoder-vae.pt", weights_only=False)
    posterior.vae.register_to_config(_name_or_path="/nowhere")
    torch.save(posterior, "pickles/encoder-vae.pt")
    for name, file in released.ENCODER_PICKLES.items():
        with released.importable(*Path("set").glob("encoders/*/runtime")):
            expected["encoder.pt"][name] = released.call_pickled(file)
    for label in released.POLICIES:
        expected["actions"][label] = released.drive(f"set/{label}")
        with released.importable("set/runtime"):
            expected["policy.pt"][label] = released.call_pickled(f"set/{label}/policy.pt")
    expected["actions"]["bundle-1"] = released.drive_bundle_1()


def main():
    assert lc.__version__ == "0.1.0"
    expected = {name: {} for name in ("batches", "states", "actions", "encoder.pt", "policy.pt")}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name in CODE:
            shutil.copyfile(HERE / name, name)
        Path("pickles").mkdir()
        write_models(Path("models"))
        write_datasets(Path("datasets"))
        write_caches(Path.cwd())
        expected["caches"] = {n: released.describe_cache(f"caches/{n}") for n in released.CACHES}
        for name in ("models", "datasets", "caches"):
            shutil.copytree(name, HERE / name)
        write_samplers(expected)
        write_sets(expected)
        for name in ("pickles", "set"):
            shutil.copytree(name, HERE / name, ignore=shutil.ignore_patterns("__pycache__"))
    write_json(HERE / "expected.json", expected)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(released.copy_to(scratch)):
        parts = {name: describe() for name, describe in interface.PARTS.items()}
    write_json(HERE / "interface.json", parts)


def write_json(file, sections):
    """Each entry of a section gets one line."""
    blocks = [
        f"{json.dumps(title)}: {{\n"
        + ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in part.items())
        + "\n}"
        for title, part in sections.items()
    ]
    file.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    main()
