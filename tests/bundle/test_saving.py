"""What an export carries, and what stops it."""

import json
import logging
import runpy
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from omegaconf import OmegaConf
from safetensors.torch import load_file

import latentcache as lc
from latentcache.bundle.save import encoder_store
from support import DATA, blocks, tree

STATEFUL = """
import collections, dataclasses, functools

GAIN = 1
Range = collections.namedtuple("Range", "low high")


@dataclasses.dataclass(frozen=True, slots=True)
class Scaler:
    factor: object = None


class Stateful(Head):
    limit = None

    def __init__(self, width, shape):
        super().__init__(width, shape)
        self.mean, self.fitted, self.scaler, self.range = None, False, Scaler(), Range(0, 0)
        self.register_buffer("codes", torch.empty(0))
        self.register_buffer("shift", torch.zeros(1), persistent=False)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.unregistered, self.lstm = [nn.Linear(2, 2)], nn.LSTM(2, 2)
        self.post, self.lazy = functools.partial(torch.clamp, max=1e30), nn.LazyLinear(2)
        self.calls = self.pace = self.drift = 0

    def forward(self, z):
        self.calls, self.shift = self.calls + self.pace, self.shift + self.drift
        out = self.unregistered[0](super().forward(z)) + self.mean["action"] + self.shift
        out = out * float(self.scaler.factor) + self.codes.sum() + self.range.high + self.turn.real
        return self.post(self.lazy(self.lstm(out)[0]) + GAIN * out), "a loss"
"""


def fit(policy):
    policy.lazy(torch.ones(2))
    policy.mean, policy.fitted = {"action": torch.tensor([1.0, 2])}, True
    policy.scaler, policy.range = type(policy.scaler)(np.array(3.0)), policy.range._replace(high=4)
    policy.codes, policy.shift, policy.turn = (
        torch.ones(5),
        torch.tensor([6.0]),
        torch.tensor(7j + 1),
    )
    return policy


def test_state_outside_state_dict_is_carried(lab):
    fields = {"z": lc.Window("conv/top"), "a": lc.Window("action", range(3))}
    policy = fit(lab.prepare(fields, extra=STATEFUL, kind="Stateful"))
    latent = torch.tensor(lab.cache.read("conv/top", 2)[:1])

    lab.save()

    expected = policy(latent)[0][0, 0].detach()
    np.testing.assert_allclose(lab.load().step(lab.observation(0)), expected, rtol=1e-3)
    assert policy.training
    stored = load_file(lab.out / "policy/policy.safetensors")
    torch.testing.assert_close(
        {n: stored[n] for n in policy.state_dict()}, dict(policy.state_dict())
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: p.linear.bias.data.fill_(torch.inf), "linear.bias holds NaN or infinity"),
        (lambda p: p.mean["action"].fill_(torch.nan), "mean holds NaN"),
        (lambda p: p.codes.fill_(3e38), "actions hold NaN or infinity"),
        (lambda p: setattr(p, "fitted", False), "fitted is false"),
        (
            lambda p: setattr(p, "log", SimpleNamespace()),
            "log cannot be carried.*'log' to `ignore`",
        ),
        (lambda p: setattr(p, "lstm", torch.nn.GRU(2, 2)), "weights do not fit.*lstm"),
        (lambda p: setattr(p, "width", 7), "width is 7.*Give the arguments"),
        (lambda p: p.linear.register_forward_hook(lambda *a: None), "linear._forward_hooks cannot"),
        (lambda p: setattr(type(p), "limit", 9), "limit cannot be carried: it is 9 in the code"),
        (lambda p: setattr(p, "post", partial(torch.clamp, max=1e9)), "post.max cannot be carried"),
        (lambda p: p.forward.__globals__.update(GAIN=2), "differ from the trained one's"),
        (lambda p: setattr(p, "drift", 1), "in two ways"),
        (lambda p: setattr(p, "pace", 1), "calls changes with each"),
    ],
)
def test_a_policy_that_is_unsound_or_cannot_be_carried_stops_the_export(spoil, message, lab):
    spoil(fit(lab.prepare(extra=STATEFUL, kind="Stateful")))

    with pytest.raises(lc.BundleError, match=message):
        lab.save()

    assert not lab.out.exists()


