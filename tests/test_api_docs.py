"""docs/api.md is current, the public docstrings are complete, and their examples run.

The model under the name that the examples use is narrow, with random weights.
"""

import inspect
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import builders
import latentcache as lc
from latentcache.bundle import check
from latentcache.bundle.run import check_process
from latentcache.cli import app
from support import DATA, encode, encode_wan, first_and_last

API = type("API", (), runpy.run_path(str(Path(__file__).parents[1] / "tools/api_docs.py")))
NAMES = [name for names in API.SECTIONS.values() for name in names.split()]
MODELS = """
from torch import nn

class Head(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(16 * 8, 2))

class RunPolicy(nn.Linear):
    def forward(self, obs):
        return super().forward(obs.mean((1, 2)))[:, None]
"""
SET = """
version: 1
build: models.py:RunPolicy
args: {in_features: 8, out_features: 2}
cache: cache
encoder: dino
views: [top]
runs: {first: snapshot.pt}
"""


def documented():
    """Yield the name of each public function, class and method, with the object."""
    for name in NAMES:
        yield name, (found := API.find(name))
        if inspect.isclass(found):
            yield from ((f"{name}.{member}", value) for member, value in API.methods(found).items())


def commands(command=app, words=()):
    yield words, command
    for word in command:
        if not word.startswith("-"):
            yield from commands(command[word], (*words, word))


DOCUMENTED = dict(documented())
SECTIONS = {name: API.split_docstring(inspect.getdoc(each)) for name, each in DOCUMENTED.items()}
EXAMPLES = {name: each["Example"] for name, each in SECTIONS.items() if "Example" in each}
COMMANDS = {" ".join(["latentcache", *words]): command for words, command in commands()}


def test_the_page_is_current():
    assert API.PAGE.read_text() == API.render(), "Run `make docs`."


def test_the_page_has_every_public_name():
    assert set(lc.__all__) <= set(NAMES)


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_docstring_explains_every_parameter_and_attribute(name):
    found, sections = DOCUMENTED[name], SECTIONS[name]
    is_for_plugins = name.startswith(("sources.", "encoders.", "layouts."))

    assert sections[""].splitlines()[0][0].isupper() and "." in sections[""]
    if name in API.MADE_BY_USERS or (inspect.isroutine(found) and not is_for_plugins):
        assert [*API.entries(sections.get("Args", ""))] == [p.name for p in API.parameters(found)]
        assert "Example" in sections
    elif inspect.isclass(found):
        assert [field for field, _, words in API.attributes(found) if not words] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_flag_and_ends_with_an_example(name, cli):
    command = COMMANDS[name]

    printed = cli(*name.split()[1:], "--help").out

    assert printed.rstrip().splitlines()[-2:][0] == "Example:"
    assert printed.rstrip().splitlines()[-1].split()[: len(name.split())] == name.split()
    if command.default_command:
        arguments = command.assemble_argument_collection(parse_docstring=True)
        assert [each.name for each in arguments if not each.parameter.help] == []


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, wan):
    import transformers

    root = tmp_path_factory.mktemp("api")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setattr(check, "try_in_fresh_process", check_process.replay_all)
        config = transformers.Dinov2Config(
            hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=56
        )
        transformers.Dinov2Model(config).save_pretrained("facebook/dinov2-small")
        shutil.copytree(DATA / "upstream/lerobot_v3_video", "data")
        encode("data", "cache", "facebook/dinov2-small", name="dino")

        filmed = [builders.episode(n, 17, task=["push", "pull"][n % 2]) for n in range(4)]
        encode_wan(builders.write_lerobot(root / "videos", filmed), "video-cache", wan)
        outcomes = [
            {"images": [n], "metadata": {"outcome": ["safe", "crash"][n % 2]}} for n in range(8)
        ]
        labels = builders.write_labels(root / "labels/train.json", outcomes)
        encode(labels, "beliefs", first_and_last, name="vlm")
        rows = np.arange(12, dtype=np.float32).reshape(6, 2)
        builders.write_flat_npy(root / "latents", rows, rows, np.array([3, 3]))

        Path("models.py").write_text(MODELS)
        exec(MODELS, models := {})
        Path("set.yaml").write_text(SET)
        torch.save({"model": models["RunPolicy"](8, 2).state_dict(), "epoch": 0}, "snapshot.pt")
        fields = {"context": lc.Window("dino/top"), "action": lc.Window("action")}
        options = {"inputs": ["context"], "target": "action", "build": "models.py:Head"}
        lc.save_bundle(
            "ship", models["Head"](), samples=lc.open("cache").samples(fields), **options
        )
    return root


@pytest.fixture
def in_workspace(workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "here"))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "models")
    monkeypatch.setattr(check, "try_in_fresh_process", check_process.replay_all)


@pytest.mark.filterwarnings("ignore::latentcache.LatentCacheWarning")
@pytest.mark.parametrize("name", EXAMPLES)
def test_a_docstrings_example_runs(name, in_workspace):
    scope = {"lc": lc, "np": np, "torch": torch}

    exec(compile(EXAMPLES[name], name, "exec"), scope)

    assert "lc." in EXAMPLES[name] or "latentcache" in EXAMPLES[name]


TESTED_ELSEWHERE = {"latentcache demo", "latentcache lerobot-train", "latentcache serve"}


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - TESTED_ELSEWHERE))
def test_a_commands_example_runs(name, in_workspace, cli):
    example = COMMANDS[name].help_epilogue.splitlines()[-1]
    example = example.replace("hf://me/pick-latents", shared := Path("shared").absolute().as_uri())
    if " pull " in example:
        lc.push("cache", shared)
    if " encode " in example or " pull " in example:
        shutil.rmtree("cache")

    result = cli(*shlex.split(example)[1:])

    assert result.code == 0, result.err
