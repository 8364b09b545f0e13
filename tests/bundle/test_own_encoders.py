"""A user's own encoder ships without anything from outside the bundle, and is not encoded again."""

import importlib
import shutil
import sys

import numpy as np
import pytest
import torch

import latentcache as lc

FIELDS = {"z": lc.Window("own/top"), "a": lc.Window("action")}
ARCHITECTURE = """
import numpy as np
import torch
from torch import nn


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 8, 8), nn.Flatten(2))


def closure(weights=None):
    net, gain, shift = Net(), torch.ones(1), np.zeros(1, "f4")
    if weights:
        net.load_state_dict(torch.load(weights))
        gain, shift = gain * 3, shift + 1
    return lambda pixels: net(pixels.cpu()) * gain + torch.from_numpy(shift)


def narrow():
    return nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.Flatten(2))
"""
TIMM = {
    "timm/__init__.py": """
from torch import nn
from timm.models import _builder

def create_model(name, pretrained):
    model = nn.Conv2d(3, 4, 8, 8)
    if pretrained:
        _builder.load_pretrained(model)
    return model
""",
    "timm/models/__init__.py": "",
    "timm/models/_builder.py": """
import os, torch

def load_pretrained(model):
    model.load_state_dict(torch.load(os.environ["TIMM_WEIGHTS"]))
""",
    "timm-1.0.9.dist-info/METADATA": "Metadata-Version: 2.1\nName: timm\nVersion: 1.0.9+cpu\n",
    "timm-1.0.9.dist-info/top_level.txt": "timm\n",
}


@pytest.fixture
def importing(monkeypatch):
    """Import a module from a folder, and forget it after the test."""
    names = []

    def load(folder, name):
        monkeypatch.syspath_prepend(folder)
        names.append(name)
        return importlib.import_module(name)

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] in names]:
        del sys.modules[name]


def require_cached_actions(lab):
    """Step the bundle without the training repository, against the policy on cached rows."""
    expected = lab.policy(torch.tensor(lab.cache.read("own/top", 2)))[0].detach()
    shutil.rmtree(lab.repo)
    np.testing.assert_allclose(lab.load().step(lab.observation(0)), expected, atol=1e-2)


def test_a_module_ships_by_its_class_or_by_any_code_that_builds_its_architecture(lab, importing):
    (lab.repo / "architecture.py").write_text(ARCHITECTURE)
    net = importing(lab.repo, "architecture").Net()
    lab.encode(net, name="own", size=16)
    lab.prepare(FIELDS)
    plain, build = torch.nn.Sequential(*net), f"{lab.repo}/architecture.py:"

    assert lab.save(encoder=net).ok
    with pytest.raises(lc.BundleError, match="a Python object.*encoder_build="):
        lab.save(encoder=plain)
    with pytest.raises(lc.BundleError, match="weights do not fit.*size mismatch.*encoder_build="):
        lab.save(encoder=plain, encoder_build=build + "narrow")
    lab.save(encoder=plain, encoder_build=build + "Net")

    require_cached_actions(lab)


def test_a_factory_that_reads_a_path_of_its_own_stops_the_export_and_has_a_cure(fresh_lab, request):
    lab, weights = fresh_lab, fresh_lab.repo / "weights.pt"
    torch.save({"0.weight": torch.randn(4, 3, 8, 8) / 8, "0.bias": torch.ones(4)}, weights)
    factory = f"\n\ndef load():\n    return closure({str(weights)!r})\n"
    (lab.repo / "architecture.py").write_text(ARCHITECTURE + factory)
    lab.encode(f"{lab.repo}/architecture.py:load", name="own", size=16)
    lab.prepare(FIELDS)

    with pytest.raises(lc.BundleError, match="(?s)outside the bundle.*weights.pt.*encoder_build="):
        lab.save()
    request.getfixturevalue("lab")  # From here on, exports start no fresh process.
    lab.save(encoder_build=f"{lab.repo}/architecture.py:closure")

    require_cached_actions(lab)


def test_a_timm_factory_ships_as_it_is_and_a_robot_without_timm_is_told(
    lab, importing, monkeypatch
):
    # This stand-in has timm's way of loading pretrained weights.
    for name, content in TIMM.items():
        (lab.root / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (lab.root / "site" / name).write_text(content)
    importing(lab.root / "site", "timm")
    torch.save(torch.nn.Conv2d(3, 4, 8, 8).state_dict(), lab.repo / "download.pt")
    monkeypatch.setenv("TIMM_WEIGHTS", str(lab.repo / "download.pt"))
    (lab.repo / "pretrained.py").write_text(
        "import timm\n\ndef load():\n    model = timm.create_model('tiny', pretrained=True)\n"
        "    return lambda pixels: model(pixels.cpu() - 0.5)\n"
    )
    lab.encode(f"{lab.repo}/pretrained.py:load", name="own", size=16)
    lab.prepare(FIELDS)

    lab.save()

    require_cached_actions(lab)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(lc.BundleError, match="needs the library timm.*`pip install timm==1.0.9`"):
        lab.load()
