"""Texts and labels that cannot be columns are put to use, or named."""

import json
import warnings
from contextlib import closing

import pyarrow as pa
import pytest
from PIL import Image

import builders
import latentcache as lc
from latentcache.sources import open_source
from support import edit_json, edit_parquet, encode, first_and_last


def annotate(root, annotations):
    """Add LeRobot's language columns. `annotations` has `(style, frame, text)` by episode."""

    def add(table):
        rows = [
            [
                {"content": c, "style": s, "timestamp": f / builders.FPS}
                for s, f, c in annotations[n]
            ]
            for n in table["episode_index"].to_pylist()
        ]
        fields = {"content": pa.string(), "style": pa.string(), "timestamp": pa.float32()}
        table = table.append_column("operator", [["ann"] * len(rows)])
        return table.append_column(
            "language_persistent", pa.array(rows, pa.list_(pa.struct(fields)))
        )

    for file in root.glob("data/*/*.parquet"):
        edit_parquet(file, add)
    features = {"language_persistent": {"dtype": "language"}, "operator": {"dtype": "string"}}
    edit_json(root / "meta/info.json", lambda info: info["features"].update(features))
    return root


ANNOTATIONS = [
    [("subtask", 4, "lift"), ("plan", 0, "first reach"), ("subtask", 0, "reach")],
    [],
    [("subtask", 1.5, "drop"), ("subtask", 40, "too late")],
]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_subtasks_become_segments_and_other_texts_are_named(version, tmp_path):
    root = annotate(
        builders.write_lerobot(tmp_path, builders.episodes(7, 3, 5), version), ANNOTATIONS
    )

    with closing(open_source(root)) as source:
        assert [list(source.rows(episode).segments) for episode in source.episodes] == [
            [(0, 4, "reach"), (4, 7, "lift")],
            [],
            [(0, 2, "push"), (2, 5, "drop")],
        ]
        assert list(source.left_out) == ["operator"]
        assert "language_persistent" in source.doubts[0] and "plan" in source.doubts[0]
    with closing(open_source(root, {"subtasks": False})) as source:
        assert not source.rows(source.episodes[0]).segments
        assert "subtasks=true" in source.left_out["language_persistent"]


def write_labels(folder, values):
    Image.fromarray(builders.stamped([1])[0]).save(folder / "a.png")
    samples = [{"images": ["a.png"], "metadata": {"risk": {"y": value}}} for value in values]
    (folder / "labels.json").write_text(json.dumps(samples))
    return folder / "labels.json"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1.5, None, 2], "risk.y is null in sample 1,"),
        ([[1, 2], [1, None]], "risk.y is null in sample 1,"),
        ([1, 2, "3.5"], 'risk.y is a number written as text, such as "3.5", in sample 2,'),
        (["1", "2e3"], 'written as text, such as "1", in samples 0-1,'),
        ([1, "n/a"], 'risk.y is no number, such as "n/a", in sample 1,'),
        (["safe", None, "3"], None),
        (["007", "008"], None),
    ],
)
def test_a_label_that_is_no_number_in_some_samples_is_named(values, message, tmp_path):
    with closing(open_source(write_labels(tmp_path, values))) as source:
        assert [message in doubt for doubt in source.doubts] == ([True] if message else [])


def test_a_class_that_is_null_or_in_quotes_is_explained(tmp_path, cache):
    with warnings.catch_warnings(action="ignore"):
        encode(write_labels(tmp_path, [0, None, "1"]), cache, first_and_last)
    opened = lc.open(cache)

    with pytest.raises(lc.NotFoundError, match="sample 1, risk.y is null.*add None"):
        opened.samples({"y": lc.Label("risk.y", [0, 1])})
    with pytest.raises(lc.NotFoundError, match="sample 2, risk.y is the text '1', and .* have 1"):
        opened.samples({"y": lc.Label("risk.y", [0, 1, None])})
