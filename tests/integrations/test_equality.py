"""Training from a cache gives the losses and weights of stock `lerobot-train`."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from lerobot_runs import (
    ACT,
    DIFFUSION,
    TOP,
    WRIST,
    assert_same_training,
    freeze_resnets,
    narrow_paligemma,
    saved_config,
    write_dataset,
)

import latentcache as lc

pytestmark = pytest.mark.lerobot
AUGMENTED = "--dataset.image_transforms.enable=true"


def test_smolvla(stock, cached, smolvla, capsys):
    expected, found = stock(*smolvla, "--steps=20"), cached(*smolvla, "--steps=20")

    assert_same_training(found, expected)
    assert len(found.losses) == 20
    assert saved_config(found) == saved_config(expected)
    files = [file for file in found.checkpoint.rglob("*") if file.is_file()]
    assert len(files) == sum(file.is_file() for file in expected.checkpoint.rglob("*"))
    assert not [file for file in files if b"latentcache" in file.read_bytes()]
    printed = capsys.readouterr().err
    assert "Checked one batch against real pixels" in printed
    assert "times as fast" in printed


@pytest.mark.parametrize("name", ["pi0", "pi05"])
def test_pi0_with_gradient_checkpointing_and_a_held_out_loss(stock, cached, smolvlm, name):
    flags = [f"--policy.type={name}", f"--policy.text_tokenizer_name={smolvlm}"]
    flags += ["--policy.train_expert_only=true", "--policy.gradient_checkpointing=true"]
    flags += ["--policy.image_resolution=[28,28]", "--policy.empty_cameras=1"]
    flags += ["--policy.chunk_size=4", "--policy.n_action_steps=4", "--policy.dtype=float32"]
    flags += ["--policy.scheduler_warmup_steps=1", "--policy.optimizer_lr=1e-3", "--steps=20"]
    flags += ["--dataset.eval_split=0.3", "--eval_steps=20", "--max_eval_samples=4"]

    with narrow_paligemma(name):
        assert_same_training(cached(*flags), stock(*flags))


@pytest.mark.parametrize("policy", [ACT, DIFFUSION], ids=["act", "diffusion"])
def test_a_frozen_resnet(stock, cached, policy, capsys):
    expected = stock(*policy, "--steps=20", change_policy=freeze_resnets)

    assert_same_training(cached(*policy, "--steps=20", "--freeze"), expected)
    assert "--freeze changes what is trained" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [[*ACT, AUGMENTED], [*DIFFUSION, "--policy.crop_shape=[40,40]"]],
    ids=["augmentation", "random-crop"],
)
def test_frames_with_training_vision(stock, cached, flags, capsys):
    expected = stock(*flags, "--steps=20")

    assert_same_training(cached(*flags, "--steps=20", "--frames"), expected, tolerance=0)
    assert "The rows of 42 frames take 774 kB" in capsys.readouterr().err  # 42 * 2 * 48 * 64 * 3


def test_one_call_for_all_cameras_and_steps_with_their_own_statistics(stock, cached):
    flags = [
        *DIFFUSION,
        *("--policy.use_separate_rgb_encoder_per_camera=false", "--policy.n_obs_steps=3"),
        *("--policy.crop_shape=[40,40]", "--policy.crop_is_random=false"),
        *("--dataset.use_imagenet_stats=false", "--batch_size=16"),  # The last batch is smaller.
    ]

    assert_same_training(cached(*flags, "--freeze"), stock(*flags, change_policy=freeze_resnets))


def test_renamed_reordered_and_empty_cameras(stock, cached, smolvla):
    base = stock(*smolvla, "--steps=1").checkpoint / "pretrained_model"
    config = json.loads((base / "config.json").read_text())
    features = config["input_features"]
    for name, camera in (("one", TOP), ("two", WRIST)):
        features[f"observation.images.{name}"] = features.pop(camera)
    (base / "config.json").write_text(json.dumps(config))
    renamed = {TOP: "observation.images.two", WRIST: "observation.images.one"}
    flags = f"--policy.path={base}", f"--rename_map={json.dumps(renamed)}"
    flags += ("--policy.empty_cameras=1",)

    assert_same_training(cached(*flags), stock(*flags))


def test_a_held_out_loss(stock, cached):
    flags = [*DIFFUSION, "--dataset.eval_split=0.3"]
    flags += ["--eval_steps=2", "--max_eval_samples=8"]

    found = cached(*flags, "--freeze")

    assert_same_training(found, stock(*flags, change_policy=freeze_resnets))
    assert len(found.losses) == 3 + 3  # The 8 held-out samples make three batches.


def test_only_the_chosen_episodes_are_encoded(stock, cached, cache, smolvla):
    flags = [*smolvla, "--dataset.episodes=[3,1]"]

    assert_same_training(cached(*flags), stock(*flags))
    assert lc.open(cache).episodes == [1, 3]


def test_embedded_images(stock, cached, smolvla, tmp_path):
    root = f"--dataset.root={write_dataset(tmp_path / 'images', 'image', (5, 6))}"

    assert_same_training(cached(*smolvla, root), stock(*smolvla, root))
    for flags in ([*ACT, root, AUGMENTED], [*DIFFUSION, root]):
        assert_same_training(cached(*flags, "--frames"), stock(*flags), tolerance=0)


@pytest.mark.parametrize(
    "flag", ["--policy.load_vlm_weights=true", "--accelerator.mixed_precision=bf16"]
)
def test_bfloat16_is_stored_as_it_is(stock, cached, cache, smolvla, flag):
    assert_same_training(cached(*smolvla, flag), stock(*smolvla, flag), tolerance=0.02)
    assert lc.open(cache).read("smolvla-top/top", 0).dtype.name == "bfloat16"


def test_frozen_names_a_method_of_any_policy(stock, cached, cache):
    def freeze(policy):
        freeze_resnets(policy)
        policy.diffusion.rgb_encoder.requires_grad_(False)

    with mock.patch.dict("latentcache.integrations.lerobot.refusals.KNOWN_POLICIES", clear=True):
        refused = cached(*DIFFUSION, "--freeze")
        found = cached(
            *DIFFUSION,
            "--freeze",
            "--frozen",
            "diffusion.rgb_encoder.forward",
            change_policy=freeze,
        )

    assert refused.code == 2
    assert_same_training(found, stock(*DIFFUSION, change_policy=freeze))
    assert lc.open(cache).read("diffusion-top/top", 0).shape == (9, 64)


def test_no_step_decodes_or_runs_the_frozen_module(cached, smolvla):
    from lerobot.datasets import dataset_reader
    from lerobot.scripts import lerobot_train

    used, decode, cycle = [], dataset_reader.decode_video_frames, lerobot_train.cycle

    def watch(policy):
        tower = policy.model.vlm_with_expert.get_vlm_model().vision_model
        tower.register_forward_hook(lambda *_: used.append("tower"))

    with (
        mock.patch.object(lerobot_train, "cycle", lambda x: used.append("training") or cycle(x)),
        mock.patch.object(
            dataset_reader,
            "decode_video_frames",
            lambda *args, **options: used.append("decoder") or decode(*args, **options),
        ),
    ):
        cached(*smolvla, "--steps=16", "--batch_size=4", change_policy=watch)

    assert set(used[:-1]) == {"tower", "decoder"}
    assert used[-1] == "training"


def test_evaluation_in_a_simulator_uses_the_real_module(stock, cached):
    from lerobot.scripts import lerobot_train

    actions = []

    def roll_out(policy, preprocessor, **_):
        pixels = torch.linspace(0, 1, 3 * 48 * 64).view(1, 3, 48, 64)
        policy.eval().reset()
        observation = {TOP: pixels, WRIST: 1 - pixels, "observation.state": torch.ones(1, 2)}
        actions.append(policy.select_action(preprocessor(observation)))
        return {"overall": {"eval_s": 0, "avg_sum_reward": 0, "pc_success": 0}}

    flags = [*ACT, "--env.type=pusht", "--env_eval_freq=2"]
    with mock.patch.multiple(lerobot_train, eval_policy_all=roll_out, make_env=lambda *_, **__: {}):
        assert_same_training(
            cached(*flags, "--freeze"), stock(*flags, change_policy=freeze_resnets)
        )

    torch.testing.assert_close(*actions)


def test_frames_are_lerobots_own_for_video_in_bt709(cached, cache, tmp_path):
    import av
    from lerobot.datasets import LeRobotDataset

    root = write_dataset(tmp_path / "bt709", lengths=(6,))
    for file in root.glob("videos/*/*/*.mp4"):
        with av.open(file) as video:
            frames = [frame.to_ndarray(format="rgb24") for frame in video.decode()]
        with av.open(file, "w") as video:
            stream = video.add_stream("libx264", 10, width=64, height=48)
            stream.codec_context.colorspace = 1
            for frame in (*frames, None):
                video.mux(
                    stream.encode(None if frame is None else av.VideoFrame.from_ndarray(frame))
                )

    assert cached(*ACT, "--frames", f"--dataset.root={root}").code == 0

    dataset = LeRobotDataset("lab/pick", root, video_backend="pyav", return_uint8=True)
    expected = np.stack([dataset[frame][TOP] for frame in range(6)])
    np.testing.assert_array_equal(lc.open(cache).read("frames/top", 0), expected)
