"""Runs a bundle in gym-pusht, and draws what it did."""

from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from PIL import Image

import latentcache as lc

FIRST_SEED = 100_000
STEPS = 300
DRAWN = 4  # The GIF shows the first episodes, whatever their scores.
SIDE = 160


class Rollouts(NamedTuple):
    scores: np.ndarray
    """Each episode's best overlap of the block with the goal. An overlap of 95% counts as 1."""
    pictures: list[Image.Image]


def roll_out(bundle: Path, episodes: int) -> Rollouts:
    """Run seeded episodes side by side. The runner gets only the pixels and the pusher."""
    options = {"visualization_width": SIDE, "visualization_height": SIDE}
    envs = [
        gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos", **options)
        for _ in range(episodes)
    ]
    names = {"pixels": "img", "agent_pos": "state"}
    runner = lc.load_bundle(bundle, trust_code=True, device="cpu", envs=episodes, rename=names)

    torch.manual_seed(0)
    seen = [env.reset(seed=FIRST_SEED + number)[0] for number, env in enumerate(envs)]
    scores, pictures = np.zeros(episodes), []
    for step in range(STEPS):
        actions = runner.step({name: np.stack([each[name] for each in seen]) for name in names})
        for number in np.flatnonzero(scores < 1):
            seen[number], reward, *_ = envs[number].step(actions[number].clip(0, 512))
            scores[number] = max(scores[number], reward)
        if step % 3 == 0:
            pictures.append(Image.fromarray(np.hstack([env.render() for env in envs[:DRAWN]])))
    return Rollouts(scores, pictures)


def write_gif(pictures: list[Image.Image], path: Path) -> None:
    """Write an animation that runs three times as fast as the simulated time."""
    first, *others = (picture.quantize(32) for picture in pictures)
    first.save(path, save_all=True, append_images=others, duration=100, loop=0)
