"""The fresh process that `bundle check --trust-code` and every export start."""

import json
import statistics
import sys
import time
from pathlib import Path

from latentcache._util.types import Json
from latentcache.bundle.directory import Bundle
from latentcache.bundle.run.load import load_and_replay
from latentcache.bundle.run.runner import Runner
from latentcache.errors import BundleError, UsageError

_FEWEST_CALLS, _MOST_CALLS, _SECONDS = 3, 50, 1.0


def main() -> None:
    request, answer = json.loads(sys.argv[1]), Path(sys.argv[2])
    answer.write_text(json.dumps(replay_all(*request)))


def replay_all(root: str, labels: list[str], device: str, timed: bool) -> Json:
    """By label, the errors and the latency, or the `problem`."""
    bundle, results = Bundle(root), Json()
    for label in labels:
        try:
            runner, replay = load_and_replay(bundle, label, device, any_size=True, any_range=True)
            results[label] = {
                "latent_error": replay.latents,
                "action_error": replay.actions,
                "latency": _latency(runner, replay.case) if timed else None,
            }
        except (BundleError, UsageError) as error:
            results[label] = {"problem": str(error)}
    return results


def _latency(runner: Runner, case: Json) -> float:
    """The median of the steps that call the policy, in seconds."""
    steps = case["steps"].values()
    observation = {name: value for step in steps for name, value in step["observation"].items()}
    runner.reset(task=case["task"], goal=case["goal"]["observation"])
    seconds: list[float] = []
    while len(seconds) < (_MOST_CALLS if sum(seconds) < _SECONDS else _FEWEST_CALLS):
        started = time.perf_counter()
        runner.step(observation)
        seconds.append(time.perf_counter() - started)
        for _ in range(runner._period - 1):
            runner.step(observation)
    return statistics.median(seconds)
