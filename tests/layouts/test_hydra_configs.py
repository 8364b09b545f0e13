"""Exports and layouts take Hydra's containers wherever they take a list or a dict."""

from omegaconf import OmegaConf

import latentcache as lc
from builders import episodes, write_frames_npy
from latentcache.layouts import Imported, flat_npy, read_layout
from support import encode, export, tree


def test_streams_may_be_a_list_config(tmp_path, cache):
    frames = write_frames_npy(tmp_path / "frames", episodes(4, 4))
    for name in "ab":
        encode(frames, cache, name=name)

    export(cache, tmp_path / "plain", "flat-npy", streams=["b"])
    export(cache, tmp_path / "hydra", "flat-npy", streams=OmegaConf.create(["b"]))

    assert tree(tmp_path / "hydra") == tree(tmp_path / "plain")


def test_a_layout_may_return_configs(tmp_path, cache, monkeypatch):
    encode(write_frames_npy(tmp_path / "frames", episodes(4, 4)), cache)
    export(cache, tmp_path / "flat", "flat-npy")
    original = flat_npy.read
    expected = original(tmp_path / "flat").stats

    def read_as_configs(path):
        source, latents, stats = original(path)
        return Imported(source, OmegaConf.create(list(latents)), OmegaConf.create(stats))

    monkeypatch.setattr(flat_npy, "read", read_as_configs)
    imported = read_layout("flat-npy", tmp_path / "flat")
    lc.import_latents(tmp_path / "flat", tmp_path / "imported", format="flat-npy", progress=False)

    assert imported.latents == ("latents",) and imported.stats == expected
    assert type(imported.stats["action"]["mean"]) is list
    assert (
        lc.open(tmp_path / "imported").stats("action").mean.tolist() == expected["action"]["mean"]
    )
