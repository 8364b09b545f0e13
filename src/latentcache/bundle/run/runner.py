"""The runner, which a robot's control loop or a vectorised simulator calls for each frame."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from latentcache._util import text
from latentcache._util.types import Array, Json
from latentcache.bundle.run.encoding import RawFrame
from latentcache.bundle.run.observations import Observation, ObservationChecker
from latentcache.bundle.run.preflight.finding import Finding
from latentcache.bundle.run.preflight.guard import Guard
from latentcache.bundle.run.rollout import LoadedPolicy, Rollout, observe_and_predict
from latentcache.errors import NotFoundError, UsageError, require_flag, require_whole

Tasks = str | Sequence[str] | None


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a runner runs its policy. `load_bundle` explains each attribute."""

    any_size: bool = False
    any_range: bool = False
    exec_n: int | None = None
    ensemble: float | None = None
    rename: Mapping[str, str | None] = field(default_factory=dict)
    envs: int | None = None
    match_codec: bool = False
    strict: bool = False
    warn: bool = True
    """Whether a step warns of its findings. They are added to `Runner.findings` in any case."""

    def __post_init__(self) -> None:
        require_flag(match_codec=self.match_codec, strict=self.strict)
        require_whole(1, exec_n=self.exec_n, envs=self.envs)
        m, rename = self.ensemble, self.rename
        is_number = isinstance(m, Real) and not isinstance(m, bool) and math.isfinite(m)
        if not (m is None or is_number):
            raise UsageError(f"ensemble cannot be {m!r}. Give a coefficient, such as ACT's 0.01.")
        is_dict = isinstance(rename, Mapping)
        if not (is_dict and all(isinstance(name, str | None) for name in rename.values())):
            raise UsageError(
                f"rename cannot be {rename!r}. Map the robot's names to the dataset's, as in "
                '{"pixels": "top"}.'
            )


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
            frame = np.random.randint(0, 256, (96, 96, 3), np.uint8)  # A camera gives this.
            action = runner.step({"top": frame})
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
    - `dims`, `goal_dims` and `act_dims`: by column, the dimensions that it takes from a step and
      from a goal, and those that it predicts. These are absent if it uses only whole columns.
    - `lossy`: by camera, the codec that compressed training's frames, such as `"av1"` or `"jpeg"`.
      It is absent if no camera's files were lossy.
    """
    findings: list[Finding]
    """What `step` and `predict` have found so far: the first `Finding` for each input and cause.

    `reset` leaves this list as it is.
    """

    def __init__(self, loaded: LoadedPolicy, options: RunOptions) -> None:
        contract = loaded.contract
        exec_n = options.exec_n or (contract.exec_n if options.ensemble is None else 1)
        contract.target[0].require_executable(exec_n)
        self._loaded = loaded.matching_codecs() if options.match_codec else loaded
        self._envs, self._ensemble = options.envs, options.ensemble
        self._exec_n = int(exec_n)
        self._checker = ObservationChecker(
            contract, loaded.ranges, options.any_size, options.any_range, options.rename
        )
        self._guard = Guard(
            loaded.checks, envs=options.envs, strict=options.strict, warns=options.warn
        )
        self.findings = self._guard.findings
        self.card = loaded.card | {"exec_n": self._exec_n}
        self._rollouts = [self._new_rollout() for _ in range(options.envs or 1)]

    def __repr__(self) -> str:
        contract = self._loaded.contract
        inputs = {contract.keys[key].input for key in self._loaded.observed}
        return f"<Runner from {text.listing(inputs)} to {text.listing(contract.actions)}>"

    def reset(
        self, *, task: Tasks = None, goal: Observation | None = None, envs: ArrayLike | None = None
    ) -> None:
        """Begin an episode, and forget the previous one's frames, actions, task and goal.

        A policy that takes no task or no goal ignores that argument, so that one control loop can
        serve every policy of a comparison set.

        Args:
            task: The episode's task text. By default there is none, and a policy that needs one
                must get it in its first `step`.
            goal: An observation of the state to reach, in the form that `step` takes. It needs
                only the cameras and columns of the policy's `Goal` fields. The default is as for
                `task`.
            envs: For a runner that was loaded with `envs`, which environments to reset: a list of
                their numbers, or a mask such as `terminated | truncated`. The default is all.
                `task` is one text for them all, or a list with a text for each of them. The values
                of `goal` have a first axis with an entry for each of them. If `envs` is a single
                number, the goal has no such axis.

        Raises:
            UsageError: If the task is not text or has more tokens than in training, if `step`
                would refuse a value in the goal, or if `envs` names no environments of this runner.
            NotFoundError: If the goal lacks a camera or a column, or has an unknown name.

        Example:
            runner = lc.load_bundle("ship", trust_code=True)
            runner.reset(task="push the block", goal={"top": np.zeros((96, 96, 3), np.uint8)})
        """
        chosen = self._choose(envs)
        new = [self._new_rollout() for _ in range(chosen.size)]
        for at, rollout in zip(chosen.flat, new, strict=True):
            self._rollouts[at] = rollout
            self._guard.reset(at)
        self._set_task_and_goal(new, task, goal, has_axis=chosen.ndim > 0)

    def step(
        self, observation: Observation, *, task: Tasks = None, goal: Observation | None = None
    ) -> Array:
        """Take the observation of one frame, and return the action to execute.

        Call this at the frame rate of the training data, which is `card["step_hz"]`. The policy
        itself runs only when the `exec_n` actions of its last chunk are used up. Until there are
        enough past frames for its windows, the first frame is repeated. If the input is refused,
        the runner stays at the same frame.

        A runner's first step also runs `preflight`. Every step looks for a blank or frozen camera,
        and for actions far outside training's. Each finding gives one warning.

        Args:
            observation: The cameras and columns that the policy reads, by name. A frame is uint8
                RGB `[H, W, 3]` of the dataset's size, before any flip or rotation. A column is in
                the dataset's units, and has all its dimensions or just those in `card["dims"]`.
                Values may be arrays or tensors, and names may be shortened like keys. The
                dataset's other cameras and columns are ignored. If the policy takes past actions,
                it gets those that `step` returned. Where the robot executed another action in the
                last step, give that under the action column's name. With `envs=N`, each value has
                a first axis of length N.
            task: A new task text, which applies from the policy's next call on. By default the
                task stays as it is. With `envs=N`, it may be a list of N texts.
            goal: A new goal observation, which applies from the policy's next call on. By default
                the goal stays as it is.

        Returns:
            One action as a NumPy array in the dataset's units, with the target's dimensions.
            Several target columns are joined into one vector, and a relative action has had its
            reference added. With `envs=N`, there is a first axis of length N. An action never holds
            NaN or infinity.

        Raises:
            UsageError: If a value has the wrong type, shape or range, if the policy needs a task or
                a goal and has none, or if the runner is strict and has a finding.
            NotFoundError: If a camera or a column is missing, or a name is not the dataset's.
            BundleError: If the policy raises, or returns NaN, infinity or the wrong shape.

        Example:
            runner = lc.load_bundle("ship", trust_code=True)
            frame = np.random.randint(0, 256, (96, 96, 3), np.uint8)  # A camera gives this.
            action = runner.step({"top": frame})
            assert action.shape == (2,)
        """
        self._observe(observation, task, goal, predict=False)
        return self._stack([rollout.advance(rollout.action()) for rollout in self._rollouts])

    def predict(
        self, observation: Observation, *, task: Tasks = None, goal: Observation | None = None
    ) -> Array:
        """Take the observation of one frame, call the policy, and return its whole chunk.

        This counts as one frame, as a `step` does. So if the policy sees past frames or actions,
        pass every frame to one of the two methods. Calls of `step` that follow go on with this
        chunk's second frame, until `exec_n` of its actions are used up.

        Args:
            observation: The cameras and columns that the policy reads, as for `step`.
            task: A new task text, as for `step`.
            goal: A new goal observation, as for `step`.

        Returns:
            The actions `[chunk, ...]` in the dataset's units, beginning with the one for this
            frame. They are the policy's own, also with `ensemble`. With `envs=N`, the shape is
            `[N, chunk, ...]`.

        Raises:
            UsageError: If a value has the wrong type, shape or range, if the policy needs a task or
                a goal and has none, or if the runner is strict and has a finding.
            NotFoundError: If a camera or a column is missing, or a name is not the dataset's.
            BundleError: If the policy raises, or returns NaN, infinity or the wrong shape.

        Example:
            runner = lc.load_bundle("ship", trust_code=True)
            frame = np.random.randint(0, 256, (96, 96, 3), np.uint8)  # A camera gives this.
            chunk = runner.predict({"top": frame})
            assert chunk.shape == (runner.card["chunk"], 2)
        """
        self._observe(observation, task, goal, predict=True)
        for rollout in self._rollouts:
            rollout.advance(rollout.chunk[0])
        return self._stack([rollout.chunk for rollout in self._rollouts])

    def preflight(self, observation: Observation) -> list[Finding]:
        """Compare an observation with training's data, and return its likely mistakes.

        This finds cameras that are BGR, upside down, mirrored, swapped or blank, and columns that
        are outside training's range. It encodes eight or more copies of each frame, calls no
        policy, and changes no state. It warns if the bundle lacks the data for some checks.

        Args:
            observation: The cameras and columns that the policy reads, as for `step`. The cameras
                should show a scene like those of training.

        Returns:
            A `Finding` for each mistake. The list is empty if all is well.

        Raises:
            UsageError: If a value has the wrong type or shape.
            NotFoundError: If a camera or a column is missing, or a name is not the dataset's.

        Example:
            runner = lc.load_bundle("ship", trust_code=True)
            for finding in runner.preflight({"top": np.zeros((96, 96, 3), np.uint8)}):
                print(finding.input, finding.cause, finding.message)
        """
        checker = replace(self._checker, any_range=True)  # What `step` refuses is a finding here.
        return self._guard.preflight(self._check(observation, checker), names_gaps=True)

    def _new_rollout(self) -> Rollout:
        return Rollout(self._loaded, self._exec_n, self._ensemble)

    def _choose(self, envs: ArrayLike | None) -> Array:
        """Return the numbers of the environments to reset, without an axis if that is just one."""
        if self._envs is None:
            if envs is not None:
                raise UsageError("This runner has one environment. Load it with envs=N for more.")
            return np.array(0)
        every = np.arange(self._envs)
        if envs is None:
            return every
        try:
            index = np.asarray(envs.cpu() if isinstance(envs, Tensor) else envs)
            chosen = np.asarray(every[index]) if index.size else every[:0]
            if chosen.ndim > 1:
                raise IndexError
        except (IndexError, ValueError):
            raise UsageError(
                f"envs cannot be {envs!r}. Give numbers below {self._envs}, or a mask of "
                f"{self._envs} booleans."
            ) from None
        return chosen

    def _observe(self, observation: Any, task: Tasks, goal: Any, *, predict: bool) -> None:
        """Check all the input, and only then pass it to the rollouts."""
        frames = self._check(observation, self._checker)
        self._set_task_and_goal(self._rollouts, task, goal, has_axis=self._envs is not None)
        for at, rollout in enumerate(self._rollouts):
            with self._naming_environment(at):
                rollout.require_task_and_goal()
        self._guard.check_observations(frames)
        check = self._guard.check_chunks
        observe_and_predict(
            self._loaded, self._rollouts, frames, always=predict, check_chunks=check
        )

    def _check(self, observation: Any, checker: ObservationChecker) -> list[dict[str, Array]]:
        """Return each environment's checked cameras and columns."""
        each = checker.split(observation, self._envs) if self._envs else [observation]
        frames = []
        for at, own in enumerate(each):
            with self._naming_environment(at):
                frames.append(checker.check(own, self._loaded.windows, "window"))
        return frames

    def _set_task_and_goal(
        self, rollouts: Sequence[Rollout], task: Any, goal: Any, *, has_axis: bool
    ) -> None:
        encoder = self._loaded.encoder
        if task is not None:
            tasks = _one_for_each(task, len(rollouts), has_axis=has_axis)
            pairs = zip((rollout.history for rollout in rollouts), tasks, strict=True)
            changed = [(history, new) for history, new in pairs if new != history.task]
            rows = {new: encoder.encode_task(new) for new in {new for _, new in changed}}
            for history, new in changed:
                history.task, history.text = new, rows[new]
        if goal is not None and (keys := self._loaded.contract.offsets("goal")):
            goals = self._checker.split(goal, len(rollouts)) if has_axis else [goal]
            frames = [RawFrame(self._checker.check(each, keys, "goal"), keys) for each in goals]
            for rollout, goal_rows in zip(rollouts, encoder.encode(frames), strict=True):
                rollout.history.goal = goal_rows

    @contextmanager
    def _naming_environment(self, at: int) -> Iterator[None]:
        """Begin an error about the input with the environment's number, if there are several."""
        try:
            yield
        except (UsageError, NotFoundError) as error:
            if self._envs is None:
                raise
            raise type(error)(f"Environment {at}: {error}") from None

    def _stack(self, results: list[Array]) -> Array:
        """Return a new array, so that the caller may change it."""
        return np.array(results[0] if self._envs is None else results)


def _one_for_each(task: Any, count: int, *, has_axis: bool) -> list[str]:
    """Return the task of each of `count` environments."""
    if isinstance(task, str):
        return [task] * count
    if not has_axis:
        raise UsageError(f"The task is a {type(task).__name__}. Give its text.")
    tasks = list(task) if isinstance(task, Sequence | np.ndarray) else [task]
    if len(tasks) != count or not all(isinstance(each, str) for each in tasks):
        raise UsageError(f"task cannot be {task!r}. Give one text, or a list of {count}.")
    return [str(each) for each in tasks]
