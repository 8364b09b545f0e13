"""Comparison sets, from runs as Hydra leaves them."""

import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import save_file

import builders
import latentcache as lc
from latentcache.bundle import check
from latentcache.bundle.run import check_process
from support import DATA, EXAMPLES, run_example, tree

CONFIG = """# the run's
window: 2
rate: 1e1
model: {_target_: policy.Head, width: 64, shape: "${out}"}
out: [3, 2]
image: {size: 16}
key: image
"""
SET = {
    "version": 1,
    "build": "policy.py:Head",
    "args": "${model}",
    "dataset": "../data.h5",
    "encoder": "encoder.py:load",
    "encode": "${${key}}",
    "views": ["wrist", "top"],
    "obs_horizon": "${window}",
    "chunk": "${out[0]}",
    "runs": {"both": "runs/*/snapshot.*"},
}


@pytest.fixture
def build(lab, cli):
    """Exports a run whose snapshot is a `state_dict` under data parallelism."""
    torch.manual_seed(0)
    lab.policy = lab.source().Head(64, [3, 2])
    (run := lab.repo / "runs/a/.hydra").mkdir(parents=True)
    (run / "config.yaml").write_text(CONFIG)
    weights = {f"module.{name}": value for name, value in lab.policy.state_dict().items()}
    torch.save({"model": weights, "epoch": 11, "wandb_run_id": "w1"}, run.parent / "snapshot.pt")

    def call(changes=None, *flags, allow="--allow-pickle"):
        content = yaml.safe_dump(SET | changes) if isinstance(changes, dict) else changes
        (lab.repo / "set.yaml").write_text(content or yaml.safe_dump(SET))
        return cli(
            "bundle",
            "build",
            lab.repo / "set.yaml",
            "--out",
            lab.out,
            *flags,
            *[allow] * bool(allow),
        )

    return call


def test_a_run_that_no_cache_trained_gets_every_file_and_acts_as_it_was_trained(lab, build):
    (lab.root / "base.yaml").write_text("policy: {chunk: 99, device: cpu}\narm: {group: 5}\n")
    scale = {"action": {"mean": [1, 2], "std": 10}}

    done = build({"normalize": scale, "exec_n": 2}, "--runner-config", lab.root / "base.yaml")

    home = lab.out / "both_e0012"
    assert done.code == 0 and (home / "training_config.yaml").read_text() == CONFIG
    [row] = json.loads((lab.out / "manifest.json").read_text())
    assert row == json.loads((home / "provenance.json").read_text())
    expected = {"label": "both_e0012", "recipe": "both", "source": "runs/a/snapshot.pt"}
    expected |= {"epoch_index": 11, "completed_epochs": 12, "views": ["wrist", "top"]}
    expected |= {"obs_horizon": 2, "normalized": True, "action_hz": 20, "stride": 1}
    assert (expected | {"wandb_run_id": "w1"}).items() <= row.items() and row["feature_key"]
    assert yaml.safe_load((home / "runner.yaml").read_text()) == {
        "policy": {"ckpt_dir": "both_e0012", "chunk": 3, "exec_n": 2, "device": "cpu"},
        "arm": {"group": 5},
        "action": {"hz": 20, "preview_time": 0.05},
        "cameras": {"wrist": True},
    }
    views = [lab.cache.read(f"conv/{view}", 2)[[0, 0]] for view in ("wrist", "top")]
    output = lab.policy(torch.tensor(np.concatenate(views, 1))[None])[0, 0].detach().numpy()
    action = lc.load_bundle(home, trust_code=True).step(lab.observation(0))
    np.testing.assert_allclose(action, output * 10 + [1, 2], atol=0.01)


