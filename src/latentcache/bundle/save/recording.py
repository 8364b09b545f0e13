"""Real inputs, with what the cache and the trained policy made of them."""

from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from latentcache._util.arrays import to_tensor
from latentcache._util.types import Json
from latentcache.bundle.contract import Contract
from latentcache.bundle.policy import Policy
from latentcache.bundle.save.describe import Description
from latentcache.errors import SourceError
from latentcache.sampling.fields import Goal
from latentcache.sampling.samples import Samples
from latentcache.scan.freshness import scan_if_unchanged
from latentcache.scan.location import reopen
from latentcache.sources import Episode, Source
from latentcache.sources.base import explain_read_errors
from latentcache.store.snapshot import Snapshot
from latentcache.store.texts import task_at


def record(description: Description, contract: Contract, policy: Policy, path: Path) -> Json:
    """Two samples of one episode, and the encoders' canaries."""
    snapshot = description.snapshot
    if not path.exists():
        raise SourceError(
            f"A bundle holds real frames, and the dataset is no longer at {path}. Say where it is "
            "with source=. One training episode is enough."
        )
    with closing(reopen(snapshot.manifest, path).source) as source:
        position, episode = _intact_episode(description, source)
        samples = description.evaluation(np.array([position]), for_replay=True)
        cases = list(_cases(samples, snapshot, position, contract, policy))
        _add_observations(cases, contract, source, episode)
    streams = {name: snapshot.rows(name).stream for name in contract.keys}
    return {
        "cases": cases,
        "device": policy.device.type,
        "canaries": {
            n: snapshot.folder.read_table(s.canary) for n, s in streams.items() if s.canary
        },
    }


def _intact_episode(description: Description, source: Source) -> tuple[int, Episode]:
    """One that gives samples, and whose frames are still those that were encoded."""
    snapshot, episodes = description.snapshot, {e.number: e for e in source.episodes}
    keys = [snapshot.rows(name) for name, key in description.keys.items() if key.kind == "frames"]
    for position in np.unique(description.samples._bound.index.episodes).tolist():
        episode = episodes.get(int(snapshot.numbers[position]))
        if episode and scan_if_unchanged(source, episode, keys, position):
            return position, episode
    raise SourceError(
        f"{source.path} has no training episode with the frames that were encoded. Give source= "
        "the dataset that the cache was made from."
    )


def _cases(
    samples: Samples, snapshot: Snapshot, position: int, contract: Contract, policy: Policy
) -> Iterator[Json]:
    def rows(keys: Collection[str], frame: int) -> dict[str, Any]:
        blocks = {key: snapshot.rows(key).episode(position) for key in keys}
        return {key: to_tensor(block[min(frame, len(block) - 1)]) for key, block in blocks.items()}

    windows, goals = contract.offsets("window"), contract.offsets("goal")
    aimed = [name for name, field in samples.fields.items() if isinstance(field, Goal)]
    for start in sorted({len(samples) // 3, len(samples) * 2 // 3}):
        batch = next(samples.batches(1, shuffle=False, start=start, world_size=1))
        now = int(batch["frame"])
        taken = {key: {max(now + at, 0) for at in offsets} for key, offsets in windows.items()}
        frames = sorted(set[int]().union(*taken.values()))
        task = task_at(snapshot.tasks(position), now) or ""
        goal = now + (int(batch[f"{aimed[0]}_offset"]) if aimed else 0)
        results = [policy.act_seeded(batch, seed)[0] for seed in (0, 1)]
        yield {
            "frame": now,
            "steps": {
                at: {"rows": rows([k for k in taken if at in taken[k]], at), "frame": at}
                for at in frames
            },
            "goal": {"rows": rows(goals, goal), "frame": goal},
            "task": task,
            "text": {k: to_tensor(snapshot.rows(k).text(task)) for k in contract.offsets("text")},
            "actions": results[0],
            "draws_noise": not np.allclose(results[0], results[1], rtol=1e-4, atol=1e-6),
        }


def _add_observations(
    cases: list[Json], contract: Contract, source: Source, episode: Episode
) -> None:
    """Give each step and goal the `observation` behind its rows."""
    wanted: dict[str, dict[int, list[Json]]] = {}
    for moment in (m for case in cases for m in (*case["steps"].values(), case["goal"])):
        moment["observation"] = observation = {}
        for name, row in moment["rows"].items():
            if (key := contract.keys[name]).kind == "column":
                observation[key.input] = row
            else:
                wanted.setdefault(key.input, {}).setdefault(moment["frame"], []).append(observation)
    for camera, users in wanted.items():
        with explain_read_errors(source.path):
            frames = (frame for piece in source.frames(episode, camera) for frame in piece)
            for at, frame in zip(range(max(users) + 1), frames, strict=False):
                for observation in users.get(at, ()):
                    observation[camera] = np.array(frame)
