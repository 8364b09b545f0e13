"""What the recording covers, and how tight the replay's tolerances are."""

import h5py
import numpy as np
import pytest

import builders
import latentcache as lc
from latentcache.bundle import serialization
from shipping import SIZE

RECORDING = "policy/recording.safetensors"


def test_the_recording_has_several_episodes_and_the_one_dark_frame(lab):
    frames = np.random.default_rng(0).integers(100, 256, (80, *SIZE, 3), np.uint8)
    frames[:, 0, 0, 0], frames[57, 1:] = np.arange(80), 9
    builders.write_hdf5(lab.dataset, builders.episodes(*[8] * 10), cameras=())
    with h5py.File(lab.dataset, "r+") as file:
        file["top"] = frames
    lab.root = lab.root / "new"
    lab.encode("load", name="conv", size=16)
    lab.prepare({"z": lc.Window("conv/top"), "a": lc.Window("action")})

    lab.save(action_hz=10)

    cases = serialization.read(lab.out / RECORDING)["cases"]
    recorded = [case["steps"][case["frame"]]["observation"]["top"][0, 0, 0] for case in cases]
    assert len({frame // 8 for frame in recorded}) == 6 and 57 in recorded
    darker = "lambda _, x, y: y * (1 + (x[0].mean((1, 2, 3), True)[..., 0] < 0.2))"
    hook = f"    model.register_forward_hook({darker})\n    return model\n"
    for source in (lab.repo / "encoder.py", *lab.out.glob("encoders/*/runtime/encoder.py")):
        source.write_text(source.read_text().replace("    return model\n", hook))
    lab.reseal()
    with pytest.raises(lc.BundleError, match="conv/top, from its recorded input, differs"):
        lab.load()
    with pytest.raises(lc.LatentCacheError, match="conv/top.* differs"):
        lab.save(action_hz=10)


def test_zeroed_latents_stop_the_export(lab):
    lab.prepare()
    rows = lab.cache.read("conv/top", 1).astype(np.float16).tobytes()
    [shard] = (f for f in lab.root.glob("cache/shards/*/*") if rows in f.read_bytes())
    damaged = shard.read_bytes().replace(rows, bytes(len(rows)))
    shard.unlink()
    shard.write_bytes(damaged)

    with pytest.raises(lc.CacheError, match="repair"):
        lab.save(samples=lc.open(lab.root / "cache").samples(lab.samples.fields))


def test_one_unchanged_episode_is_enough_even_if_no_candidate_is_from_it(lab, monkeypatch):
    monkeypatch.setattr("latentcache.bundle.save.selection._BATCH_SIZE", 1)
    monkeypatch.setattr("latentcache.bundle.save.selection._MOST_CANDIDATES", 1)
    lab.prepare()
    changed = int(next(lab.samples.batches(1))["episode"])
    with h5py.File(lab.dataset, "r+") as file:
        file["top"][16 * changed] = 0

    assert lab.save().ok


AUTOCAST = """
class Mixed(Head):
    def forward(self, z):
        with torch.autocast("cpu", torch.bfloat16, enabled=squash(2) == 1):
            return self.linear(z.flatten(1)).reshape(-1, *self.shape) * min(squash(2), 1)
"""


def test_a_policy_that_autocasts_is_held_to_that_precision_and_no_less(lab):
    lab.prepare(extra=AUTOCAST, kind="Mixed")
    lab.save()

    def load_with(squash):
        (lab.out / "runtime/nets/layers.py").write_text(f"squash = lambda x: {squash}")
        lab.reseal()
        return lc.check_bundle(lab.out, trust_code=True, device="cpu")

    assert serialization.read(lab.out / RECORDING)["precision"] == "bfloat16"
    # The autocast is off, as one for CUDA is on a CPU.
    assert 1e-4 < load_with(2).policies[0]["action_error"] < 0.05
    # The actions are about 100, so this changes them by under 2%.
    assert "from recorded cached rows differs" in load_with(0.85).problems[0]


def test_a_half_precision_policy_that_gives_only_the_mean_of_its_actions_fails(lab):
    fields = {"z": lc.Window("state"), "a": lc.Window("action")}
    extra = "\nclass Half(Head):\n    def forward(self, s):\n"
    extra += "        return 100 + squash(self.linear(s.half() - 1)) * 14\n"
    lab.prepare(fields, extra=extra, kind="Half").half().linear.bias.data.zero_()
    lab.policy.linear.weight.data.fill_(0.05)
    lab.save()
    (lab.out / "runtime/nets/layers.py").write_text("squash = lambda x: x * 0")
    lab.reseal()

    with pytest.raises(lc.BundleError, match="from recorded cached rows differs"):
        lab.load()


def test_a_head_on_bfloat16_latents_cannot_pass_with_zeros(lab):
    lab.encode("load", name="half", size=16, precision="bfloat16")
    lab.encode("posterior", name="vae", parent="half/top")
    lab.prepare({"z": lc.Window("vae/top/mu"), "a": lc.Window("action")})
    lab.save()
    recording = serialization.read(lab.out / RECORDING)
    for case in recording["cases"]:  # The replay now gives twice what the cache seems to hold.
        case["steps"][case["frame"]]["rows"]["vae/top/mu"] /= 2
    serialization.write(lab.out / RECORDING, recording)
    lab.reseal()

    with pytest.raises(lc.BundleError, match="vae/top/mu.*error of 1, where rounding allows 0.25"):
        lab.load()


def test_an_unknown_rate_is_a_warning(lab):
    with h5py.File(lab.dataset, "r+") as file:
        del file["timestamp"]
    lab.root = lab.root / "new"
    lab.encode("load", name="conv", size=16)
    lab.prepare()

    with pytest.warns(lc.LatentCacheWarning, match="no frame rate.*action_hz="):
        lab.save()

    assert lab.load().card["step_hz"] is None
    assert lab.save(action_hz=5).policies[0]["step_hz"] == 5