def test_wrappers_ignored_attributes_and_noise_are_exported(lab):
    noisy = "\nclass Noisy(Head):\n    def forward(self, z):\n"
    noisy += "        return super().forward(z) + torch.randn(len(z), 3, 2)\n"
    policy = lab.prepare(extra=noisy, kind="Noisy")
    policy.trainer, policy.spare = object(), None
    lab.policy, before = torch.nn.DataParallel(policy), torch.get_rng_state()

    lab.save(ignore=["trainer"])

    assert torch.equal(before, torch.get_rng_state())
    assert lc.check_bundle(lab.out, trust_code=True).policies[0]["action_error"] < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["zz"]}, "cannot give the policy 'zz'.*a, a_is_pad, z"),
        ({"inputs": ["a"]}, "offset 2, which a robot has not seen"),
        ({"inputs": []}, "inputs is empty"),
        ({"target": "z"}, "cannot be executed"),
        ({"exec_n": 4}, "has 3 actions"),
        ({"output": "scaled"}, "normalized, raw"),
        ({"action_hz": 0}, "above 0"),
        ({"build": "policy"}, "file.py:name"),
        ({"build": "absent.py:Head"}, "no file"),
        ({"build": "absent.module:Head"}, "no module"),
        ({"args": {"depth": 1}}, "unexpected keyword argument 'depth'"),
        ({"call": "torch:is_tensor"}, "Calling the policy"),
        ({"files": ["absent.yaml"]}, "does not exist"),
        ({"samples": {}}, "cache.samples"),
        ({"held_out": [2]}, "other side"),
        ({"source": "absent.h5"}, "no dataset at .*absent.h5"),
        ({"encoder": blocks}, "not the encoder that made 'conv'"),
    ],
)
def test_bad_options_say_what_to_do(options, message, lab):
    lab.prepare()

    with pytest.raises(lc.LatentCacheError, match=message):
        lab.save(**options)


def test_a_result_of_another_shape_needs_a_call(lab):
    extra = "\nclass Wide(Head):\n    def forward(self, z):\n"
    extra += "        return super().forward(z)[:, None]\n"
    lab.prepare(extra=extra + "\ndef act(policy, z):\n    return policy(z)[:, 0]\n", kind="Wide")

    with pytest.raises(lc.BundleError, match=r"returns \[1, 1, 3, 2\].*\[1, 3, 2\].*call="):
        lab.save()
    assert lab.save(call=f"{lab.repo}/policy.py:act").ok


def test_the_card_and_the_provenance_describe_it_without_absolute_paths(lab):
    policy = lab.prepare()

    report = lab.save(exec_n=2, held_out=lab.val)

    assert yaml.safe_load((lab.out / "policy/card.yaml").read_text()) == lab.load().card
    card = {"views": ["top"], "img_size": 16, "obs_horizon": 2, "stride": 2, "chunk": 3}
    card |= {"exec_n": 2, "action_hz": 20, "act_fields": ["action"], "proprio_fields": []}
    assert card.items() <= lab.load().card.items()
    [batch] = lab.val.samples(lab.samples.fields, edges="pad").batches(16, shuffle=False)
    errors = (policy(batch["z"]) - batch["a"])[:, 0].detach().numpy() * lab.data["action"][:32].std(
        0
    )
    assert report.policies[0]["held_out"]["error"] == pytest.approx(
        np.sqrt((errors**2).mean()), 1e-4
    )
    trained, unseen = np.split(lab.data["action"], [32])
    assert report.policies[0]["held_out"]["error_of_the_mean"] == pytest.approx(
        np.sqrt(((unseen - trained.mean(0)) ** 2).mean()), 1e-4
    )
    versions = json.loads((lab.out / "bundle.json").read_text())["versions"]
    assert versions["torch"] == torch.__version__
    assert not [name for name, content in tree(lab.out).items() if bytes(lab.root) in content]


def test_an_edited_encoder_or_dataset_stops_the_export(lab):
    lab.prepare()
    encoder = lab.repo / "encoder.py"
    code = encoder.read_text()
    encoder.write_text(code.replace("manual_seed(seed)", "manual_seed(5)"))
    with pytest.raises(lc.MismatchError, match="weights"):
        lab.save()

    encoder.write_text(code)
    with pytest.raises(lc.SourceError, match="no training episode with the frames"):
        lab.save(source=DATA / "upstream/swm_hdf5")


def test_code_that_only_the_cache_names_needs_trust(lab, monkeypatch):
    lab.prepare()
    monkeypatch.setattr(encoder_store, "has_run", lambda file: False)

    with pytest.raises(lc.EncoderError, match="trust_code=True"):
        lab.save()
    assert lab.save(trust_code=True).ok


