"""`report`: its figures against planted ones, and its page in a browser."""

import base64
import io
import os
import re
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import h5py
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image

import builders
import latentcache as lc
from builders import episodes
from latentcache.reporting.probes import ProbeScore, recommend
from latentcache.store.snapshot import StoredKey
from support import DATA, blocks, encode, encode_wan, first_and_last

ROWS, LENGTH = 1500, 30


@pytest.fixture
def study(tmp_path):
    """Report on imported latents, in episodes of `LENGTH` rows."""

    def run(latents, actions):
        lengths = np.full(len(latents) // LENGTH, LENGTH)
        files = builders.write_flat_npy(tmp_path / "flat", np.float32(latents), actions, lengths)
        lc.import_latents(files, tmp_path / "imported", format="flat-npy", progress=False)
        return lc.report(tmp_path / "imported", tmp_path / "report.html", progress=False)

    return run


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def visit(browser, file, **options):
    """The page, once it has proved to ask for nothing else and to log no error."""
    page, events = browser.new_page(offline=True, **options), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(Path(file).as_uri())
    assert [event for event in events if not event.startswith("data:")] == [Path(file).as_uri()]
    return page


def pictures(file, alt):
    found = re.findall(rf'base64,([^"]*)" alt="{alt} episode (\d+), frame (\d+)', file.read_text())
    return {
        (int(e), int(f)): np.array(Image.open(io.BytesIO(base64.b64decode(png))))
        for png, e, f in found
    }


@pytest.mark.heavy
@pytest.mark.parametrize("width", [32, 1200, 9000])
def test_probes_find_a_planted_linear_signal(width, study, rng):
    """A fifth of the actions' variance is noise, which no probe can predict."""
    causes = rng.normal(size=(ROWS, 4))
    latents = causes @ rng.normal(size=(4, width)) + 0.1 * rng.normal(size=(ROWS, width)) + 50
    actions = (2 * causes[:, :2] + rng.normal(size=(ROWS, 2))) * 10 + 3
    actions[LENGTH - 1 :: LENGTH] = np.nan

    made = study(latents, actions)

    assert made.probes["latents"]["action"] == pytest.approx(0.2, abs=0.06)
    assert made.baseline["action"] == pytest.approx(10 * 5**0.5, rel=0.1)
    assert (made.best, made.streams["latents"]["warnings"]) == ("latents", [])


@pytest.mark.parametrize("width", [32, 1200])
@pytest.mark.parametrize("repeats", [1, LENGTH])
def test_probes_find_nothing_in_noise(width, repeats, study, rng):
    """Noise that holds for a whole episode would look like signal if rows were held out."""
    latents, actions = (
        rng.normal(size=(ROWS // repeats, n)).repeat(repeats, 0) for n in (width, 8)
    )

    made = study(latents, actions)

    assert (made.best, made.probes["latents"]["action"] > 0.93) == (None, True)
    assert made.verdict.startswith("No probed key predicts action")


def planted(rng):
    causes = rng.normal(size=(ROWS, 4))
    return causes @ rng.normal(size=(4, 32)), causes[:, :2].copy()


def test_a_joint_that_is_all_but_idle_does_not_hide_a_signal(study, rng):
    """It has only sensor noise, except for a twitch in one episode."""
    latents, actions = planted(rng)
    idle = 1e-6 * rng.normal(size=(ROWS, 10))
    for episode in range(10):
        idle[episode * LENGTH, episode] = 0.01

    assert study(latents, np.hstack([actions, idle])).probes["latents"]["action"] < 0.01


def test_outlier_episodes_do_not_decide_the_probes(study, rng):
    latents, actions = planted(rng)
    latents[: 8 * LENGTH] = 100 * rng.normal(size=(8 * LENGTH, 32))

    made = study(latents, actions)

    assert (made.best, made.probes["latents"]["action"] < 0.01) == ("latents", True)
    assert made.notes == ["The probes leave out the outliers: episodes 0-7."]


def test_nan_in_one_element_or_column_spares_the_others(tmp_path, cache):
    made = episodes(*[16] * 10)
    source = builders.write_hdf5(tmp_path / "data.h5", made)
    seen = np.concatenate([builders.block_means(each.frames)[:, 2, -2:, 0] for each in made])
    early = np.arange(len(seen))[:, None] % 16 < 9
    columns = {
        "state": np.hstack([seen, np.full((len(seen), 1), np.nan)]),
        "qpos": np.where(early, seen, np.nan),
        "proprio": np.where(early, np.nan, seen),
        "pose": seen * np.nan,
        "gripper": np.ones(len(seen)),
        "annotation.human.action.task_description": np.arange(len(seen)) // 16,
    }
    with h5py.File(source, "a") as file:
        for name in list(file.keys() & {"action", *columns}):
            del file[name]
        file.update(columns)
    encode(source, cache)

    found = lc.report(cache, tmp_path / "r.html")

    shares = found.probes["blocks/pixels"]
    assert (sorted(shares), max(shares.values()) < 0.1) == (["proprio", "qpos", "state"], True)
    assert sorted(found.notes) == [
        "gripper is not predicted, as it is constant in the fitted episodes.",
        "pose is not predicted, as it is NaN or absent in too many episodes.",
    ]


def test_the_verdict_counts_no_probe_as_worse_than_the_mean():
    def key(name):
        stream = SimpleNamespace(encoder=None)
        return mock.Mock(key=name, stream=stream, snapshot=mock.Mock(**{"manifest.encoders": {}}))

    shares = {key("blind"): (0.99, 0.99), key("sighted"): (0.1, 12)}
    suite = mock.Mock(**{"count.return_value": 9})
    suite.scores = {
        rows: {name: ProbeScore(share, 0, 0) for name, share in zip("ab", own, strict=True)}
        for rows, own in shares.items()
    }

    best, reason = recommend(suite)

    assert (best, "leave 55% of the error" in reason) == ("sighted", True)


def test_episodes_that_the_source_has_lost_keep_no_key_from_being_probed(tmp_path, cache):
    made = episodes(*[8] * 6)
    encode(builders.write_hdf5(tmp_path / "data.h5", made), cache, name="old")
    with warnings.catch_warnings(action="ignore"):
        encode(builders.write_hdf5(tmp_path / "data.h5", made[:5]), cache, name="new")

    assert sorted(lc.report(cache, tmp_path / "r.html").probes) == ["new/pixels", "old/pixels"]


def test_targets_may_be_one_name_or_a_list_from_hydra(study, rng, tmp_path):
    expected = study(*planted(rng))
    file = Path(expected.path)
    page = file.read_bytes()

    for targets in ("action", OmegaConf.create({"targets": ["action"]}).targets):
        assert lc.report(tmp_path / "imported", file, targets=targets) == expected
        assert file.read_bytes() == page


def test_a_damaged_shard_is_named(study, rng, tmp_path):
    latents, actions = planted(rng)
    study(latents, actions)
    row = np.float32(latents[0]).tobytes()
    [shard] = (f for f in tmp_path.glob("imported/**/*.safetensors") if row in f.read_bytes())
    shard.chmod(0o644)
    shard.write_bytes(shard.read_bytes().replace(row, b"\xff" * len(row)))

    with pytest.raises(lc.CacheError, match=r"fails its checksum.*verify --repair"):
        lc.report(tmp_path / "imported", tmp_path / "r.html")


def test_one_huge_dimension_leaves_the_others_alive(study, rng):
    latents, actions = planted(rng)
    latents[:, 0] *= 1e6

    assert study(latents, actions).streams["latents"]["dead"] == 0


def test_health_finds_planted_dead_dimensions_rank_and_outliers(study, rng):
    latents = np.full((ROWS, 40), 3.0)
    latents[:, :30] = rng.normal(size=(ROWS, 6)) @ np.linalg.qr(rng.normal(size=(30, 6)))[0].T
    latents[7 * LENGTH : 8 * LENGTH, :30] *= 4

    health = study(latents, rng.normal(size=(ROWS, 2))).streams["latents"]

    assert (health["dead"], health["dimensions"], health["outliers"]) == (10, 40, [7])
    assert health["effective_rank"] == pytest.approx(6, abs=0.2)
    assert (health["collapsed"], len(health["warnings"])) == (None, 2)


def test_the_rows_that_are_read_are_bounded(study, rng, monkeypatch):
    touched, episode = set(), StoredKey.episode
    monkeypatch.setattr(StoredKey, "episode", lambda s, at: touched.add(int(at)) or episode(s, at))

    made = study(rng.normal(size=(1000 * LENGTH, 3)), rng.normal(size=(1000 * LENGTH, 1)))

    assert (made.streams["latents"]["sampled_rows"], len(touched)) == (4000, 400)


def test_a_collapsed_posterior_is_counted(source, cache, tmp_path):
    def vae(pixels):
        bits = blocks(pixels)[:, 2, -4:, 0] / 255
        mu = torch.cat([bits, bits.repeat(1, 3) / 100], 1)
        return {"mu": mu, "logvar": torch.zeros_like(mu)}

    encode(source, cache, vae)

    [(key, health)] = lc.report(cache, tmp_path / "r.html").streams.items()
    assert (key, health["collapsed"], health["bytes"]) == ("blocks/top/mu", 12, 91 * 16 * 4 * 2)
    assert "collapsed in 12 of 16" in health["warnings"][0]


def test_the_smallest_key_that_does_as_well_is_advised(tmp_path, cache, cli):
    made = episodes(*[16] * 15)
    for each in made:
        each.action = builders.block_means(each.frames)[:, 2, -2:, 0]
    source = builders.write_hdf5(tmp_path / "data.h5", made)
    encode(source, cache, name="all")
    encode(
        source, cache, lambda pixels: blocks(pixels)[:, 2, -3:, 0], name="enough", episodes=":12"
    )
    encode(source, cache, lambda pixels: blocks(pixels)[:, 0, -1:, 0], name="blind")
    encode(source, cache, name="trial", episodes=":2")

    found = cli("report", cache, "--out", tmp_path / "new/r.html", "--json").json()

    assert (found["best"], sorted(found["probes"])) == (
        "enough/pixels",
        ["all/pixels", "blind/pixels", "enough/pixels"],
    )
    assert found["notes"][0].startswith("trial/pixels is not probed")
    assert cli("report", cache, "--out", source).code == 2
    assert "no column 'x'" in cli("report", cache, "--out", "r.html", "--target", "x").err


def test_frames_are_those_that_were_encoded_or_none(tmp_path, cache):
    made, file = episodes(9, 9), tmp_path / "r.html"
    source = builders.write_hdf5(tmp_path / "data.h5", made)
    encode(source, cache, flip="vertical", size=(16, 24), interpolation="area")

    assert lc.report(cache, file).notes == []
    seen, colours = (pictures(file, alt) for alt in ("What the encoder saw of", "The patches of"))
    assert len(seen) == 6 and colours.keys() == seen.keys()
    for (number, frame), pixels in seen.items():
        np.testing.assert_array_equal(pixels, made[number].frames[frame, ::-2, ::2])

    made[0].frames = made[0].frames[::-1]
    builders.write_hdf5(source, made)
    assert "no longer has those" in lc.report(cache, file).notes[0]
    assert {number for number, _ in pictures(file, "What the encoder saw of")} == {1}

    source.unlink()
    assert "The source is not at" in lc.report(cache, file).notes[0]
    assert (pictures(file, "What the encoder saw of"), len(pictures(file, "The patches of"))) == (
        {},
        6,
    )


def test_clips_texts_and_samples_are_reported(tmp_path, cache, wan):
    encode_wan(builders.write_lerobot(tmp_path / "data", episodes(9, 9, 9)), cache, wan)
    labels = builders.write_labels(tmp_path / "train.json", builders.samples(12))
    encode(labels, tmp_path / "beliefs", first_and_last)

    clips = lc.report(cache, tmp_path / "clips.html")
    beliefs = lc.report(tmp_path / "beliefs", tmp_path / "beliefs.html")

    assert [s.get("sampled_rows") for s in clips.streams.values()] == [9, None]
    assert {frame for _, frame in pictures(tmp_path / "clips.html", "The patches of")} == {0, 4, 8}
    assert list(beliefs.probes["blocks/images"]) == ["tta"]


def test_names_and_tasks_stay_text_in_the_page(tmp_path, browser):
    words = "\"'><img src=x onerror=alert(1)><script>alert(2)<\\script> &amp; 置く\u3000a\u200cb"
    source = builders.write_hdf5(tmp_path / f"{words}.h5", episodes(3, 3, 3, task=words), (words,))
    encode(source, tmp_path / words)

    page = visit(browser, lc.report(tmp_path / words, tmp_path / "r.html").path)

    assert page.locator("script, [onerror]").count() == 0
    assert page.inner_text("h1") == page.inner_text("#tasks dd") == words
    assert page.inner_text("#key-0 h2") == f"blocks/{words}"


def test_six_columns_fit_the_page(tmp_path, cache, browser, rng):
    source = builders.write_hdf5(tmp_path / "data.h5", episodes(4, 4, 4))
    names = [f"observation.state.left_arm.joint_position_{n}" for n in range(6)]
    with h5py.File(source, "a") as file:
        file.update({name: rng.normal(size=(12, 2)) for name in names})
    encode(source, cache)

    made = lc.report(cache, tmp_path / "r.html", targets=names)

    page = visit(browser, made.path, viewport={"width": 1100, "height": 900})
    assert page.eval_on_selector(".wide", "box => box.scrollWidth - box.clientWidth") == 0


def test_pusht_under_two_poolings_reads_well_in_a_browser(cache, tmp_path, browser):
    """LATENTCACHE_PUSHT may name a larger recording than the six episodes here."""
    source = os.environ.get("LATENTCACHE_PUSHT", DATA / "upstream/swm_hdf5")
    camera = min(lc.inspect(source, episodes=0).cameras)
    for pool in ("cls", "4x4"):
        options = {"pool": pool, "size": 56, "cameras": camera, "episodes": ":20"}
        encode(source, cache, "facebook/dinov2-small", name=pool, **options)

    made = lc.report(cache, tmp_path / "report.html")

    assert made.probes[f"4x4/{camera}"]["state"] < made.probes[f"cls/{camera}"]["state"]
    for width in (1200, 400):
        page = visit(browser, made.path, viewport={"width": width, "height": 900})
        assert page.inner_text("#verdict").startswith(f"Train on 4x4/{camera} (--pool 4x4)")
        assert page.locator("#probes tr > th:first-child").all_inner_texts()[1:] == [
            f"4x4/{camera}",
            f"cls/{camera}",
            "Predicting the mean",
        ]
        sides = page.eval_on_selector_all("img", "all => all.map(img => img.naturalWidth)")
        assert sides == [56, 4] * 6 + [56] * 6
        assert page.locator("svg polyline:not(.raw)").count() == 2 * 5
        assert page.evaluate("document.documentElement.scrollWidth") <= width
