"""Makes a bundle's recording: real observations, with their cached rows and the policy's actions.

`run/replay.py` replays the recording. It is a dict with these keys, which are part of the format:

- `canaries`: the canary that the cache stored, for each encoded key.
- `device`: the kind of device that the policy ran on, such as "cuda".
- `cases`: two samples of one episode. Each is a dict of:
    - `frame`: the number of the sample's frame.
    - `steps`: by frame number, a step for each frame that the policy's windows read. A step has
      its `frame`, the cache's `rows` by key, and the `observation` that those came from.
    - `goal`: one more step, for the goal.
    - `task` and `text`: the task's text, and the cache's rows for it by key.
    - `actions`: the chunk that the trained policy predicted, with the seed 0.
    - `draws_noise`: whether another seed gives other actions.
"""

from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from latentcache._util.arrays import to_tensor
from latentcache._util.types import Json
from latentcache.bundle.contract import Contract
from latentcache.bundle.policy import PolicyCaller
from latentcache.bundle.save.describe import TrainingData
from latentcache.errors import SourceError
from latentcache.sampling.fields import Goal
from latentcache.scan.freshness import scan_if_unchanged
from latentcache.scan.location import reopen
from latentcache.sources import Episode, Source
from latentcache.sources.base import explain_read_errors
from latentcache.store.tables import task_at


def record(data: TrainingData, policy: PolicyCaller, dataset: Path) -> Json:
    """Return the recording. Its frames are read from `dataset`, since a cache holds none."""
    snapshot = data.snapshot
    if not dataset.exists():
        raise SourceError(
            f"A bundle holds real frames, and the dataset is no longer at {dataset}. Say where it "
            "is with source=. One training episode is enough."
        )
    with closing(reopen(snapshot.manifest, dataset).source) as source:
        position, episode = _unchanged_episode(data, source)
        cases = list(_cases(data, position, policy))
        _add_observations(cases, policy.contract, source, episode)
    files = {key: snapshot.stored_key(key).stream.canary for key in data.keys}
    canaries = {key: snapshot.folder.read_table(file) for key, file in files.items() if file}
    return {"cases": cases, "device": policy.device.type, "canaries": canaries}


def _unchanged_episode(data: TrainingData, source: Source) -> tuple[int, Episode]:
    """Find a training episode that has samples, and whose frames are those that were encoded.

    Returns its position in the cache, and the episode in the source.
    """
    episodes = {episode.number: episode for episode in source.episodes}
    keys = [
        data.snapshot.stored_key(name) for name, key in data.keys.items() if key.kind == "frames"
    ]
    for position in np.unique(data.samples._query.index.episodes).tolist():
        episode = episodes.get(int(data.snapshot.numbers[position]))
        if episode and scan_if_unchanged(source, episode, keys, position):
            return position, episode
    raise SourceError(
        f"{source.path} has no training episode with the frames that were encoded. Give source= "
        "the dataset that the cache was made from."
    )


def _cases(data: TrainingData, position: int, policy: PolicyCaller) -> Iterator[Json]:
    """Yield the samples at one third and two thirds of an episode, still without observations."""
    snapshot, contract = data.snapshot, policy.contract

    def step(keys: Collection[str], frame: int) -> Json:
        blocks = {key: snapshot.stored_key(key).episode(position) for key in keys}
        # A column may have one row fewer than the episode has frames.
        rows = {key: to_tensor(block[min(frame, len(block) - 1)]) for key, block in blocks.items()}
        return {"rows": rows, "frame": frame}

    samples = data.samples_of(np.array([position]), for_replay=True)
    windows = contract.offsets("window")
    goal_fields = [name for name, field in samples.fields.items() if isinstance(field, Goal)]
    for start in sorted({len(samples) // 3, len(samples) * 2 // 3}):
        batch = next(samples.batches(1, shuffle=False, start=start, world_size=1))
        frame = int(batch["frame"])
        read = {key: {max(frame + offset, 0) for offset in windows[key]} for key in windows}
        frames = sorted(set[int]().union(*read.values()))
        task = task_at(snapshot.tasks(position), frame) or ""
        goal_offset = int(batch[f"{goal_fields[0]}_offset"]) if goal_fields else 0
        actions, other_actions = (policy.act_seeded(batch, seed)[0] for seed in (0, 1))
        yield {
            "frame": frame,
            "steps": {at: step([key for key in read if at in read[key]], at) for at in frames},
            "goal": step(contract.offsets("goal"), frame + goal_offset),
            "task": task,
            "text": {
                k: to_tensor(snapshot.stored_key(k).text(task)) for k in contract.offsets("text")
            },
            "actions": actions,
            "draws_noise": not np.allclose(actions, other_actions, rtol=1e-4, atol=1e-6),
        }


def _add_observations(
    cases: list[Json], contract: Contract, source: Source, episode: Episode
) -> None:
    """Give each step the `observation` that its rows came from. Each camera is decoded once."""
    waiting: dict[str, dict[int, list[Json]]] = {}  # The observations, by camera and by frame.
    for step in (step for case in cases for step in (*case["steps"].values(), case["goal"])):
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
