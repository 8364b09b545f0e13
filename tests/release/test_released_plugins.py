"""Plugins that were written for version 0.1.0 keep working.

Each one is a package that pip installs, and it uses only what that version's manual describes.
"""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import released_files as released
from safetensors.numpy import save_file

import latentcache as lc

SOURCE = '''
import hashlib

import numpy as np

from latentcache.sources import Episode, Footage, Location, Rows, Source


class Takes(Source):
    """A folder with one `.take` file, which is a NumPy archive, for each episode."""

    format, unit, cameras, left_out, doubts = "takes", "episode", ("front",), {}, ()

    def __init__(self, path, fps):
        self.path, self.fps = path, fps
        self.episodes = [
            Episode(number, file.name, len(np.load(file)["action"]), splits=("train",))
            for number, file in enumerate(sorted(path.glob("*.take")))
        ]

    def locate(self, episode, camera):
        return Location((self.path / episode.name,), camera)

    def rows(self, episode):
        return Rows({"action": np.load(self.path / episode.name)["action"]}, tasks=[(0, "wave")])

    def probe(self, episode, camera):
        [frames] = self.frames(episode, camera)
        digest = hashlib.blake2b(frames.tobytes(), digest_size=16).hexdigest()
        return Footage(digest, *frames.shape[1:3])

    def frames(self, episode, camera):
        yield np.load(self.path / episode.name)[camera]

    def close(self):
        pass


def detect(path, rate=10):
    return Takes(path, rate) if any(path.glob("*.take")) else None
'''

LAYOUT = '''
import numpy as np

from latentcache.layouts import Imported
from latentcache.sources import Episode, Location, Rows


class Tables:
    """A folder with one table of latents for each episode. It does not derive from `Source`."""

    format, unit, fps, cameras, left_out, doubts = "tables", "episode", None, (), {}, ()

    def __init__(self, path):
        self.path = path
        self.episodes = [
            Episode(number=number, name=file.name, length=len(np.loadtxt(file)))
            for number, file in enumerate(sorted(path.glob("*.txt")))
        ]

    def locate(self, episode, camera):
        return Location(files=(self.path / episode.name,), selector=None)

    def rows(self, episode):
        return Rows(columns={"z": np.loadtxt(self.path / episode.name, np.float32)})

    def close(self):
        pass


def read(path):
    return Imported(Tables(path), ("z",), {"z": {"mean": [1, 2], "std": [3, 4]}})
'''

FAMILY = '''
import torch
from safetensors.torch import load_file


class Brightness(torch.nn.Module):
    """Its rows hold the scaled brightness of a frame, and the arguments that it was made with."""

    def __init__(self, scale, size, pool):
        super().__init__()
        self.register_buffer("scale", scale)
        self.size, self.pool = size, pool

    def forward(self, pixels):
        assert tuple(pixels.shape[2:]) == self.size
        given = pixels.new_tensor([*self.size, self.pool == "mean"]).expand(len(pixels), 3)
        return torch.cat([pixels.mean((1, 2, 3))[:, None] * self.scale, given], 1)


def load(folder, size, pool):
    return Brightness(load_file(folder / "model.safetensors")["scale"], size, pool)
'''

RECIPE = {
    "weights": "82a32d49fc465c117a87d9f6d5cd2fd7",
    "config": {"model_type": "brightness"},
    "normalize": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
    "size": [4, 6],
    "fit": "stretch",
    "interpolation": "bicubic",
    "pool": "mean",
    "precision": "float32",
    "dtype": "float16",
}

PACKAGES = {
    "takes_source": (SOURCE, "[latentcache.sources]\ntakes = takes_source:detect\n"),
    "tables_layout": (LAYOUT, "[latentcache.layouts]\ntables = tables_layout\n"),
    "bright_family": (FAMILY, "[latentcache.encoders]\nbrightness = bright_family:load\n"),
}


def write_wheel(folder, name, code, entry_points):
    info = f"{name}-1.0.dist-info"
    files = {
        f"{name}/__init__.py": code,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": entry_points,
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(wheel := folder / f"{name}-1.0-py3-none-any.whl", "w") as archive:
        for file, content in files.items():
            archive.writestr(file, content)
    return wheel


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    wheels = [write_wheel(folder, name, *package) for name, package in PACKAGES.items()]
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "install", "--quiet"]
    subprocess.run(
        [*pip, "--no-deps", "--no-index", "--target", folder / "site", *wheels], check=True
    )
    return folder / "site"


@pytest.fixture
def command(installed, tmp_path):
    """Run a command in a new process that has the plugins, and return its `--json` object."""
    path = os.pathsep.join(filter(None, [str(installed), os.environ.get("PYTHONPATH")]))

    def run(*words):
        done = subprocess.run(
            [sys.executable, "-m", "latentcache", *words, "--json"],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def grey_frames(*levels):
    return np.stack([np.full((8, 8, 3), level, np.uint8) for level in levels])


def test_a_source_plugin_gives_its_frames_columns_and_options(command, tmp_path):
    (tmp_path / "data").mkdir()
    for name, levels in {"a": [0, 51], "b": [102, 153, 255]}.items():
        with (tmp_path / f"data/{name}.take").open("wb") as file:
            np.savez(file, front=grey_frames(*levels), action=np.float32(levels)[:, None])
    encoder = f"{released.RELEASE}/released_encoders.py:blocks"

    result = command("encode", "data", "cache", "--encoder", encoder, "--source-arg", "rate=25")

    cache = lc.open(tmp_path / "cache")
    assert result["encoded"] == 2
    assert (cache.fps, cache.task(1), cache.splits) == (25, "wave", {"train": [0, 1]})
    assert cache.read("action", 1).tolist() == [[102], [153], [255]]
    np.testing.assert_allclose(cache.read("blocks/front", 1)[:, 0, 0], [0.4, 0.6, 1], atol=1e-3)
    assert command("inspect", "data")["format"] == "takes"


def test_a_layout_plugin_imports_its_latents_and_statistics(command, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.txt").write_text("1 2\n3 4\n")
    (tmp_path / "data/b.txt").write_text("5 6\n7 8\n9 10\n")

    result = command("import", "data", "cache", "--format", "tables")

    cache = lc.open(tmp_path / "cache")
    assert (result["encoded"], result["keys"]) == (2, ["z"])
    assert cache.read("z", 1).tolist() == [[5, 6], [7, 8], [9, 10]]
    assert (cache.stats("z").mean.tolist(), cache.stats("z").std.tolist()) == ([1, 2], [3, 4])


def test_an_encoder_plugin_gets_its_folder_size_and_pool(command, tmp_path):
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/frames.npy", grey_frames(0, 51, 255)[None])
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"model_type": "brightness"}')
    save_file({"scale": np.float32([10])}, tmp_path / "model/model.safetensors")

    command("encode", "data", "cache", "--encoder", "model", "--size", "4x6", "--pool", "mean")

    rows = lc.open(tmp_path / "cache").read("model/frames", 0)
    np.testing.assert_allclose(rows, [[0, 4, 6, 1], [2, 4, 6, 1], [10, 4, 6, 1]], atol=1e-2)
    # If the recipe changed, the caches that such a plugin has filled would be encoded again.
    assert lc.status(tmp_path / "cache", progress=False).encoders["model"] == RECIPE