def test_each_distinct_encoder_is_stored_once_and_a_second_export_leaves_nothing_stale(
    lab, build, cli
):
    run = {"path": "runs/a", "feature_key": "tokens"}
    runs = {
        "a": run,
        "b": run | {"encode": {"fit": "pad"}},
        "c": run | {"encode": {"args": {"seed": 1}}},
    }
    assert build({"runs": runs, "val": "1:"}).code == 0

    rows = json.loads((lab.out / "manifest.json").read_text())
    a, b, c = (next(iter(row["encoders"].values())) for row in rows)
    assert a == b != c and len(list(lab.out.glob("encoders/*"))) == 2
    table = cli("bundle", "check", lab.out, "--trust-code").out.splitlines()
    assert table[2].split()[:3] == ["policy", "held-out", "error"]
    assert [(line.split()[0], line.count(" ms")) for line in table[3:6]] == [
        (f"{n}_e0012", 2) for n in "abc"
    ]
    with pytest.raises(lc.UsageError, match="a_e0012, b_e0012, c_e0012"):
        lab.load()
    assert build().code == 0
    assert "a_e0012" not in (lab.out / "SHA256SUMS").read_text() and lc.check_bundle(lab.out).ok


@pytest.mark.filterwarnings("ignore:Preflight")
def test_a_run_may_have_dimensions_relative_actions_a_task_text_and_a_dataset(lab, build):
    extra = "\ndef act(policy, obs, proprio, task, dataset):\n"
    extra += "    return policy(obs, proprio) + len(task[0]) + 10 * dataset[0]\n"
    policy = lab.source(extra).Head(2 * (4 * 8 + 2), [3, 2])
    torch.save({"model": policy.state_dict(), "epoch": 0}, lab.repo / "runs/a/snapshot.pt")
    changes = {"cache": "../cache", "encoder": "conv", "encode": None, "val": [2], "tokens": 4}
    changes |= {"args": {"width": 68, "shape": [3, 2]}, "call": "policy.py:act", "join": "concat"}
    changes |= {"inputs": ["obs", "proprio", "task_text", "dataset"], "dataset_index": 1}
    changes |= {"proprio_fields": ["timestamp", "state"], "act_fields": ["action", "grip"]}
    changes |= {"dims": {"proprio": [3, 1], "action": [0, 2]}, "absolute": {"action": [2]}}
    changes |= {"relative_to": {"action": "state"}, "normalize": {"action": "zscore"}}

    assert build(changes).code == 0

    data, seen = lab.data, lab.observation(0)
    # The run's samples dropped the last two frames of each of the two training episodes.
    frames = np.add.outer(np.r_[0:14, 16:30], range(3))
    moves = data["action"][frames, 0] - data["state"][frames[:, :1], 0]
    served = np.stack([moves, data["grip"][frames]], -1).reshape(-1, 2)
    obs = np.concatenate([lab.cache.read(f"conv/{v}", 2)[[0, 0]] for v in ("wrist", "top")], -1)
    proprio = [[seen["state"][2], seen["state"][0]]] * 2
    output = policy(torch.tensor(obs)[None], torch.tensor([proprio]))[0].detach().numpy() + 12
    expected = output * served.std(0) + served.mean(0) + [seen["state"][0], 0]
    np.testing.assert_allclose(lab.load().predict(seen, task="go"), expected, rtol=1e-4)
    assert "dataset_index" in build(changes | {"dataset_index": None}).err
    assert "dims has no state" in build(changes | {"dims": {"state": [0]}}).err


def test_a_cached_run_takes_the_caches_statistics_proprioception_and_text(lab, build):
    lab.encode("words", kind="texts")
    policy = lab.source().Head(16 + 4 + 3, [2, 3])
    save_file(policy.state_dict(), lab.repo / "head.safetensors", {"epoch": "0"})
    changes = {
        "runs": {"x": "head.safetensors"},
        "args": {"width": 23, "shape": [2, 3]},
        **{"cache": "../cache", "encoder": "conv", "encode": {}, "text_encoder": "words"},
        **{"views": ["top"], "obs_horizon": 1, "chunk": 2, "stride": 2, "val": [2]},
        **{"act_fields": ["action", "grip"], "proprio_fields": ["state", "timestamp"]},
        "normalize": {"action": "zscore"},
    }

    assert build(changes, allow=None).code == 0

    seen, runner = lab.observation(0, ["top", "state", "timestamp"]), lab.load()
    inputs = (
        lab.cache.read("conv/top", 2)[0],
        np.r_[seen["state"], seen["timestamp"]],
        np.array([*b"go\0"]) / 64,
    )
    output = policy(*(torch.tensor(each)[None] for each in inputs))[0, 0].detach().numpy()
    trained = np.c_[lab.data["action"], lab.data["grip"]][:32]
    expected = output * trained.std(0) + trained.mean(0)
    np.testing.assert_allclose(runner.step(seen, task="go"), expected, atol=1e-2)
    assert runner.card["step_hz"] == 20
    assert (runner.card["action_hz"], runner.card["proprio_fields"]) == (10, ["state", "timestamp"])