def test_an_encoder_that_was_an_object_needs_its_source(lab):
    lab.encode(blocks, name="blocks")
    lab.prepare({"z": lc.Window("blocks/top"), "a": lc.Window("action")})
    (lab.repo / "means.py").write_text(
        "import torch.nn.functional as F\n"
        "make = lambda: lambda x: F.adaptive_avg_pool2d(x * 255, 8).permute(0, 2, 3, 1)\n"
    )

    with pytest.raises(lc.BundleError, match="a Python object.*file.py:factory"):
        lab.save(encoder=blocks)
    assert lab.save(encoder={"blocks": f"{lab.repo}/means.py:make"}).ok
    with pytest.raises(lc.UsageError, match="Give frames of that size.$"):
        lab.load(any_size=True).step({"top": np.zeros((8, 8, 3), np.uint8)})


@pytest.mark.parametrize("kind", ["argument", "checkpoint"])
def test_pickled_encoder_weights_become_safetensors(kind, lab):
    if kind == "argument":
        weights = {"0.weight": torch.randn(4, 3, 8, 8), "0.bias": torch.ones(4)}
        torch.save({"model": weights, "step": 3}, lab.repo / "vae.pt")
        lab.encode("load", name="own", args={"ckpt": lab.repo / "vae.pt"})
    else:
        folder = shutil.copytree(DATA / "format-1/model", lab.repo / "model")
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
        lab.encode(folder, name="own")
    policy = lab.prepare({"z": lc.Window("own/top"), "a": lc.Window("action")})
    expected = policy(torch.tensor(lab.cache.read("own/top", 2)))[0].detach()

    lab.save()
    shutil.rmtree(lab.repo)

    np.testing.assert_allclose(lab.load().step(lab.observation(0)), expected, atol=1e-2)
    suffixes = {file.suffix for file in lab.out.rglob("*")}
    assert suffixes == {"", ".json", ".py", ".safetensors", ".yaml"}


def test_lazy_relative_and_dynamic_imports_and_data_files_come_from_the_bundle(lab, monkeypatch):
    (lab.repo / "nets/more.py").write_text("from . import layers\nfrom .layers import squash\n")
    (lab.repo / "nets/plugin.py").write_text("SIGN = -1\n")
    (lab.repo / "gain.txt").write_text("3")
    extra = """
class Lazy(Head):
    def forward(self, z):
        import importlib, pathlib
        import nets.more as more

        gain = float(pathlib.Path(__file__).with_name("gain.txt").read_text())
        sign = importlib.import_module("nets." + "plugin").SIGN
        return more.squash(super().forward(z)) * gain * sign
"""
    policy = lab.prepare(
        {"z": lc.Window("conv/top"), "a": lc.Window("action")}, extra=extra, kind="Lazy"
    )
    with monkeypatch.context() as training:
        training.syspath_prepend(lab.repo)
        expected = policy(torch.tensor(lab.cache.read("conv/top", 2)))[0].detach()
        with pytest.raises(lc.BundleError, match="(?s)gain.txt.*`files`"):
            lab.save()
        lab.save(files=[lab.repo / "gain.txt", lab.repo / "nets"])
    for name in [name for name in sys.modules if name.split(".")[0] == "nets"]:
        del sys.modules[name]
    shutil.rmtree(lab.repo)

    np.testing.assert_allclose(lab.load().step(lab.observation(0)), expected, atol=1e-3)


def test_a_training_script_that_exports_on_import_is_stopped(lab):
    lab.prepare()
    with (lab.repo / "policy.py").open("a") as file:
        file.write("import latentcache as lc\n")
        file.write("lc.save_bundle('x', nn.ReLU(), samples=0, inputs=0, target=0, build='')\n")

    with pytest.raises(lc.BundleError, match="policy.py exports a bundle when it is imported"):
        lab.save()


@pytest.mark.parametrize(("cast", "dtype"), [("", "bfloat16"), (".bfloat16()", "float32")])
def test_half_weights_get_float32_inputs_unless_they_cannot_take_them(cast, dtype, lab):
    extra = "\nclass Half(Head):\n    def forward(self, s):\n"
    extra += f"        return self.linear((s - 1){cast})\n"
    fields = {"z": lc.Window("state"), "a": lc.Window("action")}
    policy = lab.prepare(fields, extra=extra, kind="Half").bfloat16()
    state = np.array([1.001, 1, 1])
    policy.linear.bias.data.zero_()

    lab.save()

    expected = policy(torch.tensor(state).to(getattr(torch, dtype))).float().detach()
    np.testing.assert_array_equal(lab.load().step({"state": state}), expected)


