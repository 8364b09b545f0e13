"""`dims`, `join`, `relative_to`, `absolute` and `Task`, against plain NumPy."""

import pickle
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import builders
import latentcache as lc
from latentcache.sampling import compute_stats, transform
from support import blocks, edit_json, encode, gather, posterior

EPISODES, LENGTH = 3, 11
TRAINING = [0, 2]


def make_columns():
    """Return columns `[episodes, rows, ...]`. `action` and `target` lack their last row."""
    rng = np.random.default_rng(0)
    columns = {
        "action": rng.normal(5, 2, (EPISODES, LENGTH - 1, 4)).astype(np.float32),
        "target": rng.normal(1, 3, (EPISODES, LENGTH - 1, 4)).astype(np.float32),
        "state": rng.normal(4, 1, (EPISODES, LENGTH, 4)).astype(np.float32),
        "joints": rng.normal(0, 9, (EPISODES, LENGTH, 3)),
        "gripper": rng.integers(0, 255, (EPISODES, LENGTH)).astype(np.uint16),
        "place": np.arange(EPISODES * LENGTH).reshape(EPISODES, LENGTH),
    }
    columns["action"][0, 4, 1] = columns["action"][1, -1, 3] = np.nan
    columns["state"][2, 0, 0] = columns["state"][1, 5, 2] = np.inf
    columns["target"][0, -1, 2] = columns["target"][2, 6, 1] = np.nan
    return columns


COLUMNS = make_columns()


def patches(pixels):
    """Return rows `[2, 4]` that differ from one variant to the next."""
    return blocks(pixels).flatten(1)[:, 60:140:10].reshape(-1, 2, 4)


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    root = tmp_path_factory.mktemp("dimensions")
    source = builders.write_frames_npy(root / "data", builders.episodes(*[LENGTH] * EPISODES))
    (source / "actions.npy").unlink()
    for name, values in COLUMNS.items():
        np.save(source / f"{name}.npy", values)
    encode(source, root / "cache", patches, name="z", variants=2)
    return lc.open(root / "cache")


def rows_at(keys, e, t):
    """Join the keys' rows along the last axis. A frame outside a column gets its nearest row."""
    keys = [keys] if isinstance(keys, str) else keys
    last = last_row(keys)
    return np.hstack([COLUMNS[key][e, min(max(t, 0), last)] for key in keys]).astype(float)


def last_row(keys):
    return min(COLUMNS[key].shape[1] for key in ([keys] if isinstance(keys, str) else keys)) - 1


def plain_row(options, frame, own_frame):
    """Return a field's row before it is normalised. Each frame is a pair `(episode, t)`."""
    row = rows_at(options["key"], *frame)
    if options["relative_to"]:
        origin = rows_at(options["relative_to"], *own_frame)
        origin[options["absolute"]] = 0
        with np.errstate(invalid="ignore"):
            row = row - origin
    return row[slice(None) if options["dims"] is None else options["dims"]]


def plain_windows(options, offsets, episodes, pad):
    """Return the rows of every sample that the field alone would give, by `(episode, t)`."""
    found, last = {}, last_row(options["key"])
    for e, t in np.ndindex(EPISODES, LENGTH):
        fits = t + min(offsets) >= 0 and t + max(offsets) <= last
        fits &= t <= last_row(options["relative_to"] or "state")
        rows = np.array([plain_row(options, (e, t + at), (e, t)) for at in offsets])
        if (
            e in episodes
            and (pad or fits)
            and (options["nan"] != "drop" or np.isfinite(rows).all())
        ):
            found[e, t] = rows
    return found


def plain_scale(rows, method):
    """Return the value to subtract and the value to divide by, for rows `[n, width]`."""
    rows = np.where(np.isfinite(rows), rows, np.nan)
    if method == "zscore":
        centre, spread = np.nanmean(rows, 0), np.nanstd(rows, 0)
    else:
        tail = 0.01 if method == "quantile" else 0
        low, high = np.nanquantile(rows, [tail, 1 - tail], axis=0)
        centre, spread = (high + low) / 2, (high - low) / 2
    return centre, np.where(spread > 1e-6, spread, 1)


