"""Tolerances follow the type that a model really computes in."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

import latentcache as lc
from latentcache.encoders.precision import observe_precision
from latentcache.store.directory import CacheDir
from support import encode

FACTORY = """
import torch

def load():
    layer = torch.nn.Conv2d(3, 32, 8, 8, bias=False)
    layer.weight.data = (torch.arange(6144) ** 2 % 101 - 50).reshape(32, 3, 8, 8) / 256
    return torch.nn.Sequential(layer, torch.nn.GroupNorm(4, 32), torch.nn.GELU()).bfloat16()
"""


class Net(torch.nn.Module):
    """A convolution. Its output is multiplied by `scale`, which stands for rounding or an edit."""

    def __init__(self, autocast=None, scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.autocast, self.scale = torch.nn.Conv2d(3, 4, 8, 8), autocast, scale

    def forward(self, pixels):
        with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
            return self.layer(pixels).float() * self.scale


MODELS = {
    "weights": lambda scale=1.0: Net(scale=scale).bfloat16(),
    "autocast": partial(Net, torch.bfloat16),
}


@pytest.fixture
def run(tmp_path, cache):
    (tmp_path / "noise").mkdir()
    frames = np.random.default_rng(0).integers(0, 256, (2, 3, 16, 16, 3), np.uint8)
    np.save(tmp_path / "noise/frames.npy", frames)
    return partial(encode, tmp_path / "noise", cache, device="cpu")


@pytest.fixture
def upgrade_torch(monkeypatch):
    return partial(monkeypatch.setattr, torch, "__version__", type(torch.__version__)("2.99.1"))


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_autocast_inside_forward_is_seen(dtype):
    with observe_precision() as seen:
        assert Net(dtype)(torch.ones(1, 3, 8, 8)).dtype == torch.float32

    assert getattr(torch, seen.precision) == (dtype or torch.float32)


@pytest.mark.parametrize("model", MODELS)
def test_another_torch_reuses_a_half_precision_cache(model, run, cache, upgrade_torch):
    run(MODELS[model]())
    assert CacheDir(cache).published().encoders["blocks"].hint["precision"] == {
        "frames": "bfloat16"
    }

    upgrade_torch()

    assert run(MODELS[model](scale=1.03)).encoded == 0
    assert lc.verify(cache, reencode=2, encoder=MODELS[model](scale=1.03), device="cpu").ok
    with pytest.raises(lc.MismatchError, match="canary"):
        run(MODELS[model](scale=1.2))


def test_the_recorded_precision_holds_where_autocast_does_nothing(run, upgrade_torch):
    run(Net(torch.bfloat16))
    upgrade_torch()

    assert run(Net()).encoded == 0


@pytest.mark.parametrize("model", MODELS)
def test_the_same_kernels_get_a_narrow_tolerance(model, run):
    run(MODELS[model]())

    with pytest.raises(lc.MismatchError, match="canary"):
        run(MODELS[model](scale=1.03))


def test_float32_is_held_to_float32_on_any_torch(run, upgrade_torch):
    run(Net())
    with pytest.raises(lc.MismatchError, match="canary"):
        run(Net(torch.bfloat16))

    upgrade_torch()

    with pytest.raises(lc.MismatchError, match="canary"):
        run(Net(scale=1.001))


def test_the_smallest_edit_of_a_half_precision_factory_is_caught(run, tmp_path):
    (file := tmp_path / "encoder.py").write_text(FACTORY)
    run(f"{file}:load")
    file.write_text(FACTORY + "# A remark.\n")
    assert run(f"{file}:load").encoded == 0

    file.write_text(FACTORY.replace("GELU()", "GELU('tanh')"))

    with pytest.raises(lc.MismatchError, match="canary"):
        run(f"{file}:load")


@pytest.mark.slow
def test_other_cpu_kernels_reuse_a_bfloat16_cache(run, tmp_path, cache):
    (file := tmp_path / "encoder.py").write_text(FACTORY)
    run(f"{file}:load")
    words = ["encode", tmp_path / "noise", cache, "--encoder", f"{file}:load", "--as", "blocks"]
    kernels = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41"}

    done = subprocess.run(
        [sys.executable, "-m", "latentcache", *words, "--device", "cpu", "--json"],
        env=os.environ | kernels,
        capture_output=True,
        text=True,
    )

    assert '"reused": 2' in done.stdout, done.stderr


def test_another_torch_reuses_wans_video_and_its_half_precision_texts(
    wan, dataset, cache, upgrade_torch
):
    options = {"size": 16, "precision": "bfloat16", "episodes": 0, "cameras": "top"}
    run = partial(encode, dataset, cache, wan, device="cpu", **options)
    run()

    upgrade_torch()

    result = run()
    assert (result.frames, result.texts, result.recipe_changes) == (0, 0, [])