def test_a_snapshot_that_training_replaces_is_read_from_one_handle(lab, build, monkeypatch):
    snapshot, load = lab.repo / "runs/a/snapshot.pt", torch.load
    torch.save(load(snapshot) | {"epoch": 12}, newer := lab.root / "newer.pt")
    digest = subprocess.check_output(["sha256sum", snapshot], text=True)[:64]
    monkeypatch.setattr(torch, "load", lambda *a, **k: (newer.replace(snapshot), load(*a, **k))[1])

    assert build().code == 0

    [row] = json.loads((lab.out / "manifest.json").read_text())
    assert (row["label"], row["source_sha256"]) == ("both_e0012", digest)


def test_pickles_are_read_only_on_request(lab, build):
    refused = build(allow=None)

    assert refused.code == 1 and "--allow-pickle" in refused.err and not lab.out.exists()


def test_a_set_file_from_windows_reads_the_same(lab, build):
    text = yaml.safe_dump(SET | {"runs": {"both": "runs\\a"}, "dataset": "..\\data.h5"})

    assert build("\ufeff" + text.replace("\n", "\r\n\r\n") + "action_hz: ${rate}").code == 0

    assert lab.load().card["action_hz"] == 10


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "version 2. Upgrade"),
        ("runs: {}", "Begin it with `version: 1`"),
        ("version: 1\nruns: [", "line 2"),
        ("version: 1\nversion: 1", "version comes twice"),
        ({"veiws": []}, "no key `veiws`. Did you mean `views`?"),
        ({"views": "top"}, "views cannot be 'top'. Give a list"),
        ({"views": ["top", "top"]}, "each once"),
        ({"views": ["side"]}, "no camera 'side'"),
        ({"chunk": 0}, "chunk cannot be 0"),
        ({"chunk": "${length}"}, "no entry ${length}"),
        ({"runs": {}}, "no `runs`"),
        ({"runs": {"../up": "runs/a"}}, "folder's name"),
        ({"runs": {"x": "runs/b*"}}, "run x: runs/b* matches no snapshot"),
        ({"runs": {"x": "*.py"}}, "matches 2 snapshots:\n  encoder.py\n  policy.py"),
        (
            {"runs": {"x": "policy.py"}, "args": {}, "obs_horizon": 2, "chunk": 3, "encode": {}},
            "Cannot read",
        ),
        ({"encoder": None}, "lacks encoder"),
        ({"dataset": None}, "names no data"),
        ({"encode": {"sise": 1}}, "encode has no sise"),
        ({"val": 0.1}, "Name the episodes"),
        ({"normalize": {"actions": "zscore"}}, "normalize has no actions"),
        ({"normalize": {"action": "zscore"}}, "statistics of action are unknown"),
        ({"normalize": {"action": {"mean": "mu", "std": 1}}}, "no statistics in 'mu'"),
        ({"normalize": {"action": {"mean": float("nan"), "std": 1}}}, "NaN"),
        (
            {"normalize": {"action": {"mean": "width", "std": 1}}},
            "a state_dict, with no statistics",
        ),
        ({"encode": {"args": [1]}}, "must be mappings"),
        ({"chunk": "${oc.env:HOME}"}, "Write the value out"),
        ({"output": "normalized"}, "no statistics to undo"),
        ({"tokens": 4}, "config has 4 tokens, and 2 views of 4 give 8"),
        ({"obs_horizon": 3}, "Calling the policy failed"),
        ({"expect": {"linear.in_features": 32}}, "linear.in_features is 64, and 32 is expected"),
        ({"args": {"width": 32, "shape": [3, 2]}}, "weights do not fit"),
    ],
)
def test_a_bad_set_file_says_what_to_do(changes, message, lab, build):
    refused = build(changes)

    assert refused.code and message in refused.err and not lab.out.exists()