def plain_column_scale(options, method):
    keys = [options["key"]] if isinstance(options["key"], str) else options["key"]
    columns = [COLUMNS[key][TRAINING] for key in keys]
    scales = [plain_scale(c.reshape(c.shape[0] * c.shape[1], -1), method) for c in columns]
    dims = slice(None) if options["dims"] is None else options["dims"]
    return [np.hstack(each)[dims] for each in zip(*scales, strict=True)]


def check(found, name, expected, nan):
    is_bad = ~np.isfinite(expected)
    if nan == "mask":
        np.testing.assert_array_equal(found[f"{name}_is_nan"], is_bad, strict=True)
    assert found[name].shape == expected.shape
    expected = np.where(is_bad, {"drop": np.inf, "mask": 0}.get(nan, nan), expected)
    np.testing.assert_allclose(found[name], expected, 1e-5, 2e-5)


@st.composite
def options(draw):
    keys = st.sampled_from(["action", "state", "target", ["joints", "gripper"]])
    key, relative_to = draw(keys), draw(st.none() | keys)
    lists = st.lists(st.integers(-4, 3), min_size=1, max_size=6)
    dims = draw(st.none() | lists | st.sampled_from([slice(1, 3), slice(None, None, -2)]))
    taken = np.arange(4)[slice(None) if dims is None else dims].tolist()
    absolute = draw(st.lists(st.sampled_from(taken), max_size=2)) if relative_to else []
    nan = draw(st.sampled_from(["drop", "drop", "mask", -3.0]))
    chosen = {"key": key, "dims": dims, "relative_to": relative_to, "absolute": absolute}
    return chosen | {"join": "concat", "nan": nan}


offsets = st.lists(st.integers(-3, 3), min_size=1, max_size=3)
methods = st.sampled_from([None, "zscore", "minmax", "quantile"])
ways = st.builds(
    lambda size, reuse, way: {"batch_size": size, "reuse": reuse} | way,
    st.sampled_from([4, 64]),
    st.booleans(),
    st.sampled_from([{}, {"numpy": True}, {"resident": True}]),
)


def as_if_wide(is_wide):
    """Send these few rows the way of wide ones, which are made by batch and in chunks."""
    limits = {"_CHUNK_BYTES": 100, "_SMALL_SAMPLE_BYTES": 0} if is_wide else {"np": np}
    return mock.patch.multiple(transform, **limits)


@pytest.mark.heavy
@settings(max_examples=120)
@given(
    options(), offsets, st.sampled_from([None, 2]), methods, st.tuples(*[st.booleans()] * 3), ways
)
def test_a_window_equals_plain_numpy(opened, options, offsets, block, method, flags, way):
    pad, is_val, is_wide = flags
    side = opened.split(val=[1])[is_val]
    steps = np.add.outer(offsets, range(block or 1)).ravel()
    windows = plain_windows(options, steps, side.episodes, pad)
    centre, spread = plain_column_scale(options, method) if method else (0, 1)
    if method and options["relative_to"]:
        served = plain_windows(options, steps, TRAINING, pad)
        centre, spread = plain_scale(np.concatenate([*served.values()]), method)
    field = lc.Window(**options, offsets=offsets, block=block, normalize=method)
    assume(windows)

    with as_if_wide(is_wide):
        found = gather(side.samples({"x": field}, edges="pad" if pad else "drop"), **way)

    frames = list(zip(found["episode"].tolist(), found["frame"].tolist(), strict=True))
    assert sorted(frames) == list(windows)
    expected = (np.array([windows[frame] for frame in frames]) - centre) / spread
    check(found, "x", expected.reshape(len(frames), len(offsets), -1), options["nan"])


@pytest.mark.heavy
@settings(max_examples=50)
@given(
    options(),
    st.sampled_from([None, "random", {"final": 0.5, "current": 0.5}]),
    st.booleans(),
    ways,
)
def test_a_goal_equals_plain_numpy(opened, options, mix, pad, way):
    choice = {"max_steps": 2, "stride": 2, "mix": mix}
    fields = {"x": lc.Goal(**options, **choice), "place": lc.Goal("place", **choice)}

    found = gather(opened.samples(fields, edges="pad" if pad else "drop"), **way)

    own_frames = zip(found["episode"], found["frame"], strict=True)
    pairs = zip(found["place"], own_frames, strict=True)
    expected = [plain_row(options, divmod(place, LENGTH), own) for place, own in pairs]
    check(found, "x", np.array(expected), options["nan"])


