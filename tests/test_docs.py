"""Every command and every piece of Python in the manual runs, and every link leads somewhere.

The models under the names that the pages use are narrow, with random weights.
"""

import re
import shlex
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import builders
import hub
import latentcache as lc
from builders import TOP, WRIST, episodes
from latentcache.bundle import check
from latentcache.bundle.run import check_process
from support import DATA, encode, posterior

ROOT = Path(__file__).parent.parent
PAGES = {page.stem: page for page in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))}
RUNNABLE = [
    name
    for name, page in PAGES.items()
    if re.search("```(python)?\n\\w", page.read_text())
    and name not in ("api", "CONTRIBUTING", "serving")  # These have tests of their own.
]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
TESTED_ELSEWHERE = ("python -m venv", "mkdir -p try", "latentcache demo", "make test")
TESTED_ELSEWHERE += ("latentcache lerobot-train",)  # tests/integrations runs these.
DINO = "facebook/dinov2-small"
FILES = {"json": "labels/train.json", "yaml": "set.yaml"}
MODELS = """
from torch import nn

def Head(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(16 * 8, width), nn.Linear(width, 2))

def MyVAE(width):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, width))

def load():
    return lambda beliefs: {"mean": beliefs[:, 0], "logvar": beliefs[:, 1]}

class Policy(nn.Linear):
    def forward(self, obs):
        return super().forward(obs.mean((1, 2))).unflatten(1, (8, 2))
"""


class Stopped(Exception):
    """Ends a robot's endless loop."""


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    import transformers

    root = tmp_path_factory.mktemp("manual")
    config = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=56
    )
    transformers.Dinov2Model(config).save_pretrained(root / DINO)
    shutil.copytree(DATA / "upstream/lerobot_v3_video", root / "data")
    lc.encode(root / "data", root / "made", root / DINO, name="dino", size=56, progress=False)
    return root


def models_in(file):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(MODELS)
    exec(MODELS, scope := {})
    return scope


def with_a_cache(request):
    Path("made").rename("cache")
    cache = lc.open("cache")
    samples = cache.samples({"context": lc.Window("dino/top"), "action": lc.Window("action")})
    scope = {"cache": cache, "samples": samples, "frame": builders.stamped([0], (96, 96))[0]}
    return scope | {"checkpoint": {"batches": samples.batches(8, epochs=100).state_dict()}}


def for_encoders(request):
    torch.save(models_in("my_models.py")["MyVAE"](32).state_dict(), "vae.pt")
    return with_a_cache(request)


def for_bundles(request):
    scope = with_a_cache(request)
    robot = mock.Mock(**{"send.side_effect": [None, Stopped], "read.return_value": scope["frame"]})
    return scope | {"policy": models_in("models.py")["Head"](64), "robot": robot, "camera": robot}


def for_preflight(request):
    scope = for_bundles(request)
    fields = {"context": lc.Window("dino/top"), "action": lc.Window("action")}
    options = {"inputs": ["context"], "target": "action", "build": "models.py:Head"}
    samples = lc.open("cache").samples(fields)
    lc.save_bundle("ship", scope["policy"], samples=samples, args={"width": 64}, **options)
    return scope


def for_sharing(request):
    patch, server = request.getfixturevalue("monkeypatch"), ExitStack()
    request.addfinalizer(server.close)
    patch.setattr(hub, "NAME", "me/pick-latents")
    patch.setenv("LATENTCACHE_HOME", str(Path("home").absolute()))
    hub.point_client_at(server.enter_context(hub.serving(hub.Hub())).url, patch)
    return with_a_cache(request)


def for_sets(request):
    for run in ("cls-1cam-a", "patch-b"):
        Path("runs", run, ".hydra").mkdir(parents=True)
        config = "window: 2\nmodel: {in_features: 8, out_features: 16}"
        Path("runs", run, ".hydra/config.yaml").write_text(config)
        weights = models_in("models/policy.py")["Policy"](8, 16).state_dict()
        torch.save({"model": weights, "epoch": 99}, f"runs/{run}/snapshot.pt")
    Path("runner.yaml").write_text("robot: arm")
    return {}


def for_layouts(request):
    encode(
        builders.write_frames_npy(Path("frames"), episodes(3, 3)), "cache", posterior, name="vae"
    )
    builders.write_flat_npy(Path("latents"), np.ones((2, 3), "f2"), np.ones((2, 1)), np.array([2]))
    return {}


def for_video(request):
    shutil.rmtree("data")
    builders.write_lerobot("data", episodes(9, 9, 9, 10), cameras=(TOP, WRIST))
    Path("Wan2.2-TI2V-5B-Diffusers").symlink_to(request.getfixturevalue("wan"))
    return {}


def for_beliefs(request):
    builders.write_video(Path("labels/ep1.mp4"), builders.stamped(range(13)))
    Path("labels/ep0").mkdir()
    for frame in (10, 12):
        Image.fromarray(builders.stamped([frame])[0]).save(f"labels/ep0/{frame}.jpg")
    Path("runs").mkdir()
    Path("runs/sft").symlink_to(request.getfixturevalue("vlm"))
    models_in("head.py")
    return {}


NEED_A_CACHE = "sampling", "batches", "mixtures", "recipes", "report", "lerobot"
SETTINGS = dict.fromkeys(NEED_A_CACHE, with_a_cache) | {
    name.removeprefix("for_"): prepare for name, prepare in globals().items() if name[:4] == "for_"
}


@pytest.mark.filterwarnings("ignore::latentcache.LatentCacheWarning")
@pytest.mark.parametrize("name", RUNNABLE)
def test_the_examples_run(name, workspace, tmp_path, monkeypatch, request, cli):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "here"))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "models")
    monkeypatch.setattr(check, "try_in_fresh_process", check_process.replay_all)
    given = SETTINGS[name](request) if name in SETTINGS else {}
    scope, ran = {"lc": lc, "DataLoader": DataLoader, "device": "cpu", **given}, 0
    blocks = BLOCK.findall(PAGES[name].read_text())
    for language, content in blocks:
        if file := FILES.get(language) or "".join(re.findall(r"\A# (\w+\.py)", content)):
            Path(file).write_text(content)

    for language, content in blocks:
        if language == "python" and not content.startswith("# "):
            try:
                exec(compile(content, str(PAGES[name]), "exec"), scope)
            except Stopped:
                assert scope["robot"].send.call_args.args[0].shape == (2,)
            ran += 1
        for line in [] if language else content.splitlines():
            if not line.startswith(TESTED_ELSEWHERE):
                program, *words = shlex.split(line, comments=True)
                result = cli(*words)
                assert (program, result.code) == ("latentcache", 0), (line, result)
                ran += 1
    assert ran


@pytest.mark.parametrize("name", PAGES)
def test_the_links_lead_somewhere(name):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in slugs, (path, anchor)
