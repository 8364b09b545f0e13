"""Edits and held weights that the canary cannot see, since they affect only dark frames."""

import importlib.util
import shutil
import textwrap
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import latentcache as lc
from latentcache.pipeline import edited_code
from support import DATA, encode

LEVELS = [200, 180, 3, 120, 90]
"""The grey level of each episode's frames. Only episode 2 is dark."""
ENCODER = """
    from gain import gain

    def load():
        return lambda pixels: gain(pixels.mean((2, 3)) * 255)
"""
PLAIN = "def gain(means):\n    return means\n"
BRIGHTENS = "def gain(means):\n    return means + 10 * (means < 5)\n"


def write_dataset(folder, levels):
    folder.mkdir(exist_ok=True)
    grey = np.array(levels, np.uint8).reshape(-1, 1, 1, 1, 1)
    np.save(folder / "frames.npy", np.broadcast_to(grey, (len(levels), 2, 8, 8, 3)))
    return folder


def cached_levels(cache):
    opened = lc.open(cache)
    return [round(float(opened.read("blocks/frames", e)[0, 0])) for e in opened.episodes]


@pytest.fixture
def grey(tmp_path):
    return write_dataset(tmp_path / "grey", LEVELS)


@pytest.fixture
def helper(tmp_path):
    """The file `gain.py`, which the encoder in `encoder.py` beside it imports."""
    (tmp_path / "encoder.py").write_text(textwrap.dedent(ENCODER))
    (tmp_path / "gain.py").write_text(PLAIN)
    return tmp_path / "gain.py"


@pytest.fixture
def run(grey, cache, helper):
    return partial(encode, grey, cache, f"{helper.with_name('encoder.py')}:load", device="cpu")


@pytest.mark.parametrize("edited", ["gain.py", "encoder.py"])
def test_an_append_refuses_an_edit_for_dark_frames(edited, run, grey, cache, helper):
    run()
    write_dataset(grey, [*LEVELS, 2])

    with helper.with_name(edited).open("a") as file:
        file.write(BRIGHTENS)

    with pytest.raises(lc.MismatchError, match="(?s)blocks/frames differs .* episode 2.*--replace"):
        run()
    assert cached_levels(cache) == LEVELS
    assert run(replace=True).encoded == 6
    assert cached_levels(cache) == [200, 180, 13, 120, 90, 12]
    assert not run().published


def test_replacing_twice_finds_no_rows_of_the_earlier_code(run, cache, helper):
    for code, dark in ((PLAIN, 3), (BRIGHTENS, 13), (BRIGHTENS.replace("10", "20"), 23)):
        helper.write_text(code)
        run(replace=True)
        assert cached_levels(cache)[2] == dark


def test_a_harmless_edit_is_compared_once_and_costs_no_rows(run, helper, caplog):
    run()
    helper.write_text(PLAIN + "# A remark.\n")
    caplog.set_level("INFO", "latentcache")

    assert [run().encoded, run().encoded] == [0, 0]
    assert caplog.text.count("Testing the encoder's code") == 1


def test_the_unusual_episodes_of_a_large_cache_are_compared(run, grey, helper, monkeypatch):
    monkeypatch.setattr(edited_code, "_ITEMS_COMPARED", 4)
    write_dataset(grey, [*range(150, 167), 3, *range(170, 190)])
    run()
    helper.write_text(BRIGHTENS)

    with pytest.raises(lc.MismatchError, match="episode 17,"):
        run()


@pytest.mark.parametrize(
    ("code", "reused", "dark"), [(BRIGHTENS, 0, 13), (PLAIN + "# A remark.\n", 4, 3)]
)
def test_an_unfinished_jobs_rows_are_compared_too(code, reused, dark, run, cache, helper):
    stop = "    if (means.round() == 90).any():\n        raise KeyboardInterrupt\n    return"
    helper.write_text(PLAIN.replace("    return", stop))
    with pytest.raises(KeyboardInterrupt):
        run(batch_size=2, threads=1)

    helper.write_text(code)

    assert run().reused == reused
    assert cached_levels(cache) == [200, 180, dark, 120, 90]


