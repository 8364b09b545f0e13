"""The control loop's side of a bundle."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentcache._util import text
from latentcache._util.types import Array, Json
from latentcache.bundle.contract import Contract, FieldSpec
from latentcache.bundle.policy import Policy
from latentcache.bundle.run.observations import FrameRows, ObservationEncoder
from latentcache.errors import UsageError
from latentcache.sampling.stats import Stats

Observation = Mapping[str, Any]


class Runner:
    """Made by `load_bundle`."""

    card: Json
    """What `card.yaml` says."""

    def __init__(
        self, senses: ObservationEncoder, policy: Policy, stats: Mapping[str, Stats], card: Json
    ) -> None:
        self._senses, self._policy, self._stats, self.card = senses, policy, stats, card
        self._contract = contract = senses.contract
        self._period = contract.exec_n * contract.hold
        """Source frames from one call of the policy to the next."""
        self._windows = contract.offsets("window")
        self._own = [key for key in contract.actions if key in self._windows]
        """Inputs that are the policy's earlier actions."""
        self.reset()

    def __repr__(self) -> str:
        inputs = {self._contract.keys[key].input for key in self._windows.keys() - {*self._own}}
        return f"<Runner from {text.listing(inputs)} to {text.listing(self._contract.actions)}>"

    def reset(self, *, task: str | None = None, goal: Observation | None = None) -> None:
        """Begin an episode, and forget the last one's frames, task and goal."""
        self._history, self._frame = History(self._contract, self._stats), 0
        self._task: str | None = None
        self._chunk: Array = np.empty(0)
        self._aim(task, goal)

    def step(
        self, observation: Observation, *, task: str | None = None, goal: Observation | None = None
    ) -> Array:
        """Take one source frame's observation, and return the action in the dataset's units.

        Cameras are uint8 RGB `[H, W, 3]`, and columns are in the dataset's units. A `task` or a
        `goal`, which is another observation, holds from the policy's next call on.
        """
        history, frame = self._history, self._frame
        accepted = self._senses.accept(observation, self._windows, optional=self._own)
        self._aim(task, goal)
        if not history.text and any(self._contract.feeds("text")):
            raise UsageError("This policy needs a task. Give it as `reset(task=...)`.")
        if not history.goal and any(self._contract.feeds("goal")):
            raise UsageError("This policy needs a goal. Give it as `reset(goal=...)`.")
        seen = [key for key in self._windows if key not in self._own and self._is_taken(key, frame)]
        history.add(frame, self._senses.encode(accepted, seen))
        if not frame:  # No action came before, so the usual one stands in.
            means = (self._senses.ranges[key]["mean"].ravel() for key in self._contract.actions)
            self._remember(np.concatenate(list(means)))
        if executed := [key for key in self._own if key in accepted]:
            history.add(max(frame - 1, 0), self._senses.encode(accepted, executed))
        if not frame % self._period:
            self._chunk = self._policy.act(history.inputs(frame))[0]
        action = np.array(self._chunk[frame % self._period // self._contract.hold])
        self._remember(action)
        self._frame += 1
        history.forget(self._frame)
        return action

    def _is_taken(self, key: str, frame: int) -> bool:
        """Whether any call of the policy will see this frame."""
        return not frame or any((frame - at) % self._period == 0 for at in self._windows[key])

    def _remember(self, action: Array) -> None:
        if self._own:
            self._history.add(self._frame, split_action(self._contract, torch.tensor(action)))

    def _aim(self, task: str | None, goal: Observation | None) -> None:
        """A policy that takes neither ignores them, so that one loop serves a whole set."""
        if task is not None and task != self._task:
            self._history.text, self._task = self._senses.read(task), task
        if goal is not None and (keys := self._contract.offsets("goal")):
            self._history.goal = self._senses.encode(self._senses.accept(goal, keys), keys)


class History:
    def __init__(self, contract: Contract, stats: Mapping[str, Stats]) -> None:
        self._contract, self._stats = contract, stats
        self._reach = -min((min(f.offsets) for f in contract.feeds("window")), default=0)
        self.frames: dict[int, FrameRows] = {}
        self.goal: FrameRows = {}
        self.text: FrameRows = {}

    def add(self, frame: int, rows: FrameRows) -> None:
        self.frames.setdefault(frame, {}).update(rows)

    def forget(self, frame: int) -> None:
        """Keep what `frame` and later ones can take."""
        self.frames = {at: rows for at, rows in self.frames.items() if at >= frame - self._reach}

    def inputs(self, frame: int) -> dict[str, Tensor]:
        """A batch of one. Before the first frame, that frame repeats."""
        feeds = (feed for port in self._contract.inputs for feed in port)
        return {feed.name: self._value(feed, frame).reshape(1, *feed.shape) for feed in feeds}

    def _value(self, feed: FieldSpec, frame: int) -> Tensor:
        dtype = getattr(torch, feed.dtype)
        if feed.kind == "text":
            rows = self.text[feed.keys[0]]
            if feed.mask:
                return torch.arange(feed.shape[0]) >= len(rows)
            padding = rows.new_zeros(feed.shape[0] - len(rows), *rows.shape[1:])
            return torch.cat([rows, padding]).to(dtype)
        if feed.mask == "pad":
            return torch.tensor(feed.offsets) < -frame
        moments = [self.goal]
        if feed.kind == "window":
            moments = [self.frames[max(frame + offset, 0)] for offset in feed.offsets]
        taken = [rows[key] for rows in moments for key in feed.keys]
        values = torch.stack([row.to(taken[0].device) for row in taken]).reshape(feed.shape)
        if feed.mask:
            return ~values.isfinite()
        if feed.normalized:
            is_wide = values.dtype.itemsize > 4 or values.dtype in (torch.int32, torch.uint32)
            values = self._stats[feed.name].normalize(
                values.double() if is_wide else values.float()
            )
        values = values.to(dtype)
        if feed.fill is not None and values.is_floating_point():
            values = values.nan_to_num(feed.fill, feed.fill, feed.fill)
        return values


def split_action(contract: Contract, action: Tensor) -> FrameRows:
    """An executed action as rows of its columns."""
    keys = {name: contract.keys[name] for name in contract.actions}
    parts = action.ravel().split([math.prod(key.shape) for key in keys.values()])
    pairs = zip(keys.items(), parts, strict=True)
    return {n: part.reshape(key.shape).to(getattr(torch, key.dtype)) for (n, key), part in pairs}
