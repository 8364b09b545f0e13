"""Fields beyond plain windows: other libraries' recipes, scaling, texts, clips and labels."""

import json
import re

import h5py
import numpy as np
import pytest
import torch

import builders
import latentcache as lc
from builders import TOP, WRIST, episode, write_lerobot
from latentcache.sampling import compute_stats
from latentcache.sampling.transform import FieldTransform
from latentcache.store import parts
from support import DATA, blocks, encode, encode_wan, first_and_last, gather

KINDS = DATA / "format-1/kinds.py"


def test_windows_equal_the_clips_of_stable_worldmodel(cache):
    expected = np.load(DATA / "upstream/swm_hdf5.expected.npz")
    encode(DATA / "upstream/swm_hdf5", cache)
    steps = range(0, 15, 5)  # frameskip=5, num_steps=3
    fields = {
        "state": lc.Window("state", steps),
        "action": lc.Window("action", steps, block=5, nan="mask"),
    }

    found = gather(lc.open(cache).samples(fields), shuffle=False)

    indices = np.stack([found["episode"], found["frame"]], 1)
    np.testing.assert_array_equal(indices, expected["clip_indices"])
    np.testing.assert_array_equal(found["state"], expected["clip_state"])
    action = np.where(found["action_is_nan"], np.nan, found["action"])
    np.testing.assert_array_equal(action, expected["clip_action"])


def test_cameras_are_joined_view_major_in_the_order_given(tmp_path, cache):
    encode(DATA / "upstream/lerobot_v3_video", cache, lambda x: blocks(x).flatten(1, 2))
    opened = lc.open(cache)
    keys = [key for key in reversed(opened.keys()) if key.startswith("blocks/")]

    batch = next(opened.samples({"z": lc.Window(keys, [-1, 0])}).batches(5))

    assert batch["z"].shape == (5, 2, 2 * 64, 3)
    for z, e, t in zip(batch["z"], batch["episode"].tolist(), batch["frame"], strict=True):
        views = [opened.read(key, e)[t - 1 : t + 1] for key in keys]
        np.testing.assert_array_equal(z, np.concatenate(views, 1))


def import_actions(tmp_path, actions):
    lengths = np.array([len(actions) - 7, 7])
    files = builders.write_flat_npy(
        tmp_path / "flat", np.zeros((len(actions), 1)), actions, lengths
    )
    lc.import_latents(files, tmp_path / "cache", format="flat-npy", progress=False)
    return lc.open(tmp_path / "cache")


@pytest.mark.parametrize(("method", "tail"), [("minmax", 0), ("quantile", 0.01)])
def test_a_range_is_scaled_to_plus_and_minus_one_and_back(method, tail, tmp_path):
    actions = np.random.default_rng(0).standard_cauchy((300_000, 2))
    actions[::1000, 1] = np.nan
    low, high = np.nanquantile(actions, [tail, 1 - tail], axis=0)

    samples = import_actions(tmp_path, actions).samples(
        {"a": lc.Window("action", normalize=method)}
    )
    found = next(samples.batches(50, shuffle=False, dtype="float64"))["a"]

    np.testing.assert_allclose(found, 2 * (actions[1:51] - low) / (high - low) - 1, atol=1e-12)
    np.testing.assert_allclose(samples.stats["a"].denormalize(found), actions[1:51], atol=1e-9)


def test_a_gripper_that_seldom_moves_is_scaled_by_its_whole_range(tmp_path):
    actions = np.zeros((1000, 1))
    actions[5] = 4

    stats = import_actions(tmp_path, actions).stats("action", "quantile")

    assert stats.normalize(np.array([[0], [4]])).tolist() == [[-1], [1]]


def test_statistics_are_noted_for_their_episodes_and_a_damaged_note_is_ignored(
    flat_cache, monkeypatch
):
    monkeypatch.setattr(compute_stats, "_MIN_BYTES_TO_SAVE", 0)
    path = flat_cache(3, 5).path
    lc.open(path).stats("action")
    [note] = path.glob("notes/stats-*")
    with monkeypatch.context() as patch:
        patch.delattr(compute_stats, "_compute")
        assert lc.open(path).stats("action").mean[0] == (3 + 5010) / 8

    note.write_text(json.dumps(json.loads(note.read_text()) | {"mean": [0, 0]}))

    assert lc.open(path).stats("action").mean[0] == (3 + 5010) / 8
    assert lc.open(path).select([1]).stats("action").mean[0] == 1002


def test_nan_is_dropped_masked_or_filled_and_always_counted(flat_cache):
    cache = flat_cache(4, 3, edit=lambda _, actions: actions.put([6, 10], [np.nan, np.inf]))

    dropping, masking, filling = (
        cache.samples({"a": lc.Window("action", nan=nan)}) for nan in ("drop", "mask", -1)
    )

    assert (len(dropping), dropping.dropped["nan"], dropping.filled) == (5, 2, {})
    assert masking.filled == filling.filled == {"a": 2}
    masked = gather(masking, shuffle=False)
    assert masked["a"][:, 0].tolist() == [0, 1, 2, 0, 1000, 0, 1002]
    assert np.argwhere(masked["a_is_nan"]).tolist() == [[3, 0], [5, 0]]
    assert gather(filling, shuffle=False)["a"][[3, 5]].tolist() == [[-1, 7], [-1, 7]]


