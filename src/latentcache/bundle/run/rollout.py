"""Follows one episode of a policy: what it has seen, when it is called, and what it predicted."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from latentcache._util import text
from latentcache._util.types import Array, Json
from latentcache.bundle import columns
from latentcache.bundle.contract import Contract
from latentcache.bundle.policy import PolicyCaller
from latentcache.bundle.run.encoding import ObservationEncoder, RawFrame
from latentcache.bundle.run.history import InputHistory, stack
from latentcache.bundle.run.observations import ColumnRanges
from latentcache.bundle.run.preflight.guard import Checks
from latentcache.errors import UsageError, warn


@dataclass(frozen=True)
class LoadedPolicy:
    """A bundle's policy and encoders in memory.

    It holds nothing of any episode, so many rollouts can share it. Call it from one thread at a
    time, because a call changes torch's global precision settings while it runs.
    """

    encoder: ObservationEncoder
    policy: PolicyCaller
    ranges: ColumnRanges
    card: Json
    checks: Checks
    codings: Json | None
    """The `codings` of `save/reference.py`, or None if the bundle did not record them."""

    def matching_codecs(self) -> "LoadedPolicy":
        """Return this policy with an encoder that first compresses frames as training's were."""
        if self.codings is None:
            raise UsageError(
                "match_codec needs to know how training's frames were compressed, which this "
                "bundle does not record. Save it again, or load it without match_codec."
            )
        known = {camera: entry for camera, entry in self.codings.items() if entry["crf"]}
        cameras = {key.input for key in self.contract.keys.values() if key.kind == "frames"}
        if others := cameras - known.keys():
            warn(
                f"match_codec leaves {text.listing(others)} unchanged. It can only repeat the "
                "compression of a dataset's own AV1, H.264 or HEVC video files."
            )
        # A robot that does not match codecs need not load FFmpeg, which can clash with OpenCV's.
        from latentcache.bundle.coding import Coding

        codecs = {camera: Coding(**entry).apply for camera, entry in known.items()}
        return replace(self, encoder=replace(self.encoder, codecs=codecs))

    @property
    def contract(self) -> Contract:
        return self.policy.contract

    @cached_property
    def windows(self) -> dict[str, set[int]]:
        """The keys that are read from each frame, with their offsets."""
        return self.contract.offsets("window")

    @cached_property
    def past_actions(self) -> list[str]:
        """The action columns that the policy also takes as inputs. A rollout fills them in."""
        return [key for key in self.contract.actions if key in self.windows]

    @cached_property
    def action_positions(self) -> Array:
        return columns.action_positions(self.contract)

    @cached_property
    def observed(self) -> list[str]:
        """The keys that come from every observation."""
        return [key for key in self.windows if key not in self.past_actions]