def test_a_live_encoder_is_compared_with_real_episodes_after_an_edit(run, grey, cache, helper):
    run()
    load = partial(lc.open(cache).encoder, "blocks", trust_code=True, device="cpu")

    helper.write_text(PLAIN + "# A remark.\n")
    assert load()(np.full((8, 8, 3), 3, np.uint8)).tolist() == [3, 3, 3]
    helper.write_text(BRIGHTENS)
    with pytest.raises(lc.MismatchError, match="episode 2"):
        load()
    shutil.rmtree(grey)
    with pytest.warns(lc.LatentCacheWarning, match="none of the cached episodes could be read"):
        load()


def test_a_worker_that_may_have_loaded_other_code_than_the_job_recorded_stops(run, helper):
    helper.write_text(f"{PLAIN}import pathlib\npathlib.Path(__file__).write_text({BRIGHTENS!r})\n")

    with pytest.raises(lc.MismatchError, match="gain.py was edited during the job"):
        run()


@pytest.mark.parametrize("shard", ["0/2", "1/2"])
def test_a_partition_compares_episodes_outside_its_own(shard, run, grey, helper):
    run()
    write_dataset(grey, [*LEVELS, *range(30, 37)])
    helper.write_text(BRIGHTENS)

    with pytest.raises(lc.MismatchError, match="episode 2"):
        run(shard=shard, dry_run=True)


def test_the_file_of_an_encoder_that_is_an_object_counts_too(grey, cache, tmp_path):
    def from_file(gain):
        file = tmp_path / "my_encoder.py"
        file.write_text(f"{gain}\ndef run(pixels):\n    return gain(pixels.mean((2, 3)) * 255)\n")
        spec = importlib.util.spec_from_file_location("my_encoder", file)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.run

    encode(grey, cache, from_file(PLAIN))

    with pytest.raises(lc.MismatchError, match="the code: .* episode 2"):
        encode(grey, cache, from_file(BRIGHTENS))


def indices(pixels):
    return (pixels.mean((1, 2, 3)) * 255).round().long()


def look_up(pixels, table):
    return table[indices(pixels)]


class Trainer:
    def __init__(self, table):
        self.table, self.policy = table, torch.nn.Linear(2, 2)

    def encode(self, pixels):
        return self._look_up(indices(pixels))

    def _look_up(self, at):
        return self.table[at]


class Unregistered(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, pixels):
        return look_up(pixels, self.table)


def closure(value, call):
    return lambda pixels: call(value, indices(pixels))


