"""Fixtures that tests in every folder can use."""

import json
import os
import signal
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import settings

import builders
import latentcache as lc
import models
import shipping
from latentcache.bundle import check
from latentcache.bundle.run import check_process
from latentcache.cli import run
from simulated_cuda import simulate
from support import MADE

os.environ.setdefault("SVT_LOG", "1")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts out ignoring it.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--real-cuda",
        action="store_true",
        help="run the tests marked `cuda` on this machine's GPU, and not on a simulated one",
    )


def pytest_configure(config):
    """Hide the machine's accelerators, so that `device="auto"` is the CPU on every machine."""
    config.addinivalue_line("markers", "cuda: sees a GPU, which is simulated without --real-cuda")
    if not config.getoption("real_cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.backends.mps.is_available = lambda: False
    elif not torch.cuda.is_available():
        raise pytest.UsageError("torch sees no GPU. Leave out --real-cuda to simulate one.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as heavy the tests whose folder or fixtures show that they need a model."""
    for item in items:
        needs_model = {"wan", "vlm", "workspace", "browser"} & set(item.fixturenames)
        if needs_model or item.path.parent.name in ("bundle", "release"):
            item.add_marker(pytest.mark.heavy)


@pytest.fixture(autouse=True)
def _simulated_gpu(request):
    """In a test marked `cuda`, the devices "cuda" and "auto" are a simulated GPU."""
    is_needed = request.node.get_closest_marker("cuda") and not request.config.option.real_cuda
    with simulate() if is_needed else nullcontext():
        yield


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def dataset(tmp_path):
    """A LeRobot v2.1 dataset, with episodes of 5, 8, 6 and 7 frames."""
    return builders.write_lerobot(tmp_path / "dataset", builders.episodes(5, 8, 6, 7))


@pytest.fixture
def source(tmp_path):
    return builders.write_hdf5(tmp_path / "data.h5", MADE, cameras=("top",))


@pytest.fixture
def factory(tmp_path):
    """An encoder that averages blocks of pixels, in a file that imports another beside it."""
    folder = tmp_path / "code"
    folder.mkdir()
    (folder / "helper.py").write_text("WHITE = 255\n")
    (folder / "encoder.py").write_text(
        "import torch.nn.functional as F\n"
        "from helper import WHITE\n\n"
        "def blocks(cells=8, **unused):\n"
        "    return lambda x: F.adaptive_avg_pool2d(x * WHITE, cells).permute(0, 2, 3, 1)\n"
    )
    return f"{folder / 'encoder.py'}:blocks"


@pytest.fixture
def cli(capsys):
    """A function that runs a command in this process, and returns its status and its output."""

    def call(*words):
        capsys.readouterr()
        code = run([str(word) for word in words])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, json=lambda: json.loads(out))

    return call


@pytest.fixture
def flat_cache(tmp_path):
    """Import episodes whose every latent and action is `1000 * episode + frame`."""

    def make(*lengths, edit=lambda latents, actions: None, stats=None):
        rows = np.concatenate([1000 * e + np.arange(n) for e, n in enumerate(lengths)])
        latents = np.repeat(rows[:, None], 3, axis=1).astype(np.float32)
        actions = np.stack([rows, np.full_like(rows, 7)], axis=1).astype(np.float32)
        edit(latents, actions)
        files = builders.write_flat_npy(
            tmp_path / "flat", latents, actions, np.array(lengths), stats
        )
        lc.import_latents(files, tmp_path / "imported", format="flat-npy", progress=False)
        return lc.open(tmp_path / "imported")

    return make


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    return models.write_wan(tmp_path_factory.mktemp("models") / "wan")


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return models.write_vlm(tmp_path_factory.mktemp("models") / "vlm")


@pytest.fixture
def fresh_lab(tmp_path):
    """A `Lab` whose bundles are replayed in a fresh process, as a user's are."""
    return shipping.Lab(tmp_path)


@pytest.fixture
def lab(fresh_lab, monkeypatch):
    """A `Lab` whose bundles are replayed in this process, which saves seconds for each."""
    monkeypatch.setattr(check, "try_in_fresh_process", check_process.replay_all)
    return fresh_lab
