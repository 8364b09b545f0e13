"""A training repository, a cache and a policy, for the tests of bundles."""

import importlib.util
import sys
from unittest import mock

import h5py
import numpy as np
import torch

import builders
import latentcache as lc
from latentcache.bundle import check
from latentcache.bundle.checksums import write_checksums
from latentcache.bundle.run import check_process

SIZE = 32, 48
ENCODER = """
import torch
from torch import nn


def load(seed=0, ckpt=None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten(2))
    if ckpt:
        model.load_state_dict(torch.load(ckpt)["model"])
    return model


def words():
    return lambda texts: [torch.tensor([*each.encode(), 0])[:, None] / 64 for each in texts]


def posterior():
    return lambda rows: {"mu": rows.mean(1), "logvar": -rows[:, 0]}
"""
POLICY = '''
import torch
from torch import nn

from nets.layers import squash


class Head(nn.Module):
    """The output depends on every value of every input."""

    def __init__(self, width, shape):
        super().__init__()
        self.width, self.shape = width, list(shape)
        self.linear = nn.Linear(width, torch.Size(shape).numel())

    def forward(self, *inputs):
        joined = torch.cat([each.reshape(len(each), -1).float() for each in inputs], 1)
        return squash(self.linear(joined)).reshape(-1, *self.shape)
'''


class Lab:
    """A training repository with a dataset and its cache, in which a test prepares a policy.

    The dataset has three episodes of 16 frames, with two cameras of noise, an action and a state.
    The frames are encoded at 16 pixels, and the last episode is held out.
    """

    def __init__(self, root):
        self.root, self.repo, self.out = root, root / "repo", root / "ship"
        (self.repo / "nets").mkdir(parents=True)
        (self.repo / "encoder.py").write_text(ENCODER)
        (self.repo / "policy.py").write_text(POLICY)
        (self.repo / "nets/layers.py").write_text("def squash(x):\n    return x / 2\n")
        rng, self.dataset = np.random.default_rng(0), root / "data.h5"
        self.data = {
            **{name: rng.integers(0, 256, (48, *SIZE, 3), np.uint8) for name in ("top", "wrist")},
            "action": rng.normal([100, 0], [20, 1], (48, 2)).astype(np.float32),
            "state": rng.normal(1, 0.5, (48, 3)),
            "grip": rng.integers(0, 2, 48).astype(np.float32),
            "timestamp": np.tile(np.arange(16), 3) / 20 + rng.normal(0, 1e-5, 48),
        }
        builders.write_hdf5(self.dataset, builders.episodes(16, 16, 16, task="go"), cameras=())
        with h5py.File(self.dataset, "r+") as file:
            del file["action"]
            file.update(self.data)
        self.encode("load", name="conv", size=16)

    def encode(self, encoder, **options):
        """Add an encoder to the cache. A bare name stands for a factory in `ENCODER`."""
        encoder = f"{self.repo}/encoder.py:{encoder}" if str(encoder).isalpha() else encoder
        lc.encode(self.dataset, self.root / "cache", encoder, progress=False, **options)
        self.cache = lc.open(self.root / "cache")
        self.train, self.val = self.cache.split(val=[2])

    def source(self, extra=""):
        """Write the policy's file with `extra` at its end, and import it as training would."""
        file = self.repo / "policy.py"
        file.write_text(POLICY + extra)
        module = importlib.util.module_from_spec(
            importlib.util.spec_from_file_location("policy", file)
        )
        sys.path.insert(0, str(self.repo))
        try:
            exec(compile(file.read_text(), file, "exec"), vars(module))
        finally:
            sys.path.remove(str(self.repo))
            for name in ("nets", "nets.layers"):
                sys.modules.pop(name, None)
        return module

    def prepare(
        self, fields=None, inputs=("z",), target="a", *, extra="", kind="Head", edges="pad"
    ):
        """Make and return a new policy for these fields, which `save` then exports."""
        fields = fields or {
            "z": lc.Window("conv/top", [-2, 0]),
            "a": lc.Window("action", range(3), normalize="zscore"),
        }
        self.samples = self.train.samples(fields, edges=edges)
        self.field_names = {"inputs": inputs, "target": target}
        batch = next(self.samples.batches(1))
        width = sum(join(batch, group).numel() for group in inputs)
        self.args = {"width": width, "shape": list(join(batch, target).shape[1:])}
        self.build = f"{self.repo}/policy.py:{kind}"
        torch.manual_seed(1)
        self.policy = getattr(self.source(extra), kind)(**self.args)
        return self.policy

    def save(self, **options):
        given = {
            "samples": self.samples,
            "build": self.build,
            "args": self.args,
            **self.field_names,
        }
        return lc.save_bundle(options.pop("out", self.out), self.policy, **given | options)

    def load(self, **options):
        return lc.load_bundle(self.out, trust_code=True, **options)

    def observation(self, frame, names=("top", "wrist", "state", "grip")):
        """Return the observation at one frame of the held-out episode."""
        return {name: self.data[name][32 + frame] for name in names}

    def reseal(self):
        """Write new checksums, so that an edited bundle passes as intact."""
        write_checksums(self.out)


def replaying_in_this_process():
    """Return a context in which an export starts no fresh process, which saves seconds."""
    return mock.patch.object(check, "try_in_fresh_process", check_process.replay_all)


def join(batch, group):
    """Return one field of a batch, or several joined along their last axis."""
    return (
        batch[group] if isinstance(group, str) else torch.cat([batch[name] for name in group], -1)
    )
