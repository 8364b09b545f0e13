"""The program of the fresh process that replays a bundle. `check.py` starts it."""

import json
import statistics
import sys
import time
from pathlib import Path

from latentcache._util.types import Json
from latentcache.bundle.directory import BundleDir
from latentcache.bundle.run.confinement import Confinement
from latentcache.bundle.run.load import load_and_replay
from latentcache.bundle.run.rollout import LoadedPolicy
from latentcache.bundle.run.runner import Runner, RunOptions
from latentcache.errors import BundleError, UsageError

# Timing ends after the most calls, or once it has taken this many seconds and the fewest calls.
_FEWEST_CALLS, _MOST_CALLS, _SECONDS = 3, 50, 1.0


def main() -> None:
    """Take the arguments of `replay_all` as JSON, and the file to write its result to."""
    root, labels, device, for_export = json.loads(sys.argv[1])
    if for_export:
        Confinement(Path(root)).install()
    Path(sys.argv[2]).write_text(json.dumps(replay_all(root, labels, device, for_export)))


def replay_all(root: str, labels: list[str], device: str, for_export: bool) -> Json:
    """Replay each policy. Return by label its errors and latency, or the `problem` that it had."""
    bundle = BundleDir(root)
    results: Json = {}
    for label in labels:
        try:
            loaded, replay = load_and_replay(bundle, label, device)
            results[label] = {
                "latent_error": replay.latent_error,
                "action_error": replay.action_error,
                "latency": None if for_export else _latency(loaded, replay.first_case),
            }
        except (BundleError, UsageError) as error:
            results[label] = {"problem": str(error)}
    return results


def _latency(loaded: LoadedPolicy, case: Json) -> float:
    """Return the median seconds of a step that calls the policy, on a recorded observation."""
    # A recorded step has only the cameras and columns that are read at its offset.
    steps = case["steps"].values()
    observation = {name: value for step in steps for name, value in step["observation"].items()}
    runner = Runner(loaded, RunOptions(any_size=True, any_range=True, warn=False))
    period = loaded.contract.exec_n * loaded.contract.hold
    runner.reset(task=case["task"], goal=case["goal"]["observation"])
    seconds: list[float] = []
    while len(seconds) < (_MOST_CALLS if sum(seconds) < _SECONDS else _FEWEST_CALLS):
        started = time.perf_counter()
        runner.step(observation)
        seconds.append(time.perf_counter() - started)
        for _ in range(period - 1):  # These steps take their actions from the last chunk.
            runner.step(observation)
    return statistics.median(seconds)
