"""Builds tiny datasets and policies with LeRobot itself, and runs both trainers in this process."""

import importlib
import json
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

import models
from latentcache.cli import run

TOP, WRIST = "observation.images.top", "observation.images.wrist"
LENGTHS = (9, 12, 10, 11)
COMMON = [
    "--trackio.enable=false",
    "--trackio.push_to_hub=false",
    "--policy.push_to_hub=false",
    "--dataset.video_backend=pyav",
    "--dataset.repo_id=lab/pick",
    "--policy.device=cpu",
    "--batch_size=3",
    "--num_workers=0",
    "--steps=3",
]
ACT = [
    "--policy.type=act",
    "--policy.pretrained_backbone_weights=null",
    "--policy.vision_backbone=resnet_narrow",
    *("--policy.dim_model=16", "--policy.n_heads=2", "--policy.dim_feedforward=16"),
    *("--policy.n_encoder_layers=1", "--policy.n_vae_encoder_layers=1"),
    *("--policy.chunk_size=4", "--policy.n_action_steps=4", "--policy.optimizer_lr=1e-3"),
]
DIFFUSION = [
    "--policy.type=diffusion",
    "--policy.pretrained_backbone_weights=null",
    "--policy.vision_backbone=resnet_narrow",
    *("--policy.down_dims=[16,32]", "--policy.diffusion_step_embed_dim=8"),
    *("--policy.horizon=4", "--policy.n_action_steps=2", "--policy.drop_n_last_frames=1"),
    *("--policy.scheduler_warmup_steps=1", "--policy.optimizer_lr=1e-3"),
    "--policy.num_inference_steps=2",
]


def smolvla(vlm):
    return [
        *("--policy.type=smolvla", f"--policy.vlm_model_name={vlm}", "--policy.num_vlm_layers=2"),
        *("--policy.resize_imgs_with_padding=[32,32]", "--policy.expert_width_multiplier=0.5"),
        *("--policy.chunk_size=4", "--policy.n_action_steps=4"),
        *("--policy.scheduler_warmup_steps=1", "--policy.optimizer_lr=1e-3"),
    ]


def narrow_resnet(*, weights, norm_layer=torch.nn.BatchNorm2d, **_):
    """Return a model with a ResNet's layers as ACT and Diffusion use them, but few weights."""
    from collections import OrderedDict

    from torch import nn

    layers = {
        "conv1": nn.Conv2d(3, 16, 7, stride=4, padding=3),
        "bn1": norm_layer(16),
        "relu": nn.ReLU(),
        "layer4": nn.Conv2d(16, 16, 3, stride=4, padding=1),
        "avgpool": nn.Identity(),
        "fc": nn.Linear(16, 1),
    }
    return nn.Sequential(OrderedDict(layers))


def write_dataset(root, kind="video", lengths=LENGTHS, seed=0, wrist_size=(48, 64)):
    """Record episodes in which every frame of every camera is another picture."""
    from lerobot.configs import RGBEncoderConfig
    from lerobot.datasets import LeRobotDataset

    camera = {"dtype": kind, "shape": (48, 64, 3), "names": ["height", "width", "channels"]}
    vector = {"dtype": "float32", "shape": (2,), "names": ["x", "y"]}
    height, width = wrist_size
    wrist = camera | {"shape": (height, width, 3)}
    features = {TOP: camera, WRIST: wrist, "observation.state": vector, "action": vector}
    dataset = LeRobotDataset.create(
        "lab/pick", 10, features, root=root, rgb_encoder=RGBEncoderConfig(vcodec="h264")
    )
    random = np.random.default_rng(seed)
    for episode, length in enumerate(lengths):
        for _ in range(length):
            blocks = random.integers(0, 256, (2, 6, 8, 3), np.uint8).repeat(8, 1).repeat(8, 2)
            state, action = random.normal(size=(2, 2)).astype(np.float32)
            task = ("push the cube", "lift it")[episode % 2]
            frame = {
                TOP: blocks[0],
                WRIST: blocks[1, :height, :width] // 2,
                "observation.state": state,
            }
            dataset.add_frame(frame | {"action": action, "task": task})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return root


