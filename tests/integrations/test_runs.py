"""Resuming, reusing a cache, worker processes, several processes and the Hub."""

import itertools
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
from lerobot_runs import (
    ACT,
    COMMON,
    DIFFUSION,
    LENGTHS,
    assert_same_training,
    train,
    write_dataset,
)

import latentcache as lc
from hub import Handler, Hub
from latentcache.cli import app
from support import flip_byte, largest_shard

pytestmark = pytest.mark.lerobot

SLOWED = """
import os, signal, sys, time
from latentcache.cli import main
from latentcache.integrations.lerobot.decoding import StockDecoder
from latentcache.pipeline.worker import writer

def frames(self, episode, camera, decode=StockDecoder.frames):
    if episode == 3 and camera.endswith("top"):
        {on_last_episode}
    return decode(self, episode, camera)

StockDecoder.frames, writer.PART_SECONDS = frames, 0
main()
"""
ACTS_ALONE = """
import sys
sys.modules["latentcache"] = None
import torch
from lerobot.policies import make_pre_post_processors
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy

policy = SmolVLAPolicy.from_pretrained(sys.argv[1])
before, after = make_pre_post_processors(policy.config, pretrained_path=sys.argv[1])
images = {camera: torch.rand(3, 48, 64) for camera in policy.config.image_features}
observation = images | {"observation.state": torch.zeros(2), "task": "push the cube"}
print(after(policy.select_action(before(observation))).tolist())
"""


def python(*words):
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)


def resume(earlier, folder, *flags, **options):
    """Resume a copy of a run from its second step."""
    shutil.copytree(earlier.output / "checkpoints/000002", folder / "checkpoints/000002")
    config = f"--config_path={folder}/checkpoints/000002/pretrained_model/train_config.json"
    return train(folder, ["--resume=true", config, f"--output_dir={folder}", *flags], **options)


def test_either_trainer_resumes_the_others_checkpoint(stock, cached, cache, tmp_path, capsys):
    flags = [*ACT, "--steps=4", "--save_freq=2", "--ema.update_after_step=0"]
    theirs, ours = (
        stock(*flags, change_policy=freeze_resnets_keeping_ema),
        cached(*flags, "--freeze"),
    )
    theirs.losses = theirs.losses[2:]

    assert_same_training(resume(theirs, tmp_path / "a", "--freeze", cache=cache), theirs)
    assert "The cache is up to date" in capsys.readouterr().err
    assert_same_training(
        resume(ours, tmp_path / "b", change_policy=freeze_resnets_keeping_ema), theirs
    )
    assert len(resume(ours, tmp_path / "c").losses) == 2  # This one goes on to train the ResNet.


def test_the_command_that_ctrl_c_prints_resumes_the_run(stock, cached, smolvla, cli, capsys):
    from accelerate.state import AcceleratorState
    from lerobot.scripts import lerobot_train as script

    base = stock(*smolvla).checkpoint / "pretrained_model"
    update, steps = script.update_policy, itertools.count(1)

    def interrupt_third_step(*args, **options):
        if next(steps) == 3:
            raise KeyboardInterrupt
        return update(*args, **options)

    with mock.patch.object(script, "update_policy", interrupt_third_step), suppress(SystemExit):
        cached(f"--policy.path={base}", "--steps=4", "--save_freq=2")
    [command] = re.findall(r"latentcache (lerobot-train .*--resume.*)", capsys.readouterr().err)
    words = shlex.split(command)
    AcceleratorState._reset_state(True)

    assert cli(*words).code == 0
    assert Path(words[-1].partition("=")[2]).resolve().parent.name == "000004"


