"""A bundle is shipped from a pulled cache, with one's own copies of the dataset and the encoder."""

import shutil

import numpy as np
import pytest
import torch

import latentcache as lc
from shipping import Lab, replaying_in_this_process
from strangers import received

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("pulled", [True, False], ids=["pulled", "opened by its URL"])
def test_the_bundle_acts_like_the_owners(tmp_path, pulled):
    lab = Lab(tmp_path / "theirs")
    weights = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8, 8)).state_dict()
    torch.save({"model": weights}, theirs := lab.root / "weights.pt")
    lab.encode("load", name="conv", size=16, args={"ckpt": str(theirs)}, replace=True)
    fields = {"z": lc.Window("conv/top", [-2, 0]), "a": lc.Window("action", range(3))}
    lab.prepare(fields)
    with replaying_in_this_process():
        lab.save(trust_code=True)
    expected = [lab.load().step(lab.observation(frame, ["top"])) for frame in range(3)]

    copy = received(lab.root / "cache", tmp_path / "pulled")
    cache = lc.open(copy if pulled else (tmp_path / "pulled-store").as_uri())
    mine = tmp_path / "mine"
    shutil.move(lab.root, mine)
    options = {
        "samples": cache.split(val=[2])[0].samples(fields, edges="pad"),
        "out": mine / "my bundle",
        "build": f"{mine}/repo/policy.py:Head",
        "encoder": f"{mine}/repo/encoder.py:load",
        "source": mine / "data.h5",
    }
    with pytest.raises(lc.LatentCacheError, match="encoder_args="):
        lab.save(**options)
    torch.save({"model": {name: each + 1 for name, each in weights.items()}}, mine / "other.pt")
    with pytest.raises(lc.MismatchError):
        lab.save(**options, encoder_args={"ckpt": str(mine / "other.pt")})
    with replaying_in_this_process():
        lab.save(**options, encoder_args={"ckpt": str(mine / "weights.pt")})

    lab.out = options["out"]
    found = [lab.load().step(lab.observation(frame, ["top"])) for frame in range(3)]
    np.testing.assert_array_equal(found, expected)