@settings(max_examples=20)
@given(
    st.sampled_from(["views", "concat"]), st.lists(st.integers(0, 3), min_size=1, max_size=3), ways
)
def test_all_rows_of_a_field_and_its_reference_are_of_one_variant(opened, join, dims, way):
    keys = ["z/frames"] * 2
    fields = {
        "whole": lc.Window("z/frames", [0, -1, 2]),
        "x": lc.Window(keys, [0, -1, 2], join=join, dims=dims, relative_to=keys, absolute=dims[0]),
    }

    found = gather(opened.samples(fields, edges="pad"), **way)

    whole = found["whole"]
    joined = np.concatenate([whole, whole], -1 if join == "concat" else -2)[..., dims]
    origin = np.where(np.equal(dims, dims[0]), 0, joined[:, :1])
    np.testing.assert_array_equal(found["x"], joined - origin, strict=True)
    plain = [
        opened.read("z/frames", e)[t] for e, t in zip(found["episode"], found["frame"], strict=True)
    ]
    assert not np.array_equal(whole[:, 0], plain)


def test_dimensions_of_a_drawn_posterior_are_those_of_the_whole_draw(source, cache):
    encode(source, cache, posterior, name="vae")
    fields = {
        "whole": lc.Window("vae/top", draw=True),
        "part": lc.Window("vae/top", draw=True, dims=[7, 2]),
    }

    found = gather(lc.open(cache).samples(fields))

    np.testing.assert_array_equal(found["part"], found["whole"][:, [7, 2]])


@pytest.mark.parametrize("numpy", [False, True])
def test_integers_keep_their_type_unless_they_are_relative(opened, numpy):
    fields = {
        "one": lc.Window("gripper", dims=0),
        "many": lc.Window("gripper", dims=[0] * 5),
        "both": lc.Window(["gripper", "place"], join="concat"),
        "change": lc.Window("gripper", 1, relative_to="gripper"),
    }

    found = gather(opened.select([1]).samples(fields), shuffle=False, numpy=numpy)

    gripper, place = COLUMNS["gripper"][1], COLUMNS["place"][1]
    np.testing.assert_array_equal(found["one"], gripper[:-1, None], strict=True)
    np.testing.assert_array_equal(found["many"], found["one"].repeat(5, 1), strict=True)
    np.testing.assert_array_equal(found["both"], np.c_[gripper, place][:-1], strict=True)
    np.testing.assert_array_equal(found["change"], np.diff(gripper.astype("f4")), strict=True)


def test_only_nan_in_the_dimensions_taken_is_counted(opened):
    assert opened.samples({"x": lc.Window("action", dims=[0, 2])}).dropped["nan"] == 0
    assert opened.samples({"x": lc.Window("action", dims=[0, 1])}).dropped["nan"] == 1
    field = lc.Window("action", dims=[0, 1], relative_to="state", nan=0)
    assert opened.samples({"x": field}).filled == {"x": 2}


RELATIVE = {
    "x": lc.Window("action", range(3), dims=slice(2), relative_to="state", normalize="zscore"),
    "goal": lc.Goal(["joints", "gripper"], join="concat", relative_to="state", normalize="minmax"),
}


def test_statistics_of_a_relative_field_depend_only_on_it_and_the_training_episodes(opened):
    train, val = opened.split(val=[1])
    alone = train.samples({"x": RELATIVE["x"]})
    values = gather(alone)["x"].reshape(-1, 2)

    others = [
        val.samples(RELATIVE),
        train.samples(RELATIVE, where=lambda episode: episode == 2),
        pickle.loads(pickle.dumps(train.samples(RELATIVE))),
    ]

    np.testing.assert_allclose([values.mean(0), values.std(0)], [[0, 0], [1, 1]], atol=1e-5)
    for samples in others:
        np.testing.assert_array_equal(samples.stats["x"].std, alone.stats["x"].std)


