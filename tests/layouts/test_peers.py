"""The real trainers' libraries read our exports. `make peers` builds their environments."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import builders
from builders import TOP, WRIST
from support import DATA, blocks, encode, encode_wan, export

pytestmark = pytest.mark.peers
TESTS = Path(__file__).parents[1]


def read_with(environment, script, path, tmp_path):
    python, result = TESTS.parent / environment / "bin/python", tmp_path / "read.npz"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    subprocess.run([python, TESTS / "peers" / script, path, result], check=True, env=offline)
    return np.load(result)


def read_stamps(means):
    """Upstream's end in four fixed bits."""
    return [stamp >> 4 for stamp in builders.read_stamps(means)]


@pytest.mark.parametrize("name", ["lerobot_v3_video", "lerobot_v3_image"])
def test_lerobot_opens_a_lingbot_export_with_every_frame_in_place(name, cache, wan, tmp_path):
    expected = np.load(DATA / f"upstream/{name}.expected.npz")
    encode_wan(DATA / "upstream" / name, cache, wan)
    export(cache, tmp_path / "out", "lingbot-va")

    read = read_with(".venv-lingbot", "read_lerobot.py", tmp_path / "out", tmp_path)

    lengths = expected["episode_lengths"]
    assert read_stamps(read[WRIST]) == list(range(299))
    for camera in (TOP, WRIST):
        np.testing.assert_allclose(read[camera], expected[f"blocks.{camera}"], atol=0.01)
    np.testing.assert_array_equal(read["action"], expected["action"])
    np.testing.assert_allclose(read["action_mean"], expected["action"].mean(0), rtol=1e-5)
    assert read["episode_index"].tolist() == np.arange(6).repeat(lengths).tolist()
    assert read["task"].tolist() == expected["tasks"].repeat(lengths).tolist()
    assert read["ends"].tolist() == lengths.tolist()


def test_stable_worldmodel_reads_the_windows_that_it_reads_from_pixels(cache, tmp_path):
    expected = np.load(DATA / "upstream/swm_hdf5.expected.npz")
    encode(DATA / "upstream/swm_hdf5", cache, lambda pixels: blocks(pixels).flatten(1))
    export(cache, tmp_path / "latents.h5", "swm-hdf5")

    read = read_with(".venv-peers", "read_swm.py", tmp_path / "latents.h5", tmp_path)

    episode, start = expected["clip_indices"].T
    first = np.r_[0, expected["episode_lengths"].cumsum()][episode] + start
    stamps = read_stamps(read["blocks.pixels_wrist"].reshape(-1, 8, 8, 3))
    assert stamps == (first[:, None] + [0, 5, 10]).ravel().tolist()
    np.testing.assert_array_equal(read["action"], expected["clip_action"])
    assert read["task"].tolist() == expected["tasks"][episode].tolist()
