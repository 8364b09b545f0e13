"""Runs a loaded policy in a robot's control loop, with the history that its inputs need."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentcache._util import text
from latentcache._util.types import Array, Json
from latentcache.bundle.contract import FieldSpec
from latentcache.bundle.policy import PolicyCaller
from latentcache.bundle.run.observations import FrameRows, ObservationEncoder
from latentcache.errors import UsageError

Observation = Mapping[str, Any]


class Runner:
    """Turns a robot's observations into actions, one frame at a time.

    `load_bundle` returns a runner, so you do not construct one yourself. It encodes the camera
    frames, keeps the past frames that the policy needs, and normalises and orders the inputs as in
    training. Call `reset` at the start of each episode, and then `step` for every frame.

    Example:
        runner = lc.load_bundle("ship", trust_code=True)
        print(runner.card["views"], runner.card["step_hz"])
        runner.reset()
        for _ in range(3):
            action = runner.step({"top": np.zeros((96, 96, 3), np.uint8)})
    """

    card: Json
    """A summary of the policy, as read from its `card.yaml`.

    - `views` and `frame_sizes`: the cameras that it takes, and each camera's `[height, width]`.
    - `img_size` and `feature_key`: the size to which the first camera's frames are resized, and
      the name of their features, which is usually the pooling.
    - `obs_horizon` and `stride`: how many frames it sees, and how many source frames apart.
    - `chunk` and `exec_n`: how many actions it predicts, and how many of them are executed.
    - `action_hz` and `step_hz`: actions and calls of `step` per second, or None if unknown.
    - `act_fields` and `proprio_fields`: the columns that it predicts, and the others that it takes.
    - `needs`: which of `"task"` and `"goal"` it must be given.
    """

    def __init__(self, encoder: ObservationEncoder, policy: PolicyCaller, card: Json) -> None:
        self._encoder, self._policy, self.card = encoder, policy, card
        self._contract = contract = policy.contract
        self._period = contract.exec_n * contract.hold
        """The number of source frames from one call of the policy to the next."""
        self._windows = contract.offsets("window")
        self._past_actions = [key for key in contract.actions if key in self._windows]
        """The action columns that the policy also takes as inputs. The runner fills them in."""
        self._observed = [key for key in self._windows if key not in self._past_actions]
        self.reset()

    def __repr__(self) -> str:
        inputs = {self._contract.keys[key].input for key in self._observed}
        return f"<Runner from {text.listing(inputs)} to {text.listing(self._contract.actions)}>"

    def reset(self, *, task: str | None = None, goal: Observation | None = None) -> None:
        """Begin an episode, and forget the previous one's frames, actions, task and goal.

        A policy that takes no task or no goal ignores that argument, so that one control loop can
        serve every policy of a comparison set.

        Args:
            task: The episode's task text. By default there is none, and a policy that needs one
                must get it in its first `step`.
            goal: An observation of the state to reach, in the form that `step` takes. It needs
                only the cameras and columns of the policy's `Goal` fields. The default is as for
                `task`.

        Raises:
            UsageError: If the task is not text or has more tokens than in training, or if `step`
                would refuse a value in the goal.
            NotFoundError: If the goal lacks a camera or a column, or has an unknown name.

        Example:
            runner = lc.load_bundle("ship", trust_code=True)
            runner.reset(task="push the block", goal={"top": np.zeros((96, 96, 3), np.uint8)})
        """
        self._history = InputHistory(self._policy)
        self._frame = 0
        self._task: str | None = None
        self._chunk: Array = np.empty(0)
        self._set_task_and_goal(task, goal)

    def step(
        self, observation: Observation, *, task: str | None = None, goal: Observation | None = None
    ) -> Array:
        """Take the observation of one frame, and return the action to execute.

        Call this at the frame rate of the training data, which is `card["step_hz"]`. The policy
        itself runs only when the `exec_n` actions of its last chunk are used up. Until there are
        enough past frames for its windows, the first frame is repeated. If the input is refused,
        the runner stays at the same frame.

        Args:
            observation: The cameras and columns that the policy reads, by name. A frame is uint8
                RGB `[H, W, 3]` of the dataset's size, before any flip or rotation. A column is in
                the dataset's units. Values may be arrays or tensors, and names may be shortened
                like keys. The dataset's other cameras and columns are ignored. If the policy takes
                past actions, it gets those that `step` returned. Where the robot executed another
                action in the last step, give that under the action column's name.
            task: A new task text, which applies from the policy's next call on. By default the
                task stays as it is.
            goal: A new goal observation, which applies from the policy's next call on. By default
                the goal stays as it is.

        Returns:
            One action as a NumPy array in the dataset's units. It has the shape of a row of the
            target column. Several target columns are joined into one vector.

        Raises:
            UsageError: If a value has the wrong type, shape or range, or if the policy needs a
                task or a goal and has none.
            NotFoundError: If a camera or a column is missing, or a name is not the dataset's.
            BundleError: If the policy raises, or returns NaN, infinity or the wrong shape.

        Example:
            runner = lc.load_bundle("ship", trust_code=True)
            action = runner.step({"top": np.zeros((96, 96, 3), np.uint8)})
            assert action.shape == (2,)
        """
        history, frame = self._history, self._frame
        arrays = self._encoder.validate(observation, self._windows, optional=self._past_actions)
        self._set_task_and_goal(task, goal)
        if not history.text and self._contract.input_fields("text"):
            raise UsageError("This policy needs a task. Give it as `reset(task=...)`.")
        if not history.goal and self._contract.input_fields("goal"):
            raise UsageError("This policy needs a goal. Give it as `reset(goal=...)`.")
        needed = [key for key in self._observed if self._is_needed(key, frame)]
        history.add(frame, self._encoder.encode(arrays, needed))
        if frame == 0:  # No action came before, so the mean action of training is used.
            means = [self._encoder.ranges[key]["mean"].ravel() for key in self._contract.actions]
            self._remember_action(np.concatenate(means))
        if executed := [key for key in self._past_actions if key in arrays]:
            history.add(max(frame - 1, 0), self._encoder.encode(arrays, executed))
        if frame % self._period == 0:
            self._chunk = self._policy.act(history.batch(frame))[0]
        action = np.array(self._chunk[frame % self._period // self._contract.hold])
        self._remember_action(action)
        self._frame += 1
        history.drop_unneeded(self._frame)
        return action

    def _is_needed(self, key: str, frame: int) -> bool:
        """Return whether any call of the policy will read this frame. Others are not encoded."""
        return frame == 0 or any((frame - at) % self._period == 0 for at in self._windows[key])

    def _remember_action(self, action: Array) -> None:
        """Add an action to the history as rows of its columns, if the policy takes past actions."""
        if not self._past_actions:
            return
        keys = {name: self._contract.keys[name] for name in self._contract.actions}
        parts = torch.tensor(action).ravel().split([math.prod(key.shape) for key in keys.values()])
        for (name, key), part in zip(keys.items(), parts, strict=True):
            row = part.reshape(key.shape).to(getattr(torch, key.dtype))
            self._history.add(self._frame, {name: row})

    def _set_task_and_goal(self, task: str | None, goal: Observation | None) -> None:
        if task is not None and task != self._task:
            self._history.text = self._encoder.encode_task(task)
            self._task = task
        if goal is not None and (keys := self._contract.offsets("goal")):
            self._history.goal = self._encoder.encode(self._encoder.validate(goal, keys), keys)


class InputHistory:
    """Keeps the rows that a policy will still need, and batches them as the sampler would."""

    def __init__(self, policy: PolicyCaller) -> None:
        self._fields = policy.contract.input_fields()
        self._stats = policy.stats
        windows = policy.contract.input_fields("window")
        self._earliest_offset = min((min(field.offsets) for field in windows), default=0)
        self.frames: dict[int, FrameRows] = {}
        """The rows of recent frames, by their number in the episode."""
        self.goal: FrameRows = {}
        self.text: FrameRows = {}

    def add(self, frame: int, rows: FrameRows) -> None:
        self.frames.setdefault(frame, {}).update(rows)

    def drop_unneeded(self, frame: int) -> None:
        """Drop the frames that no window reads at `frame` or later."""
        earliest = frame + self._earliest_offset
        self.frames = {at: rows for at, rows in self.frames.items() if at >= earliest}

    def batch(self, frame: int) -> dict[str, Tensor]:
        """Return the policy's inputs at `frame`, as a batch of one sample."""
        return {f.name: self._value(f, frame).reshape(1, *f.shape) for f in self._fields}

    def _value(self, field: FieldSpec, frame: int) -> Tensor:
        """Return one entry of the batch. A window repeats frame 0 where it reaches before it."""
        dtype = getattr(torch, field.dtype)
        if field.kind == "text":
            tokens = self.text[field.keys[0]]
            if field.mask:
                return torch.arange(field.shape[0]) >= len(tokens)
            padding = tokens.new_zeros(field.shape[0] - len(tokens), *tokens.shape[1:])
            return torch.cat([tokens, padding]).to(dtype)
        if field.mask == "pad":
            return torch.tensor(field.offsets) < -frame
        frames = [self.goal]
        if field.kind == "window":
            frames = [self.frames[max(frame + offset, 0)] for offset in field.offsets]
        rows = [frame_rows[key] for frame_rows in frames for key in field.keys]
        values = torch.stack([row.to(rows[0].device) for row in rows]).reshape(field.shape)
        if field.mask == "nan":
            return ~values.isfinite()
        if field.normalized:
            # As in the sampler, types that float32 cannot hold exactly are normalised in float64.
            is_wide = values.dtype.itemsize > 4 or values.dtype in (torch.int32, torch.uint32)
            values = values.double() if is_wide else values.float()
            values = self._stats[field.name].normalize(values)
        values = values.to(dtype)
        if field.fill is not None and values.is_floating_point():
            values = values.nan_to_num(field.fill, field.fill, field.fill)
        return values
