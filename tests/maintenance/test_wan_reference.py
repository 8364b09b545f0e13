"""References are made by diffusers and transformers directly, each with one usual mistake."""

from fractions import Fraction

import numpy as np
import pytest
import torch

import latentcache as lc
import models
from builders import TOP, episode, write_lerobot
from support import encode_wan

TEXT = "lift the red cube"


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    made = episode(0, 30, size=(80, 112), segments=[(6, 24, TEXT)])
    made.frames = made.frames // 2 + np.random.default_rng(0).integers(
        0, 128, made.frames.shape, "u1"
    )
    return write_lerobot(tmp_path_factory.mktemp("scene"), [made], codec="png"), made.frames


@pytest.fixture
def reference(scene, wan, tmp_path):
    def write(frames=scene[1][6:24:2], mode="bilinear", edit=lambda z: z, **fields):
        latents = edit(models.wan_latents(wan, frames, (32, 64), mode))
        saved = {
            "latent": latents.permute(0, 2, 3, 1).reshape(-1, 48).bfloat16(),
            "latent_num_frames": 3,
            "latent_height": 2,
            "latent_width": 4,
            "frame_ids": np.arange(6, 24, 2),
            "start_frame": np.int64(6),
            "text": TEXT,
            "text_emb": models.wan_text(wan, TEXT).bfloat16(),
        }
        (tmp_path / TOP).mkdir(exist_ok=True)
        torch.save(saved | fields, file := tmp_path / TOP / "episode_000000_6_24.pth")
        return file

    return write


@pytest.fixture
def check(scene, wan, cli):
    return lambda file, *words: cli(
        "verify", "--against", file, "--source", scene[0], "--encoder", wan, *words
    )


def test_a_right_reference_passes_without_a_cache_and_with_one(
    reference, check, scene, wan, cache, cli
):
    file = reference()
    encode_wan(scene[0], cache, wan, size="32x64", stride=2)

    for passed in check(file, "--json"), cli("verify", cache, "--against", file, "--json"):
        assert passed.code == 0
        assert [part["part"] for part in passed.json()["against"]] == ["text", "video"]
        assert all(part["relative_error"] < 2e-3 for part in passed.json()["against"])


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda f: {"edit": lambda z: 10 * z + 5}, "scale or offset: the reference is 10 * z +5"),
        (lambda f: {"edit": lambda z: z * torch.linspace(1, 2, 48)[:, None, None]}, "each channel"),
        (lambda f: {"frames": f[6:24:2, ..., ::-1]}, "channel order"),
        (lambda f: {"frames": f[7:25:2]}, "frame shift: the reference starts at frame 7, not 6"),
        (lambda f: {"frame_ids": list(range(0, 18, 2))}, "start at 0, before its segment"),
        (lambda f: {"frames": f[11:29:2]}, "starts at frame 11, not 6"),
        (lambda f: {"mode": "bicubic"}, "the resize: the reference's is bicubic"),
        (lambda f: {"frames": f[6:24:2, ::-1]}, "upside down"),
        (lambda f: {"mode": "area"}, "the resize: pass --interpolation area"),
        (lambda f: {"edit": lambda z: z.flip(1)}, "other weights"),
    ],
)
def test_a_wrong_video_fails_with_its_cause(mistake, cause, reference, check, scene):
    failed = check(reference(**mistake(scene[1])))

    assert failed.code == 1 and cause in failed.out and "The text" not in failed.out


def test_text_padded_the_other_way_fails(reference, check, wan, tmp_path):
    kept, zeroed = models.wan_text(wan, TEXT, zero=False), models.wan_text(wan, TEXT)
    torch.save(models.wan_text(wan, "", zero=False), tmp_path / "empty_emb.pt")

    for failed in (
        check(reference(text_emb=kept)),
        check(reference(text_emb=zeroed.roll(-5, 0))),
        check(reference(), "--text-padding", "model"),
        check(tmp_path / "empty_emb.pt"),
    ):
        assert failed.code == 1 and "text padding" in failed.out and "The video" not in failed.out
    assert check(reference(text_emb=kept.numpy()), "--text-padding", "model").code == 0


def test_a_cache_of_another_size_or_stride_fails(reference, scene, wan, cache):
    encode_wan(scene[0], cache, wan, size=32, stride=2, name="small")
    encode_wan(scene[0], cache, wan, size="32x64", name="dense")

    for name, cause in ("small", "the resize"), ("dense", "--stride 2"):
        [problem] = lc.verify(cache, against=reference(), name=name, progress=False).problems
        assert cause in problem


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"fps": Fraction(15)}, "pickled fractions.Fraction"),
        ({"frame_ids": np.array([6, None])}, "could run code"),
        ({"frame_ids": [6, 8, 9]}, "do not ascend evenly"),
        ({"latent_width": 5}, "not a lingbot-va latent file"),
        ({"frame_ids": list(range(20, 38, 2))}, "frame 36 of episode 0, which has 30"),
    ],
)
def test_an_unusable_reference_is_explained(fields, message, reference, check):
    refused = check(reference(**fields))

    assert refused.code == 1 and message in refused.err
