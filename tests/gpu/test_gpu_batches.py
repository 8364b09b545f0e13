"""Every kind of field gives on a GPU the batches that it gives on the CPU."""

import shutil

import pytest
import torch

import latentcache as lc
from simulated_cuda import simulate
from support import DATA

GOALS = {"geometric": 0.5, "random": 0.5}
FIELDS = {
    "frames": {
        "views": lc.Window(["siglip/top", "registers/top"], [-1, 0]),
        "large": lc.Window("dinov2/top", range(-3, 1), normalize="zscore"),
        "bfloat16": lc.Window("dinov3/top"),
        "variant": lc.Window("resnet/top"),
        "posterior": lc.Window("vae/top", draw=True),
        "action": lc.Window("action", range(2), block=2, normalize="zscore"),
        "goal": lc.Goal("vit/top", max_steps={0: 1, 1: 3}),
        "mixed": lc.Goal("action", mix=GOALS, discount=0.5, normalize=lc.Stats([1, 2], [4, 8])),
        "task": lc.Text("t5/task", tokens=5, dropout=0.5),
    },
    "clips": {
        "video": lc.Clip("wan/top", latents=3),
        "action": lc.Clip("action", normalize="minmax"),
        "text": lc.Text("wan/task"),
    },
    "labels": {
        "belief": lc.Window("vlm/images"),
        "goal": lc.Label("goal", ["lift it it", "lift", "lift it"]),
    },
    "NaN": {
        "latents": lc.Window("latents", normalize="quantile"),
        "masked": lc.Window("action", range(40), nan="mask"),
        "filled": lc.Window("action", range(2), nan=0.5),
    },
}
CACHES = {"frames": "episodes", "clips": "episodes", "labels": "samples", "NaN": "imported"}


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    return shutil.copytree(DATA / "release-1/caches", tmp_path_factory.mktemp("gpu") / "caches")


@pytest.mark.cuda
@pytest.mark.parametrize("kind", FIELDS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prefetch": 0, "dtype": "float16"},
        {"resident": True, "dtype": "bfloat16"},
        {"resident": True, "prefetch": 0, "reuse": True, "dtype": "float64"},
    ],
    ids=str,
)
def test_the_gpu_gets_the_cpus_batches(kind, options, caches):
    edges = {"edges": "pad"} if kind in ("frames", "NaN") else {}
    samples = lc.open(caches / CACHES[kind]).samples(FIELDS[kind], **edges)
    size, dtype = max(1, len(samples) // 4), options.get("dtype", "float32")

    found = list(samples.batches(size, device="cuda", **options))

    expected = list(samples.batches(size, dtype=dtype))
    assert found and all(values.is_cuda for batch in found for values in batch.values())
    tolerance = {"rtol": 1e-5, "atol": 1e-5} if dtype == "float64" else {}  # `exp` differs.
    torch.testing.assert_close(found, expected, check_device=False, **tolerance)


@pytest.mark.cuda
def test_a_loop_on_a_stream_of_its_own_can_resume_and_denormalise(flat_cache):
    samples = flat_cache(9, 8).samples({"a": lc.Window("action", normalize="zscore")})
    first, resumed = (samples.batches(4, device="cuda") for _ in range(2))

    with torch.cuda.stream(torch.cuda.Stream()):
        batches = [next(first)]
        resumed.load_state_dict(first.state_dict())
        for batch in [*batches, *resumed]:
            actions = samples.stats["a"].denormalize(batch["a"])
            assert actions[:, 0].round().equal((1000 * batch["episode"] + batch["frame"]).float())


@pytest.mark.parametrize("resident", [False, True])
def test_a_rank_uses_only_its_own_gpu(resident, flat_cache):
    """A context on GPU 0 would cost that GPU hundreds of megabytes for every rank."""
    samples = flat_cache(9, 8).samples({"a": lc.Window("action", normalize="zscore")})

    with simulate(gpus=2) as machine:
        torch.cuda.set_device(1)
        batches = samples.batches(4, device="cuda:1", resident=resident, rank=1, world_size=2)
        assert {str(batch["a"].device) for batch in batches} == {"cuda:1"}

    assert machine.contexts == {1}
