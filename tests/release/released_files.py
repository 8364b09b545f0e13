"""How the files in `tests/data/release-1` were made, and how they are read.

The script that wrote them used these same functions. Paths are relative to a copy of that folder.
"""

import contextlib
import hashlib
import io
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

import builders
import latentcache as lc
from latentcache.cli import main

DATA = Path(__file__).resolve().parents[1] / "data"
RELEASE = DATA / "release-1"

CACHES = ["episodes", "samples", "imported"]
_EPISODES = "encode datasets/episodes caches/episodes --device cpu --encoder"
_SAMPLES = "encode datasets/samples/train.json caches/samples --device cpu --encoder"
COMMANDS = {
    "dinov2": f"{_EPISODES} models/dinov2",
    "registers": f"{_EPISODES} models/registers --pool cls --flip vertical --rotate 90",
    "dinov3": f"{_EPISODES} models/dinov3 --pool patches --dtype bfloat16",
    "vit": f"{_EPISODES} models/vit --pool mean --size 8x12 --fit pad",
    "clip": f"{_EPISODES} models/clip --pool 1x2 --fit crop --interpolation area",
    "siglip": f"{_EPISODES} models/siglip --pool cls",
    "resnet": f"{_EPISODES} models/resnet --pool mean --variants 2",
    "vae": f"{_EPISODES} models/vae --size 4",
    "wan": f"{_EPISODES} models/wan",
    "wan-strided": f"{_EPISODES} models/wan/vae --as strided --size top=8x8 --stride 2",
    "t5": f"{_EPISODES} models/t5",
    "clip-text": f"{_EPISODES} models/clip --as cliptext --kind texts --pool cls",
    "siglip-text": f"{_EPISODES} models/siglip --as sigliptext --kind texts --text-padding model",
    "factory": f"{_EPISODES} released_encoders.py:blocks --arg cells=2",
    "vlm": f"{_SAMPLES} models/vlm --prompt {{goal}}",
    "head": f"{_SAMPLES} released_encoders.py:head --parent vlm",
    "import": "import datasets/latents caches/imported --format flat-npy",
}

SAMPLERS = {"frames": "episodes", "clips": "episodes", "labels": "samples", "import": "imported"}
"""The cache that each sampler reads."""

POLICIES = ["dinov2_e0001", "blocks_e0001"]
FAMILIES = ["registers", "dinov3", "vit", "clip", "siglip", "resnet", "vae"]
ENCODER_PICKLES = {name: f"pickles/encoder-{name}.pt" for name in FAMILIES} | {
    "dinov2": "set/dinov2_e0001/encoder.pt",
    "factory": "set/blocks_e0001/encoder.pt",
}


def copy_to(folder):
    ignore = shutil.ignore_patterns("__pycache__")
    return Path(shutil.copytree(RELEASE, Path(folder, "release-1"), ignore=ignore))


def stored(name):
    return json.loads((RELEASE / name).read_text())


def run(*words):
    """Run the `latentcache` command in this process."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["latentcache", *map(str, words)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as ending:
            code = ending.code or 0
    return SimpleNamespace(code=code, out=out.getvalue(), err=err.getvalue())


def fields(sampler):
    mix = {"geometric": 0.5, "random": 0.5}
    return {
        "frames": {
            "views": lc.Window(["siglip/top", "registers/top"], [-1, 0]),
            "variant": lc.Window("resnet/top"),
            "posterior": lc.Window("vae/top", draw=True),
            "action": lc.Window("action", range(2), block=2, normalize="zscore"),
            "goal": lc.Goal("vit/top", max_steps={0: 1, 1: 3}),
            "mixed": lc.Goal("action", mix=mix, discount=0.5, normalize=lc.Stats([1, 2], [4, 8])),
            "task": lc.Text("t5/task", tokens=5, dropout=0.5),
        },
        "clips": {
            "video": lc.Clip("wan/top", latents=3),
            "action": lc.Clip("action", normalize="minmax"),
            "text": lc.Text("wan/task"),
        },
        "labels": {
            "belief": lc.Window("vlm/images"),
            "head": lc.Window("head/images/mean"),
            "goal": lc.Label("goal", ["lift it it", "lift", "lift it"]),
        },
        "import": {
            "latents": lc.Window("latents", normalize="quantile"),
            "action": lc.Window("action", range(3), nan="mask"),
        },
    }[sampler]


def samples(sampler, given=None):
    return lc.open(f"caches/{SAMPLERS[sampler]}").samples(given or fields(sampler), edges="pad")


def plain(batch):
    return {
        name: {"dtype": str(values.dtype), "values": np.round(values.tolist(), 6).tolist()}
        if values.is_floating_point()
        else {"dtype": str(values.dtype), "values": values.tolist()}
        for name, values in batch.items()
    }


def describe_cache(path):
    """Give each key's type, the shape of each episode's rows, and a digest of all its rows."""
    cache, described = lc.open(path), {}
    for key in cache.keys():  # noqa: SIM118
        rows = [cache.read(key, episode) for episode in cache.episodes]
        digest = hashlib.sha256(b"".join(each.tobytes() for each in rows)).hexdigest()[:16]
        described[key] = [rows[0].dtype.name, [list(each.shape) for each in rows], digest]
    return described


def write_set(folder, runs):
    """Write a set file, and one snapshot of `released_policy.Policy` for all its runs."""
    weights = {
        "linear.weight": torch.arange(12.0).reshape(4, 3).cos(),
        "linear.bias": torch.ones(4),
    }
    torch.save({"model": weights, "epoch": 0, "wandb_run_id": "run"}, folder / "snapshot.pt")
    listed = {
        "version": 1,
        "build": "released_policy.py:Policy",
        "dataset": "datasets/episodes",
        "views": ["top"],
        "obs_horizon": 2,
        "chunk": 2,
        "val": [2],
        "runs": {name: {"path": "snapshot.pt", **run} for name, run in runs.items()},
    }
    (folder / "set.yaml").write_text(json.dumps(listed))
    return folder / "set.yaml"


def drive(policy):
    runner = lc.load_bundle(policy, trust_code=True, device="cpu")
    runner.reset(task="push the cube")
    return [runner.step({"top": f}).tolist() for f in builders.stamped([1, 255, 4000], (16, 16))]


def drive_bundle_1():
    frames = builders.stamped([1, 255, 4000], (8, 8))
    runner = lc.load_bundle(DATA / "bundle-1", trust_code=True, device="cpu")
    runner.reset(task="go", goal={"top": frames[0]})
    return [runner.step({"top": f, "wrist": f, "state": np.ones(3)}).tolist() for f in frames]


@contextlib.contextmanager
def importable(*folders):
    """Put a bundle's `runtime` folders on the path, as a runner that loads its pickles does."""
    added = [str(Path(folder).resolve()) for folder in folders]
    try:
        with mock.patch.object(sys, "path", added + sys.path):
            yield
    finally:
        for name in ("released_encoders", "released_policy"):
            sys.modules.pop(name, None)


@torch.no_grad()
def call_pickled(file):
    """Load a pickled module with torch alone, and call it on one fixed image."""
    pixels = (torch.arange(192.0) * 37 % 101 / 100).reshape(1, 3, 8, 8)
    output = torch.load(file, weights_only=False)(pixels)
    output = output.latent_dist.parameters if hasattr(output, "latent_dist") else output
    return np.round(output.tolist(), 6).tolist()