@pytest.fixture
def texts(tmp_path, cache):
    """A text's rows are its bytes, and then a zero."""
    made = [episode(0, 300, task="go"), episode(1, 300, task="lift it")]
    encode(builders.write_hdf5(tmp_path / "data.h5", made), cache, f"{KINDS}:text", kind="texts")
    return lc.open(cache)


def spelt(batch):
    pairs = zip(batch["text"][..., 0], batch["text_is_pad"], strict=True)
    return [bytes(rows[~is_pad][:-1].astype(np.uint8)).decode() for rows, is_pad in pairs]


def test_a_text_is_padded_with_zeros_and_a_mask(texts):
    found = gather(texts.samples({"text": lc.Text("blocks/task", tokens=10)}), 100)

    assert spelt(found) == [["go", "lift it"][e] for e in found["episode"]]
    assert found["text"].shape == (600, 10, 1) and not found["text"][found["text_is_pad"]].any()


def test_only_training_drops_to_the_empty_text(texts):
    train, val = texts.split(val=[0])
    fields = {"text": lc.Text("blocks/task", dropout=0.3)}

    epochs = [spelt(gather(train.samples(fields), 100, epoch=e, shuffle=False)) for e in range(10)]

    assert set(epochs[0]) == {"", "lift it"} and epochs[0] != epochs[1]
    assert np.mean(np.array(epochs) == "") == pytest.approx(0.3, abs=0.03)
    assert set(spelt(gather(val.samples(fields), 100))) == {"go"}


def test_the_text_follows_a_task_that_changes_within_an_episode(tmp_path, cache):
    source = builders.write_hdf5(tmp_path / "data.h5", builders.episodes(3, 2))
    tasks = ["open", "open", "shut", "shut", "go"]
    with h5py.File(source, "r+") as file:
        file["task"][:] = [task.encode() for task in tasks]
    encode(source, cache, f"{KINDS}:text", kind="texts")

    samples = lc.open(cache).samples({"text": lc.Text("blocks/task")})

    assert spelt(gather(samples, shuffle=False)) == tasks


@pytest.fixture(scope="module")
def clips(tmp_path_factory, wan):
    root = tmp_path_factory.mktemp("clips")
    made = [episode(0, 45, segments=[(20, 41, "lift"), (0, 10, "pull it")]), episode(1, 2)]
    encode_wan(write_lerobot(root / "data", made, cameras=(TOP, WRIST)), root / "c", wan, stride=2)
    return lc.open(root / "c")


@pytest.mark.heavy
def test_a_clip_has_its_own_task_and_takes_dimensions_of_a_column(clips):
    fields = {"z": lc.Clip("wan/top"), "a": lc.Clip("action", dims=[1]), "task": lc.Task()}

    found = gather(clips.samples(fields), shuffle=False)

    assert found["task"].tolist() == ["lift", "pull it", "push"]
    assert found["a"][1, :, :, 0].tolist() == [[0] * 8, [*range(0, -8, -1)], [0] * 8]


@pytest.mark.heavy
def test_a_clip_comes_with_the_actions_between_its_latents_and_its_own_text(clips):
    fields = {"z": lc.Clip("wan/top"), "a": lc.Clip("action"), "text": lc.Text("wan/task")}

    found = gather(clips.samples(fields), shuffle=False)

    assert [found[n].tolist() for n in ("episode", "clip", "frame")] == [
        [0, 0, 1],
        [0, 1, 0],
        [20, 0, 0],
    ]
    none = [0] * 8
    assert found["a"][..., 0].tolist() == [
        [none, [*range(20, 28)], [*range(28, 36)]],
        [none, [*range(8)], none],
        [none, none, none],
    ]
    assert (~found["a_is_pad"]).sum(2).tolist() == [[0, 8, 8], [0, 8, 0], [0, 0, 0]]
    for at, (e, clip, text) in enumerate([(0, 0, "lift"), (0, 1, "pull it"), (1, 0, "push")]):
        wanted = {
            "z": clips.read("wan/top", e, clip=clip),
            "text": clips.read_text("wan/task", text),
        }
        for name, rows in wanted.items():
            is_pad = found[f"{name}_is_pad"][at]
            np.testing.assert_array_equal(found[name][at][~is_pad], rows.astype(np.float32))
            assert not found[name][at][is_pad].any()


