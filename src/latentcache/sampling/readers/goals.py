"""Read a `Goal`: the row of a randomly drawn frame. docs/format.md defines the draws."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from latentcache._util.types import Array
from latentcache.errors import UsageError
from latentcache.sampling import rng
from latentcache.sampling.backend import Backend, BatchEntries, SampleIndices
from latentcache.sampling.fields import Goal, Window
from latentcache.sampling.index import FrameIndex
from latentcache.sampling.readers import base
from latentcache.sampling.readers.windows import WindowReader
from latentcache.sampling.transform import FieldTransform

Peers = list[FieldTransform]
"""The transforms of all the goals that have the same settings, and so must pick the same frame."""


class GoalReader(base.OffsetReader):
    """Draws a kind of goal and a number of steps for each sample, and reads that frame."""

    def __init__(
        self, field: Goal, transform: FieldTransform, peers: Peers, *, pad: bool, training: bool
    ) -> None:
        super().__init__(field, transform, peers, pad)
        self._stride, self._discount = int(field.stride), field.discount
        self._is_mix = field.mix is not None
        self._fractions = field.mix if isinstance(field.mix, Mapping) else {"uniform": 1.0}
        # Different mixtures, such as an actor's and a critic's, must draw independently.
        self._purpose = f"goal:{goal_settings(field)}" if self._is_mix else "goal"
        self._looks_ahead = "uniform" in self._fractions or "geometric" in self._fractions
        self._random_frames = self._index_frames(peers) if "random" in self._fractions else None
        stages = _stages(field)
        if not training:  # Use the last stage, so that the evaluations of a run can be compared.
            stages = [(0, stages[-1][1])]
        longest = max(1, int(self._last.max()) // self._stride)
        self._stage_epochs = np.array([epoch for epoch, _ in stages])
        self._max_steps = np.array([min(steps or longest, longest) for _, steps in stages])
        self.suffixes += ["_offset", "_reward", "_mask"] if self._is_mix else ["_offset"]

    def joined(self, others: Sequence[Self], transform: FieldTransform) -> Self:
        joined = super().joined(others, transform)
        joined._max_steps = np.max([reader._max_steps for reader in (self, *others)], axis=0)
        return joined

    def valid_range(self) -> base.ValidRange | None:
        nearest = self._stride if self._looks_ahead else 0
        return self._range_for(nearest, nearest)

    def nan_ranges(self) -> Iterator[base.FrameRanges]:
        yield from self._reference_nan_ranges()
        if self._looks_ahead:
            # Only the first step can pass the episode's end. Further steps are drawn if they fit.
            farthest = self._max_steps.max() * self._stride
            further = range(2 * self._stride, farthest + 1, self._stride)
            yield from self._nan_ranges_at([self._stride])
            yield from self._nan_ranges_at(further, may_pad=False)
        if "current" in self._fractions:
            yield from self._nan_ranges_at([0])
        if "final" in self._fractions:  # A bad last row rules out its whole episode.
            episodes, frames = self.transform.nonfinite_rows()
            episodes = episodes[frames == self._last[episodes]]
            yield episodes, np.zeros_like(episodes), np.full_like(episodes, base.UNBOUNDED)

    def plan(self, indices: SampleIndices, backend: Backend) -> BatchEntries:
        name, context = self.transform.name, indices.context
        frames_left = self._last.take(indices.blocks) - indices.frames
        steps_by_kind = [self._draw_steps(kind, frames_left, context) for kind in self._fractions]
        if len(steps_by_kind) > 1:
            bounds = np.cumsum(list(self._fractions.values()))[:-1] * 2**32
            kinds = np.searchsorted(bounds, context.draw(self._purpose, 1), side="right")
            steps = np.choose(kinds, steps_by_kind)
        else:
            kinds, steps = np.zeros(1, int), steps_by_kind[0]
        wanted = steps * self._stride
        if "final" in self._fractions:
            wanted = np.where(self._is_kind(kinds, "final"), frames_left.clip(min=0), wanted)
        start, offsets = indices, self._clamp(indices, wanted)
        extras = {f"{name}_is_pad": offsets != wanted} if self._pad else {}
        if self._is_mix:
            episodes, frames = indices.blocks, indices.frames + offsets
            # Padding makes an offset negative if a column ends before the sample's frame. That
            # counts as having reached the goal.
            is_away = offsets > 0
            if self._random_frames:
                key = rng.keys(self._purpose, context.seed, context.epoch)[2]
                numbers = rng.bits(key, context.positions) % self._random_frames.size
                drawn = self._random_frames.find(numbers, context)
                is_random = self._is_kind(kinds, "random")
                episodes = np.where(is_random, drawn.blocks, episodes)
                frames = np.where(is_random, drawn.frames, frames)
                extras = {entry: is_pad & ~is_random for entry, is_pad in extras.items()}
                is_other = is_random & ((episodes != indices.blocks) | (frames != indices.frames))
                is_away = is_away | is_other
                steps = np.where(is_other, -1, steps)
            mask = is_away.astype(np.float32)
            extras |= {f"{name}_reward": 0 - mask, f"{name}_mask": mask}  # `-mask` would give -0.0.
            # The goal may be in another episode, so address it directly, at an offset of 0.
            start, offsets = SampleIndices(context, episodes, frames), np.zeros(1, int)
        entries = self.transform.plan(
            start, offsets[None], (), backend, None, self._own_frame(indices)
        )
        return entries | base.as_entries({f"{name}_offset": steps} | extras, indices, backend)

    def _index_frames(self, peers: Peers) -> FrameIndex:
        """Number the frames that a random goal can be: those with a usable row in every peer."""
        store, name = self.transform.stores[0], self.transform.name
        readers = [WindowReader(Window(""), peer, pad=False) for peer in peers]
        frames = FrameIndex(store.blocks, store.stored.snapshot.lengths, readers)
        if not frames.size:
            raise UsageError(f"Every row of {name!r} holds NaN or infinity. Name another key.")
        return frames

    def _is_kind(self, kinds: Array, kind: str) -> Array:
        """Return which samples have this kind of goal. `kinds` are indices into the mixture."""
        return np.array([each == kind for each in self._fractions]).take(kinds)

    def _draw_steps(self, kind: str, frames_left: Array, context: rng.RngContext) -> Array:
        """Return the number of steps to each sample's goal, if all of them were of this kind."""
        if kind == "final":  # The number of steps is rounded up.
            return np.asarray(-(-frames_left.clip(min=0) // self._stride))
        if kind in ("current", "random"):
            return np.zeros_like(frames_left)
        max_steps = self._max_steps[0]
        if len(self._max_steps) > 1:
            stage = np.searchsorted(self._stage_epochs, context.elapsed_epochs(), side="right") - 1
            max_steps = self._max_steps[stage]
        limit = np.minimum(np.maximum(frames_left // self._stride, 1), max_steps)
        if kind == "uniform":
            return context.below(limit, self._purpose) + 1
        uniform = (context.draw(self._purpose) + 1) / 2**32
        steps: Array = np.minimum(np.log(uniform) // np.log(self._discount) + 1, limit)
        return steps.astype(np.int64)


def goal_settings(field: Goal) -> str:
    """Return all that decides which frame a goal is. This text seeds a mixture's random draws."""
    settings = [_stages(field), int(field.stride), field.mix, float(field.discount)]
    return json.dumps(settings, separators=(",", ":"))


def _stages(field: Goal) -> list[tuple[float, int]]:
    """Return the first epoch and the `max_steps` of each stage, with 0 for no limit."""
    stages = field.max_steps if isinstance(field.max_steps, Mapping) else {0: field.max_steps}
    return [(float(epoch), int(steps or 0)) for epoch, steps in stages.items()]