@pytest.mark.filterwarnings("ignore:The dataset holds exact copies")
def test_the_example_trains_four_policies_and_exports_them(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "try_in_fresh_process", check_process.replay_all)
    folder = shutil.copytree(EXAMPLES / "comparison", tmp_path / "lab", ignore=lambda *_: ["runs"])
    made = builders.episodes(*[12] * 5, size=(32, 32))
    for number, episode in enumerate(made):
        episode.frames = np.zeros_like(episode.frames)
        episode.frames[..., number % 2] = 255
        episode.action[:] = [100 + 50 * (number % 2), 3]
    cameras = builders.TOP, builders.WRIST
    dataset = builders.write_lerobot(tmp_path / "data", made, codec="png", cameras=cameras)
    model, out = DATA / "format-1/model", tmp_path / "ship"
    with monkeypatch.context() as training:
        training.syspath_prepend(folder)
        words = f"--views top wrist --size 16 --val 0 1 --epochs 60 --encoder {model}".split()
        run_example(folder / "train", dataset, *words)
        del sys.modules["policy"]

    run_example(folder / "export", "--out", out, "--write-pickles")

    rows = json.loads((out / "manifest.json").read_text())
    assert [(r["label"], r["feature_key"], len(r["views"]), r["normalized"]) for r in rows] == [
        ("cls_1cam_e0060", "cls", 1, True),
        ("cls_2cam_raw_e0060", "cls", 2, False),
        ("patch_1cam_raw_e0060", "patches", 1, False),
        ("patch_2cam_e0060", "patches", 2, True),
    ]
    assert all(r["held_out"]["error"] < r["held_out"]["error_of_the_mean"] / 2 for r in rows)
    assert sum(name.endswith("/model.safetensors") for name in tree(out)) == 1
    monkeypatch.syspath_prepend(out / "runtime")
    old = [
        torch.load(out / rows[1]["label"] / f"{n}.pt", weights_only=False)
        for n in ("encoder", "policy")
    ]
    del sys.modules["policy"]
    assert not old[0].training and not old[1].training
    assert bytes(tmp_path) not in (out / rows[1]["label"] / "encoder.pt").read_bytes()
    frame = made[1].frames[0]
    token = old[0](torch.tensor(frame[:16, :16]).permute(2, 0, 1)[None] / 255)
    action = lc.load_bundle(out / rows[1]["label"], trust_code=True).step(
        {"top": frame, "wrist": frame}
    )
    np.testing.assert_allclose(
        old[1](token.expand(1, 2, 2, -1), None, None)[0][0, -1, 0].detach(), action, 1e-4
    )


def test_runs_on_other_grounds_are_marked_and_a_changed_cache_needs_its_version(lab, build):
    cached = {"path": "runs/a", "cache": "../cache", "encoder": "conv", "val": [1]}
    runs = {"a": {"path": "runs/a", "val": [2]}, "b": cached | {"normalize": {"action": "zscore"}}}
    assert "not comparable: action in episodes 1 of data.h5; action in" in build({"runs": runs}).out

    with h5py.File(lab.dataset, "r+") as file:
        file["action"][0] = 0
    lab.encode("load", name="conv", size=16)

    assert "`cache_version`" in build({"runs": runs}).err
    assert build({"runs": runs, "cache_version": 1}).code == 0


def test_the_working_folder_is_never_replaced(lab, build, monkeypatch):
    lab.out.mkdir()
    monkeypatch.chdir(lab.out)

    assert "while it is the working folder" in build().err
