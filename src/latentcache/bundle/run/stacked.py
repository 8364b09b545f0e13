"""A runner that can be given the past frames together with the present one."""

from functools import cached_property

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.bundle.run.encoding import RawFrame
from latentcache.bundle.run.observations import Observation
from latentcache.bundle.run.runner import Runner
from latentcache.errors import UsageError


class StackedRunner(Runner):
    """In a *stacked history*, each value has a first axis with an entry for each of `offsets`."""

    @cached_property
    def offsets(self) -> list[int]:
        """The frames that the policy reads, relative to the present one, in ascending order."""
        return sorted({0}.union(*self._loaded.windows.values()))

    def is_stacked(self, observation: Observation) -> bool:
        """Return whether an observation has the extra axis. Its shapes are checked later."""
        arrays = [value for value in observation.values() if isinstance(value, np.ndarray)]
        keys = [self._loaded.contract.keys[key] for key in self._loaded.observed]
        axes = max((3 if key.encoder else len(key.shape) for key in keys), default=3)
        return any(array.ndim > max(axes, 1) for array in arrays)

    def predict_stacked(
        self, history: Observation, *, task: str | None, goal: Observation | None
    ) -> Array:
        """Return the chunk for a stacked history. Earlier frames count for nothing."""
        loaded, offsets = self._loaded, self.offsets
        try:
            *past, present = self._checker.split(history, len(offsets))
        except UsageError as error:
            found = str(error).partition(" Give ")[0]
            raise UsageError(
                f"{found} A stacked history has a first axis of {len(offsets)}, for the frames at "
                f"the offsets {offsets}."
            ) from None
        frames = []
        for offset, observation in zip(offsets, past, strict=False):
            keys = [key for key, read in loaded.windows.items() if offset in read]
            arrays = self._checker.check(observation, keys, "window")
            if lacking := {*keys} & {*loaded.past_actions} - arrays.keys():
                raise UsageError(
                    f"The policy reads past actions. Add {text.listing(lacking)} to the history."
                )
            frames.append(RawFrame(arrays, keys))
        [old], new = self._rollouts, self._new_rollout()
        new.history.task, new.history.text = old.history.task, old.history.text
        new.history.goal = old.history.goal
        new.frame = new.next_call = -offsets[0]
        for offset, rows in zip(offsets, loaded.encoder.encode(frames), strict=False):
            new.history.add(new.frame + offset, rows)
        self._rollouts = [new]
        # The present frame has no action yet, so any that was sent for it is left out.
        arrays = self._checker.check(present, loaded.observed, "window")
        return self.predict(arrays, task=task, goal=goal)
