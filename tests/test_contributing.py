"""The plugins in `examples/plugins`, which CONTRIBUTING.md walks through."""

import sys
import tomllib

import numpy as np
import pytest
import torch
from PIL import Image

import builders
import latentcache as lc
from latentcache import layouts, sources
from latentcache.encoders import families
from support import EXAMPLES, encode, expected_stamps, stamps

PLUGINS = EXAMPLES / "plugins"
ENTRY_POINTS = tomllib.loads((PLUGINS / "pyproject.toml").read_text())["project"]["entry-points"]
REGISTRIES = {"sources": sources, "encoders": families, "layouts": layouts}
MADE = builders.episodes(3, 5, size=(32, 32))


@pytest.fixture(params=["as a plugin", "built in"])
def registered(request, tmp_path, monkeypatch):
    """Give each example its one line of registration, in either of the two places."""
    monkeypatch.syspath_prepend(PLUGINS)
    lines = []
    for group, points in ENTRY_POINTS.items():
        [(name, target)] = points.items()
        lines += [f"[{group}]", f"{name} = {target}"]
        if request.param == "built in":
            monkeypatch.setitem(REGISTRIES[group.partition(".")[2]]._BUILT_IN, name, target)
    if request.param == "as a plugin":
        (metadata := tmp_path / "site/examples-1.dist-info").mkdir(parents=True)
        (metadata / "METADATA").write_text("Name: examples\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(metadata.parent)


def write_tiff(folder, number, episode):
    folder.mkdir(exist_ok=True)
    first, *others = map(Image.fromarray, episode.frames)
    first.save(folder / f"episode_{number}.tiff", save_all=True, append_images=others)
    np.savetxt(folder / f"episode_{number}.csv", episode.action, delimiter=",")


@pytest.fixture
def tiffs(tmp_path):
    for number, episode in enumerate(MADE):
        write_tiff(tmp_path / "tiffs", number, episode)
    return tmp_path / "tiffs"


@pytest.mark.parametrize("file", sorted(PLUGINS.glob("*.py")), ids=lambda file: file.name)
def test_the_guide_shows_each_example_as_it_is(file):
    assert file.read_text() in (EXAMPLES.parent / "CONTRIBUTING.md").read_text()


def test_the_source_is_encoded_and_a_replaced_episode_is_noticed(registered, tiffs, cache):
    encode(tiffs, cache, source_args={"fps": 12})

    assert stamps(cache, "blocks/camera") == expected_stamps(MADE)
    np.testing.assert_array_equal(lc.open(cache).read("action", 1), MADE[1].action)
    assert lc.open(cache).fps == 12

    write_tiff(tiffs, 1, other := builders.episode(7, 5, size=(32, 32)))

    assert not lc.status(cache, progress=False).ok
    assert list(encode(tiffs, cache).reasons) == [1]
    assert stamps(cache, "blocks/camera")[1] == other.stamps


def test_the_source_names_an_episode_with_too_few_actions(registered, tiffs, cache):
    (tiffs / "episode_1.csv").write_text("1,2\n")

    with pytest.raises(lc.SourceError, match="episode 1.*1 actions for 5 frames"):
        encode(tiffs, cache)


@pytest.mark.heavy
def test_the_family_gives_what_transformers_gives(registered, tiffs, cache, tmp_path):
    import transformers

    side = MADE[0].frames.shape[1]
    config = transformers.ConvNextConfig(
        num_stages=2, hidden_sizes=[4, 8], depths=[1, 1], image_size=side
    )
    model = transformers.ConvNextModel(config).eval()
    model.save_pretrained(tmp_path / "convnext")
    mean, std = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    pixels = torch.tensor((MADE[1].frames / 255 - mean) / std).float().permute(0, 3, 1, 2)
    expected = model(pixels).pooler_output.detach()

    encode(tiffs, cache, tmp_path / "convnext", name="next", dtype="float32")

    opened = lc.open(cache)
    np.testing.assert_allclose(opened.read("next/camera", 1), expected, atol=1e-4)
    np.testing.assert_allclose(opened.encoder("next")(MADE[1].frames).cpu(), expected, atol=1e-4)
    assert lc.status(cache, progress=False).ok
    with pytest.raises(lc.UsageError, match="multiples of 8"):
        encode(tiffs, cache, tmp_path / "convnext", name="odd", size=20)
    with pytest.raises(lc.UsageError, match="--pool does not apply"):
        encode(tiffs, cache, tmp_path / "convnext", name="odd", pool="cls")


@pytest.mark.heavy
def test_status_works_where_a_familys_plugin_cannot_be_imported(
    tiffs, cache, tmp_path, monkeypatch
):
    import transformers

    monkeypatch.syspath_prepend(PLUGINS)
    monkeypatch.setitem(sources._BUILT_IN, "tiff", "tiff_source:detect")
    monkeypatch.setitem(families._BUILT_IN, "convnext", "convnext_family:ConvNextFamily")
    config = transformers.ConvNextConfig(num_stages=1, hidden_sizes=[4], depths=[1], image_size=8)
    transformers.ConvNextModel(config).save_pretrained(tmp_path / "convnext")
    encode(tiffs, cache, tmp_path / "convnext")

    monkeypatch.setitem(sys.modules, "convnext_family", None)

    assert lc.status(cache, progress=False).ok
    transformers.ConvNextModel(config).save_pretrained(tmp_path / "convnext")
    assert not lc.status(cache, progress=False).ok


def test_the_layout_writes_a_file_for_each_episode(registered, tiffs, cache, tmp_path):
    encode(tiffs, cache)

    result = lc.export(cache, tmp_path / "out", format="episode-npz", progress=False)

    assert result.written == ["episode_0.npz", "episode_1.npz"]
    rows = np.load(tmp_path / "out/episode_1.npz")["blocks/camera"]
    assert builders.read_stamps(rows) == MADE[1].stamps