def test_arguments_keep_their_types_and_a_config_takes_its_files_but_not_its_folders(lab):
    extra = """
class Configured(Head):
    def __init__(self, width, shape, cfg={}):
        super().__init__(width, shape)
        self.cfg = cfg

    def forward(self, z):
        gain = float(open(self.cfg["file"]).read()) * self.cfg["by"][0]
        return super().forward(z) * gain * len(self.cfg["sizes"] + (1,))
"""
    (lab.root / "gain.txt").write_text("3")
    cfg = {"file": str(lab.root / "gain.txt"), "out": str(lab.root), "by": {0: 2}, "sizes": (8,)}
    policy = lab.prepare(
        {"z": lc.Window("conv/top"), "a": lc.Window("action")}, extra=extra, kind="Configured"
    )
    policy.cfg = cfg | {"steps": 5}
    expected = policy(torch.tensor(lab.cache.read("conv/top", 2)))[0].detach()
    policy.linear = torch.compile(policy.linear, backend="eager")

    lab.save(args=lab.args | {"cfg": cfg})
    (lab.root / "gain.txt").unlink()

    np.testing.assert_allclose(lab.load().step(lab.observation(0)), expected, atol=1e-2)
    assert [file.name for file in lab.out.glob("files/*/*")] == ["gain.txt"]
    assert not [name for name, content in tree(lab.out).items() if bytes(lab.root) in content]


def test_hydra_configs_give_the_same_bundle_as_dicts_and_lists(lab):
    fields = {"z": lc.Window("conv/top"), "a": lc.Window("action", block=1)}
    fields |= {name: lc.Window(name, block=1) for name in ("state", "grip")}
    policy = lab.prepare(fields, inputs=["z", ["state", "grip"]], target=["a"])
    policy.trainer = object()
    options = {
        **lab.field_names,
        "args": lab.args,
        "files": [str(lab.repo / "nets")],
        "ignore": ["trainer"],
        "encoder": {"conv": f"{lab.repo}/encoder.py:load"},
    }
    lab.save(out=lab.root / "plain", **options)

    lab.save(**OmegaConf.create(options))

    plain, hydra = tree(lab.root / "plain"), tree(lab.out)
    assert plain.keys() == hydra.keys()
    # These two hold the time of the export, and its checksum.
    assert {str(n) for n in plain if plain[n] != hydra[n]} <= {"bundle.json", "SHA256SUMS"}


def test_a_policy_may_keep_its_hydra_config_as_an_attribute(lab):
    source = (
        "import torch\n"
        "class Scaled(torch.nn.Linear):\n"
        "    def __init__(self, cfg):\n"
        "        super().__init__(*cfg['sizes'])\n"
        "        self.cfg, self.sizes = cfg, cfg['sizes']\n"
        "    def forward(self, state):\n"
        "        return super().forward(state) * self.cfg['gain']\n"
    )
    (lab.repo / "scaled.py").write_text(source)
    config = OmegaConf.create({"sizes": [3, 2], "gain": 3.0})
    policy = runpy.run_path(str(lab.repo / "scaled.py"))["Scaled"](config)
    samples = lab.train.samples({"state": lc.Window("state"), "a": lc.Window("action")})
    options = {"inputs": ["state"], "target": "a", "build": f"{lab.repo}/scaled.py:Scaled"}

    lc.save_bundle(lab.out, policy, samples=samples, args={"cfg": config}, **options)

    expected = policy(torch.ones(3)).detach()
    np.testing.assert_allclose(lab.load().step({"state": np.ones(3)}), expected, rtol=1e-5)


def test_an_observation_may_be_a_hydra_config(lab):
    lab.prepare({"z": lc.Window("state"), "a": lc.Window("action")})
    lab.save()
    runner, observation = lab.load(), {"state": [1.0, 0.5, 1.5]}

    action = runner.step(OmegaConf.create(observation))

    np.testing.assert_array_equal(action, runner.step(observation))


def test_the_slow_steps_of_an_export_are_logged(lab, caplog):
    lab.prepare()

    with caplog.at_level(logging.INFO, "latentcache"):
        lab.save()

    assert "Verifying and copying the encoder conv" in caplog.messages
    assert "Replaying policy in a fresh process" in caplog.messages
