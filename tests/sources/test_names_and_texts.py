"""Texts and file names that are not UTF-8, the names of dimensions, and plugins that fail."""

import os

import h5py
import numpy as np
import pytest

import builders
import latentcache as lc
from builders import episodes
from latentcache.sources import open_source
from support import edit_json, encode, expected_stamps, stamps
from writers import write_folder, write_robomimic

MADE = episodes(3, 4)


@pytest.mark.parametrize("dtype", ["S8", h5py.string_dtype("ascii")])
def test_task_texts_that_are_not_utf8_are_refused_and_never_merged(tmp_path, cache, dtype):
    file = tmp_path / "flat.h5"
    builders.write_hdf5(file, MADE)
    with h5py.File(file, "a") as root:
        root.pop("task", None)
        root["task"] = np.array([b"gr\xfcn"] * 3 + [b"gr\xf6n"] * 4, dtype)

    with pytest.raises(lc.SourceError, match=r"(?s)episode 0.*'gr\\xfcn' is not UTF-8.*'gr\\xf6n'"):
        encode(file, cache)


def test_an_attribute_that_is_not_utf8_is_refused_with_its_file(tmp_path):
    file = tmp_path / "demos.hdf5"
    write_robomimic(file, MADE)
    with h5py.File(file, "a") as root:
        root["data/demo_0"].attrs["ep_meta"] = b'{"lang": "gr\xfcn"}'

    with pytest.raises(lc.SourceError, match="demos.hdf5.*ep_meta.*is not UTF-8"):
        open_source(file)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_folder_whose_name_is_not_utf8_is_read(tmp_path, cache, version):
    folder = tmp_path / os.fsdecode(b"gr\xfcn")
    builders.write_lerobot(tmp_path / "data", MADE, version).rename(folder)

    encode(folder, cache)

    assert stamps(cache) == expected_stamps(MADE)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["x", "y"], ["x", "y"]),
        ([["x", "y"]], ["x", "y"]),
        ({"motors": ["x", "y"]}, ["x", "y"]),
        ({"y": 1, "x": 0}, ["x", "y"]),
        (["action"], None),
        (None, None),
    ],
)
def test_dimensions_are_named_as_lerobot_datasets_name_them(tmp_path, names, expected):
    root = builders.write_lerobot(tmp_path / "data", MADE, codec="png")
    action = {"dtype": "float32", "shape": [2], "names": names}
    edit_json(root / "meta/info.json", lambda info: info["features"].update(action=action))

    assert open_source(root).traits.dimensions.get("action") == expected


def test_a_plugin_that_fails_to_import_is_named_and_other_formats_work(tmp_path, monkeypatch):
    package = tmp_path / "site/lab_formats-1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: lab-formats\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[latentcache.sources]\nbag = lab_bags:detect\n")
    (package.parent / "lab_bags.py").write_text("import a_missing_library\n")
    monkeypatch.syspath_prepend(package.parent)
    write_folder(tmp_path / "data", MADE, "episode_{episode}/{frame}.png")

    with pytest.warns(lc.LatentCacheWarning, match="'bag' of the package lab-formats.*a_missing"):
        assert [episode.length for episode in open_source(tmp_path / "data").episodes] == [3, 4]