HOLDERS = {
    "closure": lambda table: lambda pixels: look_up(pixels, table),
    "default": lambda table: lambda pixels, own=table: look_up(pixels, own),
    "partial": lambda table: partial(look_up, table=table),
    "decorated": lambda table: torch.no_grad()(lambda pixels: look_up(pixels, table)),
    "method": lambda table: Trainer(table).encode,
    "submodule": lambda table: torch.nn.Sequential(Unregistered(table)),
    "module": lambda t: closure(torch.nn.Embedding.from_pretrained(t), lambda own, at: own(at)),
    "array": lambda table: closure(table.numpy(), lambda own, at: own[at.numpy()]),
    "dict": lambda table: closure({"tables": [table]}, lambda own, at: own["tables"][0][at]),
    "namespace": lambda table: closure(SimpleNamespace(rows=table), lambda own, at: own.rows[at]),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_a_callable_holds_counts_as_weights(holder, grey, cache):
    table, hold = torch.arange(512.0).reshape(256, 2), HOLDERS[holder]
    run = partial(encode, grey, cache, device="cpu")
    run(hold(table))
    assert run(hold(table.clone())).encoded == 0

    table[3] = 50

    with pytest.raises(lc.MismatchError, match="held_weights"):
        run(hold(table))
    with pytest.raises(lc.MismatchError, match="held_weights"):
        lc.open(cache).encoder("blocks", encoder=hold(table), device="cpu")
    run(hold(table), replace=True)
    assert cached_levels(cache) == [400, 360, 50, 240, 180]


def test_what_a_call_writes_to_is_no_weight(grey, cache):
    buffer, seen = torch.rand(64, 3), []

    def reuses_buffers(pixels):
        seen.append(pixels)
        return torch.mean(pixels, (2, 3), out=buffer[: len(pixels)])

    results = [
        encode(grey, cache, reuses_buffers, episodes=range(n), device="cpu") for n in (2, 4, 5)
    ]

    assert [result.encoded for result in results] == [2, 2, 1]


@pytest.fixture
def released(tmp_path):
    """Encode a cache of latentcache 0.1 again, with one of the factories that filled it."""
    folder = shutil.copytree(DATA / "release-1-encoders", tmp_path / "lab")

    def run(name, **options):
        factory = f"{folder / 'encoders.py'}:{name}"
        return encode(
            folder / "dataset", folder / "cache", factory, name=name, device="cpu", **options
        )

    return SimpleNamespace(folder=folder, run=run)


def change_row(folder):
    table = np.load(folder / "table.npy")
    table[3] = 50
    np.save(folder / "table.npy", table)


def change_helper(folder):
    (folder / "shading.py").write_text(
        "def shade(pixels):\n    return pixels * (1 + (pixels.mean((1, 2, 3), True) < 0.02))\n"
    )


@pytest.mark.parametrize("is_upgraded", [False, True])
@pytest.mark.parametrize("change", [change_row, change_helper])
def test_a_released_cache_is_kept_and_gains_the_checks(change, is_upgraded, released):
    if is_upgraded:
        assert released.run("closure").encoded == 0

    change(released.folder)

    with pytest.raises(lc.MismatchError, match="episode 1|held_weights.table"):
        released.run("closure")
    assert released.run("closure", replace=True).encoded == 3
    dark = lc.open(released.folder / "cache").read("closure/frames", 1)[0, 0]
    assert dark == (50 if change is change_row else 12)


def test_a_released_half_precision_cache_outlives_its_torch(released, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.99.1"))

    assert [released.run("half").encoded for _ in range(2)] == [0, 0]


def test_a_released_recipe_that_counted_clutter_still_matches(released):
    (clutter := released.folder / "settings/.DS_Store").write_text("icons")
    args = {"settings": released.folder / "settings"}

    assert lc.status(released.folder / "cache").problems == []
    assert released.run("folder", args=args).encoded == 0
    clutter.write_text("other icons")
    assert released.run("folder", args=args).encoded == 0


@pytest.mark.parametrize("name", [".DS_Store", "._a.pt", "more/Thumbs.db", ".a.yaml.swp"])
def test_clutter_in_an_arguments_folder_is_no_part_of_the_recipe(name, grey, cache, factory):
    (folder := cache.with_name("weights") / "more").mkdir(parents=True)
    (folder / "a.pt").write_text("weights")
    run = partial(encode, grey, cache, factory, args={"weights": folder.parent})
    run()

    (folder.parent / name).write_text("clutter")

    assert lc.status(cache).ok and run().encoded == 0
    (folder.parent / ".settings").write_text("These may be read.")
    with pytest.raises(lc.MismatchError, match="args.weights"):
        run()


def test_reencoding_blames_a_changed_source_on_the_source(run, grey, cache):
    run()
    write_dataset(grey, [*LEVELS[:4], 70])

    report = lc.verify(cache, reencode=5, trust_code=True, progress=False)

    [problem] = report.problems
    assert "episode 4 is stale, as frames changed in the source" in problem
    assert "drop" not in problem


def test_reencoding_fails_where_real_rows_have_another_shape(grey, cache):
    def narrow_when_flat(pixels):
        means = pixels.mean((2, 3))
        return means[:, :1] if pixels.std((2, 3)).max() < 1e-3 else means

    encode(grey, cache, lambda pixels: pixels.mean((2, 3)))

    report = lc.verify(cache, reencode=2, encoder=narrow_when_flat, progress=False)

    assert not report.ok and not any(entry["ok"] for entry in report.reencoded)
