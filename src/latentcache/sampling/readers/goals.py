"""Rows at drawn offsets, or anywhere in the split."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from latentcache._util.types import Array
from latentcache.sampling import rng
from latentcache.sampling.backend import Backend, SampleIndices
from latentcache.sampling.fields import Goal
from latentcache.sampling.readers.base import FAR, OffsetReader, ValidRange, in_batches
from latentcache.sampling.rng import RngContext
from latentcache.sampling.transform import Columns, FieldTransform

Anywhere = tuple[int, Callable[[Array, RngContext], SampleIndices]]
"""How many frames a random goal may be, and how to find them by number."""


class GoalReader(OffsetReader):
    def __init__(
        self,
        field: Goal,
        values: FieldTransform,
        peers: Sequence[FieldTransform],
        anywhere: Anywhere | None,
        *,
        pad: bool,
        training: bool,
    ) -> None:
        """`peers` are the values of all goals with the same settings, which pick one frame."""
        super().__init__(values, peers, pad=pad)
        self._stride, self._discount, self._anywhere = int(field.stride), field.discount, anywhere
        self._shares, self._is_mix = shares(field), field.mix is not None
        # Unequal mixtures, as for an actor and its critic, must not draw alike.
        self._purpose = f"goal:{settings(field)}" if self._is_mix else "goal"
        self._looks_ahead = bool(self._shares.keys() & {"uniform", "geometric"})
        stages = _stages(field)
        if not training:  # So that evaluations of one run can be compared.
            stages = [(0, stages[-1][1])]
        longest = max(1, int(self._last.max()) // self._stride)
        self._begins = np.array([epoch for epoch, _ in stages])
        self._most = np.array([min(steps or longest, longest) for _, steps in stages])
        self.suffixes += ["_offset", *["_reward", "_mask"] * self._is_mix]

    def reach(self) -> ValidRange | None:
        ahead = self._stride * self._looks_ahead
        return self._reach(ahead, ahead)

    def spoiled(self) -> Iterator[tuple[Array, Array, Array]]:
        if self._looks_ahead:
            further = range(2 * self._stride, self._most.max() * self._stride + 1, self._stride)
            yield from self._spoiled([self._stride])
            yield from self._spoiled(further, pads=False)
        if "current" in self._shares:
            yield from self._spoiled([0])
        if "final" in self._shares:
            episodes, frames = self.values.gaps()
            episodes = episodes[frames == self._last[episodes]]
            yield episodes, np.zeros_like(episodes), np.full_like(episodes, FAR)

    def plan(self, picks: SampleIndices, backend: Backend) -> Columns:
        name, moment = self.values.name, picks.moment
        left = self._last.take(picks.blocks) - picks.frames
        chosen = [self._steps(kind, left, moment) for kind in self._shares]
        kinds = np.zeros(1, int)
        if len(chosen) > 1:
            bounds = np.cumsum(list(self._shares.values()))[:-1] * 2**32
            kinds = np.searchsorted(bounds, moment.draw(self._purpose, 1), side="right")
        steps = np.choose(kinds, chosen) if len(chosen) > 1 else chosen[0]
        wanted, at = steps * self._stride, picks
        if "final" in self._shares:
            wanted = np.where(self._is(kinds, "final"), left.clip(min=0), wanted)
        offsets = self._clamp(picks, wanted)
        extras = {f"{name}_is_pad": offsets != wanted} if self._pad else {}
        if self._is_mix:
            blocks, frames = picks.blocks, picks.frames + offsets
            is_away = offsets > 0  # Padding can put a short column's last row behind the frame.
            if self._anywhere:
                size, find = self._anywhere
                key = rng.keys(self._purpose, moment.seed, moment.epoch)[2]
                other = find(rng.bits(key, moment.positions) % size, moment)
                is_random = self._is(kinds, "random")
                blocks = np.where(is_random, other.blocks, blocks)
                frames = np.where(is_random, other.frames, frames)
                extras = {each: is_pad & ~is_random for each, is_pad in extras.items()}
                is_other = is_random & ((blocks != picks.blocks) | (frames != picks.frames))
                is_away, steps = is_away | is_other, np.where(is_other, -1, steps)
            mask = is_away.astype(np.float32)
            extras |= {f"{name}_reward": 0 - mask, f"{name}_mask": mask}
            at, offsets = SampleIndices(moment, blocks, frames), np.zeros(1, int)
        columns = self.values.plan(at, offsets[None], (), backend)
        return columns | in_batches({f"{name}_offset": steps} | extras, picks, backend)

    def _is(self, kinds: Array, kind: str) -> Array:
        is_kind: Array = np.array([each == kind for each in self._shares])[kinds]
        return is_kind

    def _steps(self, kind: str, left: Array, moment: RngContext) -> Array:
        """`left` counts the frames after the sample's."""
        if kind == "final":
            return np.asarray(-(-left.clip(min=0) // self._stride))
        if kind in ("current", "random"):
            return np.zeros_like(left)
        most = self._most[0]
        if len(self._most) > 1:
            most = self._most[np.searchsorted(self._begins, moment.epochs(), side="right") - 1]
        limit = np.minimum(np.maximum(left // self._stride, 1), most)
        if kind == "uniform":
            return moment.below(limit, self._purpose) + 1
        chance = (moment.draw(self._purpose) + 1) / 2**32
        steps: Array = np.minimum(np.log(chance) // np.log(self._discount) + 1, limit)
        return steps.astype(np.int64)


def shares(field: Goal) -> Mapping[str, float]:
    mix = field.mix if isinstance(field.mix, Mapping) else {"uniform": 1.0}
    return {str(kind): share for kind, share in mix.items()}


def settings(field: Goal) -> str:
    """All that decides which frame a goal is."""
    chosen = [_stages(field), int(field.stride), field.mix, float(field.discount)]
    return json.dumps(chosen, separators=(",", ":"))


def _stages(field: Goal) -> list[tuple[float, int]]:
    """Each stage's first epoch and most steps, with 0 for any number."""
    stages = field.max_steps if isinstance(field.max_steps, Mapping) else {0: field.max_steps}
    return [(float(epoch), int(steps or 0)) for epoch, steps in stages.items()]
