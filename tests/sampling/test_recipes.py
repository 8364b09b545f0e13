"""The recipes in the manual, against plain NumPy that follows each library's conventions."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import builders
import latentcache as lc
from support import encode, gather

LENGTHS = [60, 9, 23]
_rng = np.random.default_rng(0)
STATES = [_rng.normal(3, [2, 1, 1e-3], (length, 3)).astype(np.float32) for length in LENGTHS]
ACTIONS = [_rng.normal(4, 2, (length, 3)).astype(np.float32) for length in LENGTHS]


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    root = tmp_path_factory.mktemp("recipes")
    made, cameras = builders.episodes(*LENGTHS), (builders.TOP, builders.WRIST)
    for each, actions in zip(made, ACTIONS, strict=True):
        each.action = actions
    source = builders.write_lerobot(root / "data", made, codec="png", cameras=cameras)
    for number, states in enumerate(STATES):
        table = pq.read_table(file := builders.data_file(source, number))
        column = pa.array(states.tolist(), pa.list_(pa.float32()))
        pq.write_table(table.append_column("observation.state", column), file)
    encode(source, root / "cache", name="dino")
    return lc.open(root / "cache")


def run_recipe(heading, cache):
    """Run the example under a heading of the manual, and return all its samples in order."""
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    code = re.search(f"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    exec(code, scope := {"lc": lc, "np": np, "cache": cache})
    return gather(scope["samples"], shuffle=False, numpy=True)


def test_openpi(opened):
    mask, chunks = [True, True, False], []
    for states, actions in zip(STATES, ACTIONS, strict=True):
        for t, state in enumerate(states):
            chunk = actions[np.minimum(t + np.arange(50), len(actions) - 1)]
            chunks.append(chunk - np.where(mask, state, 0))

    found = run_recipe("openpi", opened)

    for name, values in (("actions", np.array(chunks, float)), ("state", np.vstack(STATES))):
        rows = values.reshape(-1, 3).astype(float)
        expected = (values - rows.mean(0)) / (rows.std(0) + 1e-6)
        np.testing.assert_allclose(found[name], expected, 2e-3 if name == "state" else 1e-5, 2e-4)
    assert found["prompt"].tolist() == ["push"] * sum(LENGTHS)


def test_diffusion_policy(opened):
    horizon, pad_before, pad_after = 16, 1, 7
    sequences = [
        begin + np.clip(start + np.arange(horizon), 0, length - 1)
        for begin, length in zip(np.cumsum(LENGTHS) - LENGTHS, LENGTHS, strict=True)
        for start in range(-pad_before, length - horizon + pad_after + 1)
    ]

    def scaled(rows):
        return (2 * (rows - rows.min(0)) / np.ptp(rows, axis=0) - 1)[sequences]

    found = run_recipe("Diffusion Policy", opened)

    latents = np.concatenate([opened.read("dino/top", episode) for episode in opened.episodes])
    np.testing.assert_array_equal(found["image"], latents[sequences][:, :2])
    np.testing.assert_allclose(found["action"], scaled(np.vstack(ACTIONS)), atol=1e-6)
    agent_pos = scaled(np.vstack(STATES)[:, :2])
    np.testing.assert_allclose(found["agent_pos"], agent_pos[:, :2], atol=1e-6)


def test_act(opened):
    def scaled(values, episodes):
        rows = np.vstack(episodes)
        return (values - rows.mean(0)) / np.maximum(rows.std(0, ddof=1), 1e-2)

    futures = [actions[t:] for actions in ACTIONS for t in range(len(actions))]
    chunks = np.array([np.pad(future, [(0, 100 - len(future)), (0, 0)]) for future in futures])
    is_pad = np.array([np.arange(100) >= len(future) for future in futures])

    found = run_recipe("ACT", opened)

    np.testing.assert_array_equal(found["action_is_pad"], is_pad)
    np.testing.assert_allclose(
        found["action"][~is_pad], scaled(chunks, ACTIONS)[~is_pad], atol=1e-6
    )
    np.testing.assert_allclose(found["qpos"], scaled(np.vstack(STATES), STATES), atol=1e-6)