def test_a_relative_goal_is_scaled_by_the_goals_that_are_drawn(opened):
    goals = gather(opened.samples({"goal": RELATIVE["goal"]}), shuffle=False)["goal"]

    np.testing.assert_allclose([goals.min(0), goals.max(0)], [[-1] * 4, [1] * 4], 1e-5)


def test_saved_statistics_of_relative_fields_are_not_confused(opened, monkeypatch):
    same = {"key": "action", "relative_to": "state", "offsets": [0, 1], "normalize": "zscore"}
    changes = [{}, {"offsets": [0, 2]}, {"relative_to": "target"}, {"absolute": 1}, {"nan": 0}]
    cases = [(lc.Window(**same | change), "drop") for change in changes]
    cases.append((lc.Window(**same), "pad"))

    def all_stats():
        return [opened.samples({"x": x}, edges=edges).stats["x"].std.tolist() for x, edges in cases]

    computed = all_stats()
    monkeypatch.setattr(compute_stats, "_MIN_BYTES_TO_SAVE", 0)
    assert all_stats() == computed
    monkeypatch.delattr(compute_stats, "_compute")
    assert all_stats() == computed


@pytest.mark.parametrize("change", [{"dims": [1, 0]}, {"relative_to": "target"}, {"absolute": 0}])
def test_a_saved_state_is_refused_by_a_field_with_other_options(opened, change):
    same = {"key": "action", "dims": [0, 1], "relative_to": "state", "nan": 0}
    state = opened.samples({"x": lc.Window(**same)}).batches(4).state_dict()

    with pytest.raises(lc.LatentCacheError, match="the field x"):
        opened.samples({"x": lc.Window(**same | change)}).batches(4).load_state_dict(state)


@pytest.mark.heavy
@pytest.mark.cuda
@pytest.mark.parametrize("resident", [False, True])
def test_a_gpu_gives_the_same_batches(opened, resident):
    samples = opened.samples(
        RELATIVE | {"task": lc.Task(), "y": lc.Window("joints", dims=[2, 1, 0, 2, 1])}, edges="pad"
    )
    on_gpu = samples.batches(8, device="cuda", resident=resident)

    for there, here in zip(on_gpu, samples.batches(8, device="cpu"), strict=True):
        assert there.pop("task") == here.pop("task")
        torch.testing.assert_close(there, {name: values.cuda() for name, values in here.items()})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": []}, "dims cannot be"),
        ({"dims": [0.5]}, "dims cannot be"),
        ({"dims": np.array([True, False])}, "dims cannot be"),
        ({"dims": {"x", "y"}}, "dims cannot be"),
        ({"dims": slice(0, 2, 0)}, "dims cannot be"),
        ({"join": "stack"}, "join cannot be 'stack'.*views, concat"),
        ({"relative_to": 3}, "relative_to cannot be 3"),
        ({"absolute": [1]}, "there is no relative_to"),
        ({"dims": [4]}, "action has 4 dimensions, so there is no dimension 4.*0 to 3"),
        ({"dims": [-5]}, "no dimension -5"),
        ({"dims": slice(4, 9)}, "takes none"),
        ({"dims": ["x"]}, "no dimension 'x'.*no names.*`latentcache encode` again"),
        ({"relative_to": "joints"}, r"action cannot be relative to joints.*\[4\] and \[3\]"),
        ({"relative_to": "joints", "dims": [3]}, "joints has 3 dimensions"),
        ({"relative_to": "pose"}, "no key 'pose'"),
        ({"relative_to": "state", "absolute": [7]}, "no dimension 7"),
        ({"relative_to": "state", "dims": [2, 3], "absolute": [0]}, "dims leaves out.*2-3"),
        ({"key": ["joints", "gripper"]}, 'join="concat"'),
        ({"key": ["joints", "z/frames"], "join": "concat"}, r"a field of its own\.$"),
        (
            {"dims": [0, 1], "normalize": lc.Stats([0] * 4, 1)},
            r"as this field serves it, has \[2\]",
        ),
    ],
)
def test_bad_options_are_named(opened, options, message):
    with pytest.raises((lc.UsageError, lc.NotFoundError), match=message):
        opened.samples({"x": lc.Window(**{"key": "action"} | options)})


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """A cache whose columns name their dimensions. At frame t, each holds `[t, -t]` or twice it."""
    root = tmp_path_factory.mktemp("named")
    made = [builders.episode(0, 4, task="push"), builders.episode(0, 3, task="lift ☂")]
    source = builders.write_lerobot(root / "data", made, codec="png")
    names = {"action": ["x", "y"], "swapped": ["y", "x"], "other": ["a", "b"]}
    for number, each in enumerate(made):
        doubled = pa.array((2 * each.action).tolist(), pa.list_(pa.float32()))
        file = builders.data_file(source, number)
        table = (
            pq.read_table(file).append_column("swapped", doubled).append_column("other", doubled)
        )
        pq.write_table(table, file)
    features = {key: {"dtype": "float32", "shape": [2], "names": names[key]} for key in names}
    edit_json(source / "meta/info.json", lambda info: info["features"].update(features))
    encode(source, root / "cache")
    return lc.open(root / "cache")


