"""Makes a bundle's recording: real observations, with their cached rows and the policy's actions.

`run/replay.py` replays the recording. It is a dict with these keys, which are part of the format:

- `canaries`: the canary that the cache stored, for each encoded key.
- `device`: the kind of device that the policy ran on, such as "cuda".
- `precision`: the lowest type that the policy computed in there.
- `reference`: what `reference.py` collects for a runner's checks.
- `cases`: the samples that `selection.py` chose. Each is a dict of:
    - `episode` and `frame`: the numbers of the sample's episode and frame.
    - `steps`: by frame number, a step for each frame that the policy's windows read. A step has
      its `frame`, the cache's `rows` by key, and the `observation` that those came from.
    - `goal`: one more step, for the goal.
    - `task` and `text`: the task's text, and the cache's rows for it by key.
    - `actions`: the chunk that the trained policy predicted, with the seed 0.
    - `zero` and `unit`: the units of the policy's output, which `action_error.py` explains.
    - `draws_noise`: whether another seed gives other actions.

The recordings of latentcache 0.1 lack `reference`, `precision`, `episode`, `zero` and `unit`.
"""

from collections.abc import Collection
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np

from latentcache._util.arrays import to_tensor
from latentcache._util.types import Json
from latentcache.bundle.action_error import action_error, output_units
from latentcache.bundle.contract import Contract
from latentcache.bundle.policy import PolicyCaller
from latentcache.bundle.save.describe import TrainingData
from latentcache.bundle.save.reference import make_reference
from latentcache.bundle.save.selection import choose_samples
from latentcache.errors import SourceError
from latentcache.sampling.backend import Batch
from latentcache.sampling.fields import Goal
from latentcache.scan.freshness import scan_if_unchanged
from latentcache.scan.location import describe_absent_source, reopen
from latentcache.sources import Episode, Source
from latentcache.sources.base import explain_read_errors
from latentcache.store.tables import task_at

_NOISE = 1e-5
"""A policy draws noise if another seed changes its actions by more than this relative error."""


def record(data: TrainingData, policy: PolicyCaller, dataset: Path) -> Json:
    """Return the recording. Its frames are read from `dataset`, since a cache holds none."""
    snapshot = data.snapshot
    if not dataset.exists():
        absence = describe_absent_source(snapshot.manifest, dataset)
        raise SourceError(
            f"A bundle holds real frames. {absence} Say where it is with source=. One training "
            "episode is enough."
        )
    with closing(reopen(snapshot.manifest, dataset).source) as source:
        episodes = {episode.number: episode for episode in source.episodes}
        cases: list[Json] = []
        for position, batch in (chosen := _choose(data, source, episodes)):
            cases.append(_case(data, position, batch, policy))
            episode = episodes[int(snapshot.numbers[position])]
            _add_observations(cases[-1], policy.contract, source, episode)
        reference = make_reference(data, policy.contract, source, episode)
    files = {key: snapshot.stored_key(key).stream.canary for key in data.keys}
    return {
        "cases": cases,
        "reference": reference,
        "device": policy.device.type,
        "precision": policy.observe_precision(chosen[0][1]),
        "canaries": {key: snapshot.folder.read_table(file) for key, file in files.items() if file},
    }


def _choose(
    data: TrainingData, source: Source, episodes: dict[int, Episode]
) -> list[tuple[int, Batch]]:
    """Choose samples from training episodes whose frames are still those that were encoded."""
    snapshot = data.snapshot
    keys = [snapshot.stored_key(name) for name, key in data.keys.items() if key.kind == "frames"]

    @cache
    def is_unchanged(position: int) -> bool:
        episode = episodes[int(snapshot.numbers[position])]
        return bool(scan_if_unchanged(source, episode, keys, position))

    positions = np.unique(data.samples._query.index.episodes)
    positions = positions[np.isin(snapshot.numbers[positions], list(episodes))]
    if len(positions) and (chosen := choose_samples(data, positions, is_unchanged)):
        return chosen
    raise SourceError(
        f"{source.path} has no training episode with the frames that were encoded. Give source= "
        "the dataset that the cache was made from."
    )


def _case(data: TrainingData, position: int, batch: Batch, policy: PolicyCaller) -> Json:
    """Return the case for a batch of one sample, still without observations."""
    snapshot, contract = data.snapshot, policy.contract

    def step(keys: Collection[str], frame: int) -> Json:
        blocks = {key: snapshot.stored_key(key).episode(position) for key in keys}
        # A column may have one row fewer than the episode has frames.
        rows = {key: np.array(block[min(frame, len(block) - 1)]) for key, block in blocks.items()}
        return {"rows": {key: to_tensor(row) for key, row in rows.items()}, "frame": frame}

    frame, windows = int(batch["frame"]), contract.offsets("window")
    read = {key: {max(frame + offset, 0) for offset in windows[key]} for key in windows}
    frames = sorted(set[int]().union(*read.values()))
    task = task_at(snapshot.tasks(position), frame) or ""
    goal_fields = [name for name, field in data.samples.fields.items() if isinstance(field, Goal)]
    goal_offset = int(batch[f"{goal_fields[0]}_offset"]) if goal_fields else 0
    case = {
        "episode": int(snapshot.numbers[position]),
        "frame": frame,
        "steps": {at: step([key for key in read if at in read[key]], at) for at in frames},
        "goal": step(contract.offsets("goal"), frame + goal_offset),
        "task": task,
        "text": {k: to_tensor(snapshot.stored_key(k).text(task)) for k in contract.offsets("text")},
        "actions": policy.act_seeded(batch)[0],
        **output_units(policy, batch),
    }
    return case | {"draws_noise": action_error([policy.act_seeded(batch, 1)[0]], [case]) > _NOISE}


def _add_observations(case: Json, contract: Contract, source: Source, episode: Episode) -> None:
    """Give each step the `observation` that its rows came from. Each camera is decoded once."""
    waiting: dict[str, dict[int, list[Json]]] = {}  # The observations, by camera and by frame.
    for step in (*case["steps"].values(), case["goal"]):
        step["observation"] = observation = {}
        for name, row in step["rows"].items():
            if (key := contract.keys[name]).kind == "column":
                observation[key.input] = row
            else:
                waiting.setdefault(key.input, {}).setdefault(step["frame"], []).append(observation)
    for camera, observations in waiting.items():
        with explain_read_errors(source.path):
            frames = (frame for chunk in source.frames(episode, camera) for frame in chunk)
            for at, frame in zip(range(max(observations) + 1), frames, strict=False):
                for observation in observations.get(at, ()):
                    observation[camera] = np.array(frame)
