"""Every kind of encoder gives on a GPU what it gives on the CPU.

The models are the tiny ones with random weights that `tests/data/release-1` holds.
"""

import numpy as np
import pytest
import torch

import builders
import latentcache as lc
from support import DATA, encode

pytestmark = pytest.mark.cuda
RELEASE = DATA / "release-1"
EPISODES, SAMPLES = RELEASE / "datasets/episodes", RELEASE / "datasets/samples/train.json"
FRAMES = builders.stamped(range(5), (16, 16))
ENCODERS = {
    "dinov2": ({"pool": "2x2"}, FRAMES),
    "dinov3": ({"pool": "patches", "interpolation": "aliased"}, FRAMES),
    "siglip": ({"pool": "cls", "fit": "pad"}, FRAMES),
    "resnet": ({"pool": "mean", "variants": 2}, FRAMES),
    "vae": ({"size": 4}, FRAMES),
    "wan": ({}, FRAMES),
    "t5": ({}, "push the cube"),
    "clip": ({"kind": "texts", "pool": "cls"}, "push the cube"),
    "vlm": ({"prompt": "lift"}, FRAMES[:2]),
}
"""For each model, its options and an input for `cache.encoder`."""


def assert_same_rows(found, expected):
    found, expected = lc.open(found), lc.open(expected)
    assert found.keys() == expected.keys()
    for key in expected.keys():  # noqa: SIM118
        for episode in expected.episodes:
            rows = found.read(key, episode), expected.read(key, episode)
            np.testing.assert_allclose(*rows, rtol=1e-3, atol=1e-4, err_msg=key)


def assert_same_live_output(cache, name, value):
    on_gpu, on_cpu = (lc.open(cache).encoder(name, device=device) for device in ("cuda", "cpu"))
    given = value if isinstance(value, str) else torch.as_tensor(value).cuda()
    found, expected = on_gpu(given), on_cpu(value)
    assert all(t.is_cuda for t in (found.values() if isinstance(found, dict) else [found]))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.heavy
@pytest.mark.parametrize("model", ENCODERS)
def test_a_family_gives_the_cpus_latents(model, tmp_path):
    if model in ("vae", "wan"):
        pytest.importorskip("diffusers")
    (options, live_input), folder = ENCODERS[model], RELEASE / "models" / model
    options = options | {"dtype": "float32", "episodes": "0:1" if model == "wan" else "0:2"}

    for device in ("cuda", "cpu"):
        source = SAMPLES if model == "vlm" else EPISODES
        encode(source, tmp_path / device, folder, name=model, device=device, **options)

    assert_same_rows(tmp_path / "cuda", tmp_path / "cpu")
    assert_same_live_output(tmp_path / "cuda", model, live_input)


def test_a_users_model_and_its_head_give_the_cpus_latents(tmp_path):
    models = {"conv": torch.nn.Conv2d(3, 4, 8, 8), "head": torch.nn.Linear(2, 3)}

    for device in ("cuda", "cpu"):
        for name, parent in (("conv", None), ("head", "conv")):
            options = {"name": name, "parent": parent, "device": device, "dtype": "float32"}
            encode(EPISODES, tmp_path / device, models[name], batch_size=4, **options)

    assert_same_rows(tmp_path / "cuda", tmp_path / "cpu")
    live = lc.open(tmp_path / "cpu").encoder("head", encoder=models["head"])
    found = live(lc.open(tmp_path / "cpu").read("conv/top", 1))
    assert found.is_cuda
    np.testing.assert_allclose(
        found.cpu(), lc.open(tmp_path / "cpu").read("head/top", 1), atol=1e-5
    )


def test_a_model_gets_the_same_pixels_as_on_the_cpu(tmp_path, cache):
    episode = builders.episode(0, 1)
    episode.frames = np.arange(768).astype(np.uint8).reshape(1, 16, 16, 3)
    source = builders.write_hdf5(tmp_path / "data.h5", [episode], cameras=("top",))

    encode(source, cache, lambda pixels: pixels.permute(0, 2, 3, 1), dtype="float32")

    expected = episode.frames / np.float32(255)
    np.testing.assert_array_equal(lc.open(cache).read("blocks/top", 0), expected)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_applies_on_the_gpu_and_verifies_on_the_cpu(precision, cache):
    torch.manual_seed(0)
    model, seen = torch.nn.Conv2d(3, 4, 8, 8), set()
    model.register_forward_hook(lambda _, __, out: seen.add((out.device.type, out.dtype)) or None)

    encode(EPISODES, cache, model, precision=precision, dtype="bfloat16")

    assert ("cuda", getattr(torch, precision)) in seen
    assert lc.verify(cache, reencode=2, encoder=model, device="cpu").ok


def test_a_dry_run_times_the_gpu(cache):
    assert encode(EPISODES, cache, dry_run=True).seconds > 0


def test_the_report_of_a_gpus_cache_is_that_of_the_cpus(dataset, tmp_path):
    """Pixels are picked without arithmetic, so both caches hold the same rows."""
    reports = []

    for device in ("cuda", "cpu"):
        encode(dataset, tmp_path / device, lambda pixels: pixels[..., ::8, ::6], device=device)
        reports.append(lc.report(tmp_path / device, tmp_path / f"{device}.html", progress=False))

    assert reports[0].streams and reports[0].streams == reports[1].streams
