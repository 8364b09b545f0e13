"""FastWAM and LingBot-VA train from cached clips as they do with their VAE in every step."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from lerobot_runs import TOP, WRIST, assert_same_training, write_dataset

import latentcache as lc
import models

pytestmark = pytest.mark.lerobot
LENGTHS = (3, 10)
"""Every clip of the first episode is padded, and the first clips of the second are whole."""


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    root = tmp_path_factory.mktemp("lerobot") / "videos"
    return write_dataset(root, lengths=LENGTHS, wrist_size=(32, 48))


@pytest.fixture
def fastwam(wan):
    """The flags of a narrow FastWAM, whose clips have the offsets 0, 2, 4, 6 and 8."""
    shared = {"hidden_dim": 24, "ffn_dim": 16, "freq_dim": 8, "text_dim": 32, "action_dim": 2}
    shared |= {"num_heads": 2, "attn_head_dim": 12, "num_layers": 1, "eps": 0.001}
    video = {"patch_size": [1, 2, 2], "in_dim": 48, "out_dim": 48, "seperated_timestep": True}
    video |= {"video_attention_mask_mode": "first_frame_causal"}
    with mock.patch("lerobot.policies.fastwam.wan.components.WAN22_DIFFUSERS_MODEL_ID", str(wan)):
        yield [
            *("--policy.type=fastwam", "--policy.dtype=float32", "--policy.image_size=[32,64]"),
            *("--policy.action_dim=2", "--policy.proprio_dim=2", "--policy.optimizer_lr=1e-3"),
            *("--policy.action_horizon=8", "--policy.n_action_steps=8"),
            *("--policy.num_video_frames=9", "--policy.action_video_freq_ratio=2"),
            f"--policy.text_encoder_model_id={wan}",
            *(f"--policy.tokenizer_model_id={wan}/tokenizer", "--policy.tokenizer_max_len=8"),
            f"--policy.video_dit_config={json.dumps(shared | video)}",
            f"--policy.action_dit_config={json.dumps(shared)}",
        ]


@pytest.fixture
def lingbot_va(wan):
    """The flags of a narrow LingBot-VA, whose clips have the offsets 0 to 7. It trains in bfloat16.

    Flex attention has no backward pass on a CPU, so plain attention stands in, with the same mask.
    """
    from torch.nn.attention.flex_attention import create_mask
    from transformers import AutoTokenizer

    def attend(query, key, value, block_mask, **_):
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(query.float(), key.float(), value.float(), block_mask).to(value.dtype)

    with (
        mock.patch.multiple(
            "lerobot.policies.lingbot_va.utils.FlexAttnFunc",
            flex_attn=attend,
            compiled_create_block_mask=lambda *args, device, **_: create_mask(*args, device=device),
        ),
        # The narrow pipeline's tokenizer is not of T5's class.
        mock.patch("lerobot.policies.lingbot_va.utils.T5TokenizerFast", AutoTokenizer),
    ):
        yield [
            *("--policy.type=lingbot_va", "--policy.attn_mode=flex"),
            *("--policy.num_attention_heads=2", "--policy.attention_head_dim=12"),
            *("--policy.text_dim=32", "--policy.freq_dim=8", "--policy.ffn_dim=16"),
            *("--policy.num_layers=1", "--policy.height=32", "--policy.width=32"),
            *("--policy.frame_chunk_size=2", "--policy.used_action_channel_ids=[0,1]"),
            *("--policy.scheduler_warmup_steps=1", "--policy.optimizer_lr=1e-3"),
            *(f"--policy.wan_pretrained_path={wan}", f"--policy.obs_cam_keys=[{WRIST},{TOP}]"),
        ]


def lerobots_latents(policy, videos):
    """Yield what the policy's own method gives for each of LeRobot's own samples."""
    from lerobot.datasets import LeRobotDataset
    from lerobot.policies.fastwam.modeling_fastwam import _stack_video_from_images

    times = [offset / 10 for offset in policy.config.observation_delta_indices]
    windows = dict.fromkeys((TOP, WRIST), times)
    dataset = LeRobotDataset("lab/pick", videos, delta_timestamps=windows, video_backend="pyav")
    for at in range(len(dataset)):
        batch = {camera: dataset[at][camera][None] for camera in windows}
        if policy.name == "fastwam":
            yield policy.model._encode_video_latents(_stack_video_from_images(batch, policy.config))
        else:
            yield policy._encode_training_latents(batch).float()


# Both see every sample once. In bfloat16, the VAE's rounding depends on the size of its batch.
@pytest.mark.parametrize(
    ("name", "epoch"),
    [("fastwam", ["--steps=5"]), ("lingbot_va", ["--steps=13", "--batch_size=1"])],
    ids=["fastwam", "lingbot_va"],
)
def test_the_latents_and_losses_are_lerobots(
    stock, cached, cache, videos, name, epoch, request, capsys
):
    flags = [*request.getfixturevalue(name), *epoch]

    expected, found = stock(*flags), cached(*flags)

    assert_same_training(found, expected)
    assert "Cached 13 clips" in capsys.readouterr().err
    rows = np.concatenate([lc.open(cache).read(f"{name}/tile", episode) for episode in (0, 1)])
    latents = torch.cat(list(lerobots_latents(expected.policy, videos)))
    np.testing.assert_allclose(rows.astype(np.float32), latents, atol=1e-5)
    assert lc.status(cache).ok


def test_only_the_cameras_that_reach_the_vae_are_cached(stock, cached, cache, lingbot_va):
    flags = [*lingbot_va, f"--policy.obs_cam_keys=[{WRIST}]", "--steps=2"]

    assert_same_training(cached(*flags), stock(*flags), tolerance=2e-3)

    assert [key for key in lc.open(cache).keys() if "/" in key] == [f"lingbot_va/{WRIST}"]  # noqa: SIM118


def test_a_rerun_reuses_the_clips_unless_the_vae_differs(cached, fastwam, tmp_path, capsys):
    flags = [*fastwam, "--steps=1", "--batch_size=1", "--dataset.episodes=[0]"]
    cached(*flags)

    assert cached(*flags, "--seed=1").code == 0
    assert "The cache is up to date: fastwam/tile" in capsys.readouterr().err
    other = str(models.write_wan(tmp_path / "other", seed=1))
    with mock.patch("lerobot.policies.fastwam.wan.components.WAN22_DIFFUSERS_MODEL_ID", other):
        assert cached(*flags).code != 0
    assert "weights: " in capsys.readouterr().err


@pytest.mark.parametrize(
    "change",
    [
        f"--policy.obs_cam_keys=[{TOP},{WRIST}]",
        "--policy.width=64",
        "--policy.action_per_frame=8",
    ],
    ids=["order of the cameras", "size", "stride"],
)
def test_clips_that_were_made_otherwise_are_not_reused(cached, lingbot_va, change, capsys):
    flags = [*lingbot_va, "--steps=1", "--batch_size=1", "--dataset.episodes=[0]"]
    assert cached(*flags).code == 0

    assert cached(*flags, change).code != 0

    assert "--replace" in capsys.readouterr().err


def test_embedded_images_held_out_episodes_and_workers(stock, cached, fastwam, tmp_path):
    images = write_dataset(tmp_path / "images", "image", lengths=(4, 3, 3, 4))
    flags = [*fastwam, f"--dataset.root={images}", "--steps=2", "--num_workers=1"]
    flags += ["--dataset.eval_split=0.5", "--eval_steps=2", "--max_eval_samples=3"]

    assert_same_training(cached(*flags), stock(*flags))
