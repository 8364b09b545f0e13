"""What the tests of pretrained families share: fixed frames, and checks of a cached encoder."""

import numpy as np
import torch

import latentcache as lc
from support import encode

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def noise(count, height, width):
    return np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8)


def normalized(frames, mean, std):
    return torch.tensor((frames / 255 - mean) / std, dtype=torch.float32).permute(0, 3, 1, 2)


def cached(folder, frames, model, **options):
    """Encode frames as one episode of `folder/cache`, and return its latents in float32."""
    (folder / "data").mkdir(exist_ok=True)
    np.save(folder / "data/frames.npy", frames[None])
    options = {"name": "z", "dtype": "float32", "replace": True} | options
    encode(folder / "data", folder / "cache", model, **options)
    return lc.open(folder / "cache").read("z/frames", 0)


def require_same_latents_everywhere(lab, model, **options):
    """Check that `cache.encoder`, `verify` and a bundle all reproduce a model's cached latents."""
    lab.encode(model, name="own", cameras="top", **options)
    rows = lab.cache.read("own/top", 2)

    live = lab.cache.encoder("own")(lab.data["top"][32:34])
    np.testing.assert_allclose(live, rows[:2], 2e-3, 2e-3)
    assert lc.verify(lab.root / "cache", reencode=1, name="own").ok
    assert lc.status(lab.root / "cache").ok
    lab.prepare({"z": lc.Window("own/top"), "a": lc.Window("action")})
    assert lab.save().ok
    expected = lab.policy(torch.tensor(rows[:1]))[0].detach()
    np.testing.assert_allclose(lab.load().step(lab.observation(0, ["top"])), expected, atol=1e-2)