class Rollout:
    """The state of one episode in one environment.

    For each frame, call `observe_and_predict` and then `advance`. If the former raises, it can be
    called again for the same frame.
    """

    def __init__(self, loaded: LoadedPolicy, exec_n: int, ensemble: float | None) -> None:
        self._loaded, self._contract, self._ensemble = loaded, loaded.contract, ensemble
        self._period = exec_n * loaded.contract.hold
        """The number of source frames from one call of the policy to the next."""
        self.history = InputHistory(loaded.policy)
        self.frame = self.next_call = 0
        self._chunks: dict[int, Array] = {}
        """The chunks that reach this frame, oldest first, by the frame that they begin with."""
        self._unencoded: dict[int, RawFrame] = {}
        """Past images that no scheduled call reads, and that an early call may still need."""

    @property
    def chunk(self) -> Array:
        """The actions that the policy predicted last."""
        return self._chunks[max(self._chunks)]

    def require_task_and_goal(self) -> None:
        if self.history.task is None and self._contract.takes_task:
            raise UsageError("This policy needs a task. Give it as `reset(task=...)`.")
        if not self.history.goal and self._contract.input_fields("goal"):
            raise UsageError("This policy needs a goal. Give it as `reset(goal=...)`.")

    def observe(self, arrays: Mapping[str, Array], *, calls: bool) -> list[tuple[int, RawFrame]]:
        """Take this frame's observation, and return what must be encoded now, by frame number.

        `calls` says whether the policy is called at this frame. An image is encoded as soon as it
        is known to be needed, which spreads the work over the steps between two calls.
        """
        loaded, frame = self._loaded, self.frame
        now = [key for key in loaded.observed if self._is_needed(key, calls=calls)]
        later = [key for key in loaded.observed if key not in now and min(loaded.windows[key]) < 0]
        # The images are copied, since a camera's driver may reuse its buffer.
        cameras = {self._contract.keys[key].input for key in later}
        self._unencoded[frame] = RawFrame({name: arrays[name].copy() for name in cameras}, later)
        work = [(frame, RawFrame(arrays, now))]
        if frame == 0:  # No action came before, so the mean action of training is used.
            self._remember(None)
        if executed := [key for key in loaded.past_actions if key in arrays]:
            work.append((max(frame - 1, 0), RawFrame(arrays, executed)))
        for at, (images, keys) in self._unencoded.items() if calls else ():
            read = (key for key in keys if at - frame in loaded.windows[key])
            if missing := [key for key in read if key not in self.history.frames[at]]:
                work.append((at, RawFrame(images, missing)))
        return work

    def add_chunk(self, chunk: Array) -> None:
        """Take the actions that the policy predicted at this frame."""
        if self._ensemble is None:
            self._chunks.clear()
        reach = len(chunk) * self._contract.hold
        self._chunks = {at: old for at, old in self._chunks.items() if at + reach > self.frame}
        self._chunks[self.frame] = chunk
        self.next_call = self.frame + self._period

    def action(self) -> Array:
        """Return the action for this frame."""
        steps = {at: (self.frame - at) // self._contract.hold for at in self._chunks}
        actions = [chunk[steps[at]] for at, chunk in self._chunks.items() if steps[at] < len(chunk)]
        if self._ensemble is None:
            return np.asarray(actions[-1])
        # The largest weight is made 1, so that no coefficient can overflow.
        weights = math.exp(-abs(self._ensemble)) ** np.arange(len(actions))
        mean = np.average(actions, 0, weights if self._ensemble >= 0 else weights[::-1])
        return np.asarray(mean, np.float32)

    def advance(self, action: Array) -> Array:
        """Move on to the next frame, given the action that is executed at this one. Return it."""
        self._remember(action)
        self.frame += 1
        self.history.drop_unneeded(self.frame)
        self._unencoded = {n: raw for n, raw in self._unencoded.items() if n in self.history.frames}
        return action

    def _is_needed(self, key: str, *, calls: bool) -> bool:
        """Return whether this frame's row is cheap, or is read by a call that is scheduled."""
        if self.frame == 0 or not self._contract.keys[key].encoder:
            return True
        first = self.frame if calls else self.next_call
        readers = (self.frame - offset for offset in self._loaded.windows[key])
        return any(at >= first and (at - first) % self._period == 0 for at in readers)

    def _remember(self, action: Array | None) -> None:
        """Add an action, or else the mean one, to the history if the policy takes past actions."""
        loaded = self._loaded
        if not loaded.past_actions:
            return
        keys = {name: self._contract.keys[name] for name in self._contract.actions}
        values = np.concatenate([loaded.ranges[name]["mean"].ravel() for name in keys])
        if action is not None:
            values[loaded.action_positions] = action.ravel()
        parts = torch.from_numpy(values).split([math.prod(key.shape) for key in keys.values()])
        for (name, key), part in zip(keys.items(), parts, strict=True):
            row = part.reshape(key.shape).to(getattr(torch, key.dtype))
            self.history.add(self.frame, {name: row})


def observe_and_predict(
    loaded: LoadedPolicy,
    rollouts: Sequence[Rollout],
    observations: Sequence[Mapping[str, Array]],
    *,
    always: bool,
    check_chunks: Callable[[dict[int, Array]], None],
) -> None:
    """Give each rollout its checked observation, and a new chunk if one is due or if `always`.

    The rollouts share one batch for each encoder, and one for the policy. `check_chunks` gets the
    new chunks by their rollouts' positions. If it raises, no rollout takes its chunk.
    """
    due = [rollout for rollout in rollouts if always or rollout.frame == rollout.next_call]
    work = [
        (rollout.history, at, raw)
        for rollout, arrays in zip(rollouts, observations, strict=True)
        for at, raw in rollout.observe(arrays, calls=rollout in due)
    ]
    encoded = loaded.encoder.encode([raw for _, _, raw in work])
    for (history, at, _), rows in zip(work, encoded, strict=True):
        history.add(at, rows)
    if due:
        batch = stack([rollout.history.sample(rollout.frame) for rollout in due])
        chunks = dict(zip(due, loaded.policy.act(batch), strict=True))
        check_chunks({at: chunks[each] for at, each in enumerate(rollouts) if each in chunks})
        for rollout, chunk in chunks.items():
            rollout.add_chunk(chunk)