@pytest.mark.heavy
def test_causal_clips_can_be_cut_and_windows_start_at_their_first_frame(clips):
    fields = {"z": lc.Clip("wan/top", latents=2), "before": lc.Window("action", -1)}

    samples = clips.samples(fields)
    found = gather(samples)

    assert (found["before"].tolist(), samples.dropped["edges"]) == ([[19, -19]], 2)
    np.testing.assert_array_equal(found["z"][0], clips.read("wan/top", 0)[:2].astype(np.float32))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("field", "message"),
    [
        (lc.Window("wan/top"), "slice of a clip's latents.*lc.Clip"),
        (lc.Goal("wan/top"), "slice of a clip's latents"),
        (lc.Window("wan/task"), "lc.Text"),
        (lc.Text("action"), "NAME/task"),
        (lc.Text("wan/task", tokens=1), "Give tokens="),
        (lc.Clip("action"), "No Clip field names a key of clips"),
        (lc.Window(["action", "timestamp"]), "a field of its own"),
        (lc.Window("action", draw=True), "no `mu` with a `logvar`"),
    ],
)
def test_a_field_of_the_wrong_kind_is_refused(field, message, clips):
    with pytest.raises(lc.LatentCacheError, match=message):
        clips.samples({"x": field})


def test_labelled_samples_come_with_their_numbers_and_classes(tmp_path, cache):
    encode(builders.write_labels(tmp_path / "x.json", builders.samples(3)), cache, first_and_last)
    opened, classes = lc.open(cache), ["lift it it", "lift", "lift it"]
    fields = {"z": lc.Window("blocks/images"), "tta": lc.Window("tta")}

    [batch] = opened.samples(fields | {"y": lc.Label("goal", classes)}).batches(9, shuffle=False)

    assert (batch["tta"].tolist(), batch["y"].tolist()) == ([0, 0.5, 1], [1, 2, 0])
    assert batch["y"].dtype == torch.int64
    np.testing.assert_array_equal(batch["z"][2:], opened.read("blocks/images", 2))
    with pytest.raises(lc.NotFoundError, match="sample 2.*none of the classes"):
        opened.samples({"y": lc.Label("goal", classes[1:])})
    with pytest.raises(lc.NotFoundError, match="no label 'gaol'.*goal, tta"):
        opened.samples({"y": lc.Label("gaol", classes)})


def test_the_documented_recipe_pads_as_lerobot_does(dataset, cache):
    encode(dataset, cache, name="dino")
    page = (DATA.parent.parent / "docs/recipes.md").read_text()
    scope = {"lc": lc, "cache": lc.open(cache).select([0])}

    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], scope)

    found = gather(scope["samples"], shuffle=False)
    assert found["action"][..., 0].tolist() == [
        [0, 3, 4],
        [1, 4, 4],
        *([t, 4, 4] for t in (2, 3, 4)),
    ]
    assert found["action_is_pad"].sum(1).tolist() == [1, 1, 2, 2, 2]
    assert builders.read_stamps(found["observation.images.top"][:, 0]) == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("options", [{}, {"nan": 0}, {"normalize": lc.Stats(0, 0.5)}])
def test_float16_never_turns_a_value_into_infinity(options, flat_cache):
    cache = flat_cache(3, 2, edit=lambda _, actions: actions.put(9, 7e4))
    fields = {"a": lc.Window("action", **options)}

    assert gather(cache.select([0]).samples(fields), dtype="float16")["a"].max() in (7, 14)
    with pytest.raises(lc.UsageError, match="beyond float16's 65,504"):
        gather(cache.samples(fields), dtype="float16")


def test_a_goal_that_padding_puts_behind_the_frame_counts_as_reached(tmp_path, cache):
    encode(builders.write_frames_npy(tmp_path / "data", builders.episodes(4)), cache)

    samples = lc.open(cache).samples({"g": lc.Goal("actions", mix="final")}, edges="pad")

    assert gather(samples, shuffle=False)["g_reward"].tolist() == [-1, -1, 0, 0]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "int32", "uint64", "float16"])
def test_columns_of_every_width_and_type_are_gathered_across_shards(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "SHARD_BYTES", 10)
    actions = (np.arange(60).reshape(20, 3) % 7).astype(dtype)
    opened = import_actions(tmp_path, actions)

    for numpy in (False, True):
        found = gather(opened.samples({"a": lc.Window("action", [0, 1])}), numpy=numpy)
        rows = (13 * found["episode"] + found["frame"])[:, None] + [0, 1]
        np.testing.assert_array_equal(found["a"], actions[rows])


@pytest.mark.parametrize("reuse", [False, True])
def test_a_nan_mask_is_right_whichever_entry_of_a_batch_is_made_first(
    flat_cache, monkeypatch, reuse
):
    def put_nan(latents, actions):
        actions[[3, 44], 0] = np.nan

    def plan_mask_first(*args, plan=FieldTransform.plan):
        return dict(reversed(plan(*args).items()))

    monkeypatch.setattr(FieldTransform, "plan", plan_mask_first)
    # Forty rows are too many to be made for several batches at once.
    samples = flat_cache(50, edit=put_nan).samples(
        {"z": lc.Window("action", range(40), nan="mask")}
    )

    found = gather(samples, 2, reuse=reuse)

    frames = found["frame"][:, None] + np.arange(40)
    is_nan = np.isin(frames, [3, 44])
    assert list(found)[:2] == ["z_is_nan", "z"]
    np.testing.assert_array_equal(found["z_is_nan"][..., 0], is_nan)
    np.testing.assert_array_equal(found["z"][..., 0], np.where(is_nan, 0, frames))