def write_smolvlm(folder, patch_size=8, text_width=32):
    """Write a narrow SmolVLM with random weights, and its processor. It takes 32x32 pixels."""
    import transformers

    torch.manual_seed(0)
    width = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.SmolVLMConfig(
        vision_config={"image_size": 32, "patch_size": patch_size, "num_hidden_layers": 1, **width},
        text_config={"model_type": "llama", "vocab_size": 64, "num_hidden_layers": 2, **width}
        | {"num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0, "hidden_size": text_width},
        scale_factor=2,
        pad_token_id=0,
    )
    transformers.SmolVLMForConditionalGeneration(config).save_pretrained(folder)
    tokens = {"fake_image_token": "<fake>", "global_image_token": "<global>"}
    models.tokenizer(extra=tokens.values(), extra_special_tokens=tokens).save_pretrained(folder)
    # SmolVLA reads only two token numbers from the processor, and the real one needs num2words.
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(), transformers.AutoTokenizer.from_pretrained(folder)
    ).save_pretrained(folder)
    return folder


def narrow_paligemma(name):
    """Return a context in which pi0 or pi05 has a few thousand weights. No flag sets their size."""
    module = importlib.import_module(f"lerobot.policies.{name}.modeling_{name}")
    paligemma = module.PaliGemmaForConditionalGenerationWithPiGemma
    expert = module.PiGemmaForCausalLM

    def make_paligemma(config):
        vision = {"hidden_size": 16, "intermediate_size": 16, "projection_dim": 32}
        config.vision_config.update(vision | {"num_hidden_layers": 1, "num_attention_heads": 2})
        config.text_config.vocab_size = 64
        return paligemma(config=config)

    def make_expert(config):
        config.vocab_size = 64
        return expert(config=config)

    return mock.patch.multiple(
        module,
        get_gemma_config=lambda _: module.GemmaConfig(32, 2, 32, 8, 1, 4),
        PaliGemmaForConditionalGenerationWithPiGemma=make_paligemma,
        PiGemmaForCausalLM=make_expert,
    )


def freeze_resnets(policy):
    """Freeze the backbones of a stock run by hand, as the oracle for `--freeze`."""
    for name, module in policy.named_modules():
        if name.endswith("backbone"):
            module.requires_grad_(False).eval()
            module.train = lambda mode=True: None


def train(output, flags, *, cache=None, change_policy=None):
    """Run stock `lerobot-train`, or ours if a cache is given, and return what it computed.

    `change_policy` is called with the policy as soon as the optimizer has been made.
    """
    import torchvision
    from accelerate.state import AcceleratorState
    from lerobot.scripts import lerobot_train as script

    losses, result = [], SimpleNamespace(output=Path(output), code=0)
    make_optimizer = script.make_optimizer_and_scheduler

    def record(policy, args, returned):
        if result.started:
            losses.append(returned[0].item())

    def make_optimizer_and_scheduler(cfg, policy):
        made, result.policy, result.started = make_optimizer(cfg, policy), policy, False
        if change_policy:
            change_policy(policy)
        policy.register_forward_hook(record)
        return made

    def cycle(loader):
        result.started = True
        return stock_cycle(loader)

    stock_cycle = script.cycle
    is_resumed = "--resume=true" in flags
    words = [*([] if is_resumed else [*COMMON, f"--output_dir={output}"]), *flags]
    with ExitStack() as stack:
        stack.callback(AcceleratorState._reset_state, True)
        stack.enter_context(mock.patch.dict("os.environ"))
        # Collecting the help of LeRobot's 2,500 flags would take most of a run's time.
        stack.enter_context(mock.patch("draccus.wrappers.field_wrapper.FieldWrapper.help", ""))
        stack.enter_context(
            mock.patch.object(torchvision.models, "resnet_narrow", narrow_resnet, create=True)
        )
        stack.enter_context(
            mock.patch.multiple(
                script, make_optimizer_and_scheduler=make_optimizer_and_scheduler, cycle=cycle
            )
        )
        if cache:
            result.code = run(["lerobot-train", "--cache", str(cache), *words])
        else:
            stack.enter_context(mock.patch.object(sys, "argv", ["lerobot-train", *words]))
            script.main()
    result.losses = losses
    result.checkpoint = result.output / "checkpoints/last"
    return result


def assert_same_training(found, expected, tolerance=1e-4):
    """Compare every loss, the saved weights, and the saved state of the random generators."""
    from safetensors.torch import load_file

    assert found.code == 0
    assert found.losses
    np.testing.assert_allclose(found.losses, expected.losses, rtol=tolerance)
    for file in expected.checkpoint.glob("*/*.safetensors"):
        if "optimizer" not in file.name:
            ours = load_file(found.checkpoint / file.relative_to(expected.checkpoint))
            torch.testing.assert_close(ours, load_file(file), rtol=tolerance, atol=10 * tolerance)


def saved_config(result):
    config = json.loads((result.checkpoint / "pretrained_model/train_config.json").read_text())
    return config | {"output_dir": None}