def test_damaged_rows_are_replaced_as_the_error_says(stock, cached, cache, smolvla, cli):
    expected = stock(*smolvla)
    cached(*smolvla)
    flip_byte(shard := largest_shard(cache), shard.stat().st_size // 2)

    [name] = re.findall(r"`latentcache drop CACHE (\S+)`", cli("verify", cache, "--repair").err)
    assert cli("drop", cache, name).code == 0

    assert_same_training(cached(*smolvla), expected)
    assert cli("verify", cache).code == 0


def test_a_process_stops_waiting_when_another_fails(monkeypatch):
    from latentcache.integrations.lerobot.fill import _together

    store = torch.distributed.HashStore()
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_get_default_store", lambda: store)
    with pytest.raises(MemoryError), _together("shards", 2):
        raise MemoryError

    with pytest.raises(lc.CacheError, match="Another process failed"), _together("shards", 2):
        pass


def freeze_resnets_keeping_ema(policy):
    """Keep gradients from the backbone, whose weights still count as trainable for the EMA."""
    policy.model.backbone.register_forward_hook(
        lambda _, __, maps: {name: each.detach() for name, each in maps.items()}
    )


def test_a_new_run_reuses_the_cache_and_encodes_only_what_changed(
    stock, cached, cache, smolvla, tmp_path, capsys
):
    trained = cached(*smolvla).checkpoint / "pretrained_model"
    capsys.readouterr()

    assert cached(f"--policy.path={trained}", "--seed=3", "--batch_size=2").code == 0
    assert "The cache is up to date" in capsys.readouterr().err
    assert lc.status(cache).ok

    longer = f"--dataset.root={write_dataset(tmp_path / 'longer', lengths=(*LENGTHS, 5))}"
    flags = [*smolvla, longer, "--batch_size=16"]
    assert_same_training(cached(*flags), stock(*flags))
    assert "Cached 10 images" in capsys.readouterr().err


def test_a_pushed_cache_is_trained_on_by_its_url(
    stock, cached, cache, smolvla, videos, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("LATENTCACHE_HOME", str(tmp_path / "home"))
    expected = cached(*smolvla)
    url = lc.push(cache, (tmp_path / "store").as_uri()).url
    shutil.rmtree(cache)
    own_copy = f"--dataset.root={shutil.copytree(videos, tmp_path / 'own copy')}"
    capsys.readouterr()

    assert_same_training(cached(*smolvla, own_copy, cache=url), expected)
    assert "The cache is up to date" in capsys.readouterr().err


def test_the_manuals_commands(stock, cached, smolvla, tmp_path, monkeypatch):
    pages = [Path(__file__).parents[2] / page for page in ("README.md", "docs/lerobot.md")]
    texts = [*(page.read_text() for page in pages), app["lerobot-train"].help_epilogue]
    commands = set(
        re.findall(r"^ *latentcache lerobot-train --cache \w+ (.*)", "\n".join(texts), re.M)
    )
    base = stock(*smolvla, "--steps=1").checkpoint / "pretrained_model"
    monkeypatch.chdir(tmp_path)
    shutil.copytree(base, "lerobot/smolvla_base")
    shutil.copy(base / "train_config.json", ".")

    commands = {each for each in commands if "fastwam" not in each}  # It has its own tests.
    assert len(commands) == 4
    for command in commands:
        narrow = {"type=act": ACT[1:], "type=diffusion": DIFFUSION[1:]}
        flags = [flag for word, each in narrow.items() if word in command for flag in each]
        assert cached(*command.split(), *flags, "--steps=1").code == 0


def test_spawned_workers(stock, cached, smolvla):
    assert_same_training(cached(*smolvla, "--num_workers=1"), stock(*smolvla))


def test_a_killed_fill_resumes_and_the_checkpoint_needs_no_latentcache(
    stock, cli, cache, videos, smolvla, tmp_path
):
    output = tmp_path / "output"
    words = ["lerobot-train", "--cache", cache, *COMMON, *smolvla]
    words += [f"--dataset.root={videos}", f"--output_dir={output}"]
    wait = "[time.sleep(0.1) for _ in range(300) if not any(Path(sys.argv[3]).glob('parts/*/*'))]"
    kill = f"from pathlib import Path; {wait}; time.sleep(3); os.kill(os.getpid(), signal.SIGKILL)"

    killed = python("-c", SLOWED.format(on_last_episode=kill), *words)

    assert killed.returncode == -signal.SIGKILL, killed.stderr
    [problem] = (each for each in lc.status(cache).problems if "Run: " in each)
    program, *advised = shlex.split(problem.partition("Run: ")[2], comments=True)
    assert [program, *advised] == ["latentcache", *map(str, words)]

    finished = cli(*advised, "--json")

    assert 0 < finished.json()["encoded_frames"] < 2 * sum(LENGTHS)
    assert lc.status(cache).ok
    weights = "checkpoints/last/pretrained_model/model.safetensors"
    torch.testing.assert_close(load(output / weights), load(stock(*smolvla).output / weights))
    acted = python("-c", ACTS_ALONE, (output / weights).parent)
    assert torch.tensor(json.loads(acted.stdout.splitlines()[-1])).shape == (1, 2), acted.stderr


def load(file):
    from safetensors.torch import load_file

    return load_file(file)


def test_two_processes_share_a_fill_that_outlasts_their_timeout(cache, videos, smolvla, tmp_path):
    script = tmp_path / "slowed.py"
    script.write_text(SLOWED.format(on_last_episode="time.sleep(12)"))
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launch += ["--main_process_port=0"]
    flags = [*COMMON, *smolvla, f"--dataset.root={videos}"]
    group = "--accelerator.init_process_group"
    flags += [f"{group}.backend=gloo"]

    ours = python(
        *launch, script, "lerobot-train", "--cache", cache, "--json", *flags,
        f"{group}.timeout=10", f"--output_dir={tmp_path / 'ours'}",
    )  # fmt: skip
    theirs = python(
        *launch,
        "-m",
        "lerobot.scripts.lerobot_train",
        *flags,
        f"--output_dir={tmp_path / 'theirs'}",
    )

    assert (ours.returncode, theirs.returncode) == (0, 0), ours.stderr + theirs.stderr
    shares = [json.loads(line)["encoded_frames"] for line in ours.stdout.splitlines()]
    assert shares == [42, 42]
    assert lc.status(cache).ok
    weights = "checkpoints/last/pretrained_model/model.safetensors"
    torch.testing.assert_close(*(load(tmp_path / run / weights) for run in ("ours", "theirs")))


class TaggedHandler(Handler):
    """Also lists the tag `v3.0`, and takes it as the name of a commit."""

    def do_GET(self):
        if self.path.endswith("/refs"):
            tag = {"name": "v3.0", "ref": "refs/tags/v3.0", "targetCommit": self.server.tagged}
            refs = {"branches": [], "converts": [], "tags": [tag]}
            return self.answer(json.dumps(refs).encode(), 200, {})
        self.path = self.path.replace("/v3.0", f"/{self.server.tagged}")
        return super().do_GET()

    do_HEAD = do_GET


def test_a_hub_dataset_is_cached_at_lerobots_revision(
    stock, cache, videos, smolvla, tmp_path, monkeypatch
):
    from huggingface_hub import constants
    from huggingface_hub.hf_api import api
    from lerobot.datasets import dataset_metadata, lerobot_dataset

    with Hub() as hub:
        hub.RequestHandlerClass = TaggedHandler
        hub.tagged = hub.push(videos)
        hub.push(write_dataset(tmp_path / "newer", seed=1))
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        for module in (dataset_metadata, lerobot_dataset):
            monkeypatch.setattr(module, "HF_LEROBOT_HUB_CACHE", tmp_path / "downloads")
        monkeypatch.setattr(dataset_metadata, "HF_LEROBOT_HOME", tmp_path / "home")

        found = train(tmp_path / "ours", smolvla, cache=cache)
        hub.shutdown()

    assert_same_training(found, stock(*smolvla))
    assert hub.tagged in lc.status(cache).source["path"]