@pytest.mark.parametrize(
    ("options", "at_frame_1"),
    [
        ({"dims": ["y", 0]}, [-1, 1]),
        ({"dims": "y"}, [-1]),
        ({"key": ["action", "other"], "join": "concat", "dims": ["b", "x"]}, [-2, 1]),
        ({"relative_to": "swapped", "dims": ["x"]}, [1 - -2]),
        ({"relative_to": "other", "dims": ["x"]}, [1 - 2]),
        ({"relative_to": "other", "absolute": ["y"]}, [1 - 2, -1]),
    ],
)
def test_dimensions_are_named_as_the_dataset_names_them(named, options, at_frame_1):
    samples = named.samples({"x": lc.Window(**{"key": "action"} | options)})

    assert gather(samples, shuffle=False)["x"][1].tolist() == at_frame_1


def test_doubtful_names_are_reported(named):
    with pytest.raises(lc.NotFoundError, match="no dimension 'z'.*0 to 1, or one of: x, y"):
        named.samples({"x": lc.Window("action", dims=["z"])})
    with pytest.raises(lc.NotFoundError, match="does not name its dimensions"):
        named.samples({"x": lc.Window("timestamp", dims=["z"])})
    with pytest.raises(lc.NotFoundError, match="Dimensions 0, 3 .* are all named 'x'"):
        named.samples({"x": lc.Window(["action", "swapped"], join="concat", dims=["x"])})
    with pytest.warns(lc.LatentCacheWarning, match=r"different orders.*dims=\['x', 'y'\]"):
        named.samples({"x": lc.Window("action", relative_to="swapped")})


def test_a_task_is_a_list_of_strings(named, opened):
    samples = named.samples({"task": lc.Task()})
    data, expected = samples.dataset(), ["push"] * 4 + ["lift ☂"] * 3

    batches = [batch["task"] for batch in samples.batches(3, shuffle=False)]

    assert batches == [expected[:3], expected[3:6], expected[6:]]
    assert data[5]["task"] == "lift ☂"
    for collate in (None, data.collate):
        [batch] = torch.utils.data.DataLoader(data, 7, collate_fn=collate)
        assert list(batch["task"]) == expected
    assert next(opened.samples({"task": lc.Task()}).batches(2))["task"] == ["", ""]


def test_a_task_follows_the_frame(tmp_path, cache):
    made = [builders.episode(0, 4, task="reach"), builders.episode(1, 2, task="grasp")]
    source = builders.write_lerobot(tmp_path / "data", made, codec="png")
    table = pq.read_table(file := builders.data_file(source, 0)).drop_columns("task_index")
    pq.write_table(table.append_column("task_index", pa.array([0, 1, 1, 0])), file)
    encode(source, cache)

    [batch] = lc.open(cache).samples({"task": lc.Task()}).batches(6, shuffle=False)

    assert batch["task"] == ["reach", "grasp", "grasp", "reach", "grasp", "grasp"]
