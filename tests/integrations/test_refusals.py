"""A run that a cache would change is refused before it trains, with the flag to change."""

import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from lerobot_runs import ACT, DIFFUSION, TOP, assert_same_training, write_dataset
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.lerobot


@pytest.fixture
def refused(cached, capsys):
    """A function that runs the command, requires that it trains nothing, and returns its error."""

    def run(*flags, **options):
        result = cached(*flags, **options)
        assert result.code in (1, 2)
        assert not result.losses
        assert not result.output.exists()
        return capsys.readouterr().err.rpartition("error: ")[2]

    return run


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (ACT, "Pass --freeze"),
        (DIFFUSION, "Pass --freeze"),
        ([*ACT, "--dataset.image_transforms.enable=true"], "image_transforms.enable=false"),
        ([*DIFFUSION, "--freeze", "--policy.crop_shape=[40,40]"], "--policy.crop_is_random=false"),
        ([*DIFFUSION, "--freeze", "--policy.compile_model=true"], "--policy.compile_model=false"),
        ([*ACT, "--freeze", "--parallelism.dp_shard=2"], "--parallelism.dp_shard=1"),
        ([*ACT, "--frames", "--dataset.streaming=true"], "--dataset.streaming=false"),
        (["--policy.type=vqbet"], "--frozen PATH"),
        ([*ACT, "--frozen", "model.backbon"], "action_head, backbone, decoder"),
        ([*ACT, "--freeze", "--frozen", "model.vae_encoder_action_input_proj"], "No camera's"),
        ([*ACT, "--freeze", "--frozen", "model.encoder"], "nothing but images"),
        ([*ACT, "--freeze", "--eval_steps=1"], "LeRobot refuses its flags: eval_steps > 0"),
    ],
)
def test_flags(refused, cache, flags, remedy):
    assert remedy in refused(*flags)
    assert not cache.exists()


def test_a_run_on_another_machine(refused):
    with mock.patch("lerobot.scripts.lerobot_train.submit_to_hf", autospec=True) as submit:
        assert "--job.target" in refused(*ACT, "--frames", "--job.target=a10g-small")
    submit.assert_not_called()


def test_a_connector_that_trains(refused, smolvla):
    assert "--policy.train_expert_only=true" in refused(
        *smolvla, "--policy.train_expert_only=false"
    )


def test_lora_is_refused_in_the_tower_and_trains_as_stock_elsewhere(
    refused, stock, cached, smolvla
):
    base = stock(*smolvla).checkpoint / "pretrained_model"
    flags = [f"--policy.path={base}", "--peft.method_type=LORA", "--peft.r=2", "--steps=4"]

    assert "--peft.target_modules" in refused(*flags, r"--peft.target_modules=.*vision_model.*fc1")
    assert_same_training(cached(*flags), stock(*flags))


def test_other_weights(refused, cached, smolvla):
    assert cached(*smolvla).code == 0

    error = refused(*smolvla, "--seed=7")

    assert all(word in error for word in ("weights: ", "--replace", "--as", "--seed"))
    assert cached(*smolvla, "--seed=7", "--as", "seven").code == 0
    assert cached(*smolvla, "--seed=7", "--replace").code == 0


def test_rounding_in_bfloat16_is_no_other_recipe(cached, smolvla):
    def round_otherwise(policy):
        policy.model.vlm_with_expert.get_vlm_model().connector.register_forward_hook(
            lambda _, __, rows: rows * (1 + torch.finfo(rows.dtype).eps)
        )

    assert cached(*smolvla, "--policy.load_vlm_weights=true").code == 0
    assert (
        cached(*smolvla, "--policy.load_vlm_weights=true", change_policy=round_otherwise).code == 0
    )


def test_other_preprocessing(refused, cached):
    assert cached(*ACT, "--freeze").code == 0

    assert "the canary" in refused(*ACT, "--freeze", "--dataset.use_imagenet_stats=false")


def test_batch_statistics_in_a_frozen_module(refused):
    def freeze_only_weights(policy):
        policy.diffusion.rgb_encoder.requires_grad_(False)

    assert "Pass --freeze to hold" in refused(*DIFFUSION, change_policy=freeze_only_weights)


def test_dropout_in_a_frozen_module(refused):
    def add_dropout(policy):
        policy.model.backbone.requires_grad_(False)["relu"] = torch.nn.Dropout()

    assert "Pass --freeze to hold" in refused(*ACT, change_policy=add_dropout)


def test_pixels_that_are_also_used_elsewhere(refused):
    def leak(policy):
        def add_brightness(_, args):
            state = args[0]["observation.state"] + args[0][TOP].mean((1, 2, 3))[:, None] / 100
            return (args[0] | {"observation.state": state},)

        policy.model.register_forward_pre_hook(add_brightness)

    assert "also uses its images outside" in refused(*ACT, "--freeze", change_policy=leak)


@pytest.mark.parametrize(
    ("mix", "cause"),
    [
        (lambda batch, image: image + batch[TOP], "depends on several frames"),
        (lambda batch, image: image * batch["action"][:, :1, :1, None], "cached rows differ"),
    ],
    ids=["cameras", "action"],
)
def test_an_input_that_is_more_than_one_frame(refused, mix, cause):
    def change(policy):
        def mixed(_, args):
            images = [mix(args[0], image) for image in args[0]["observation.images"]]
            return (args[0] | {"observation.images": images},)

        policy.model.register_forward_pre_hook(mixed)

    assert cause in refused(*ACT, "--freeze", change_policy=change)


def test_gradient_checkpointing_that_calls_the_method_again(refused):
    def recompute(policy):
        for encoder in policy.diffusion.rgb_encoder:
            encoder.forward = lambda x, f=encoder.forward: checkpoint(f, x, use_reentrant=False)

    assert "gradient_checkpointing=false" in refused(
        *DIFFUSION, "--freeze", change_policy=recompute
    )


def test_too_little_disk(refused, cache):
    with mock.patch.object(shutil, "disk_usage", lambda _: SimpleNamespace(free=500_000)):
        assert "needs 774 kB of disk space, and 500 kB is free" in refused(*ACT, "--frames")
    assert not cache.exists()


def test_a_damaged_video(refused, videos, tmp_path):
    root = shutil.copytree(videos, tmp_path / "damaged")
    next(root.glob(f"videos/{TOP}/*/*.mp4")).write_bytes(b"no video")

    assert "bad episodes" in refused(*ACT, "--frames", f"--dataset.root={root}")


def test_timestamps_that_skip_a_frame(refused, videos, tmp_path):
    import pyarrow as pa
    from pyarrow import parquet

    root = shutil.copytree(videos, tmp_path / "skipping")
    table = parquet.read_table(file := next(root.glob("data/*/*.parquet")))
    times = table["timestamp"].to_numpy().copy()
    times[3] = times[4]
    column = table.column_names.index("timestamp")
    parquet.write_table(table.set_column(column, "timestamp", pa.array(times)), file)

    assert "timestamps of episode 0" in refused(*ACT, "--frames", f"--dataset.root={root}")


def test_a_dataset_that_changes_after_lerobot_has_opened_it(refused, videos, tmp_path):
    root = shutil.copytree(videos, tmp_path / "changing")
    other = write_dataset(tmp_path / "other", lengths=(12, 9, 10, 11))

    def overwrite(_):
        shutil.copytree(other, root, dirs_exist_ok=True)

    error = refused(*ACT, "--frames", f"--dataset.root={root}", change_policy=overwrite)

    assert "has changed since LeRobot opened it" in error
