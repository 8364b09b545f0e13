"""Answers the requests of one connection, which has an episode of its own."""

import time

import numpy as np

from latentcache._util.types import Json
from latentcache.bundle.run.rollout import LoadedPolicy
from latentcache.bundle.run.runner import RunOptions
from latentcache.bundle.run.stacked import StackedRunner
from latentcache.errors import UsageError
from latentcache.serving import messages


class Session:
    """One client's runner. Call it from the one thread that runs the policy.

    A client executes as many actions as it gets before it sends the next frame. So if the policy
    must see every frame, a reply holds one action, and no client can skip frames unnoticed.
    """

    def __init__(self, loaded: LoadedPolicy, options: RunOptions) -> None:
        self._loaded, self._runner = loaded, StackedRunner(loaded, options)
        self._needs_every_frame = len(self._runner.offsets) > 1 or options.ensemble is not None
        self._is_stacked: bool | None = None
        """Whether this episode's requests have been stacked histories."""

    def metadata(self) -> Json:
        """Return the first message, which describes what to send and what comes back."""
        loaded, runner = self._loaded, self._runner
        inputs = {}
        for key in map(loaded.contract.root_key, loaded.windows):
            frames = {"dtype": "uint8", "shape": [*(key.frame_size or ()), 3]}
            inputs[key.input] = frames if key.encoder else {"dtype": key.dtype, "shape": key.shape}
        return {
            "inputs": inputs,
            "history": runner.offsets,
            "every_frame": self._needs_every_frame,
            "card": runner.card,
        }

    def answer(self, content: bytes | str) -> bytes:
        """Return the reply to a request. Raises a `LatentCacheError` if it is refused."""
        request = messages.unpack(content)
        task, goal, resets = (request.pop(name, None) for name in ("prompt", "goal", "reset"))
        task = task.item() if isinstance(task, np.ndarray) and task.size == 1 else task
        goal = messages.flatten(goal) if isinstance(goal, dict) else goal
        if not isinstance(resets, bool | np.bool_ | None):
            raise UsageError(f"reset is of type {type(resets).__name__}. Give true or false.")
        if resets:
            self._runner.reset(task=task, goal=goal)
            self._is_stacked = None
            if not request:
                return messages.pack({})
        started, reported = time.perf_counter(), len(self._runner.findings)
        actions = self._act(messages.flatten(request), task, None if resets else goal)
        timing = {"infer_ms": 1000 * (time.perf_counter() - started)}
        findings = [
            {"input": each.input, "cause": each.cause, "message": each.message}
            for each in self._runner.findings[reported:]
        ]
        reply = {"actions": actions, "findings": findings}
        return messages.pack(reply | {"policy_timing": timing, "server_timing": timing})

    def _act(self, observation: Json, task: str | None, goal: Json | None) -> np.ndarray:
        runner = self._runner
        is_stacked = runner.is_stacked(observation)
        if self._needs_every_frame and self._is_stacked not in (None, is_stacked):
            raise UsageError(
                "This episode has mixed single frames and stacked histories. Keep to one of them."
            )
        self._is_stacked = is_stacked
        if is_stacked:
            return runner.predict_stacked(observation, task=task, goal=goal)
        if self._needs_every_frame:
            return runner.step(observation, task=task, goal=goal)[None]
        return runner.predict(observation, task=task, goal=goal)
