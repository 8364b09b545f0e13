"""Keeps the recent rows of one episode, and turns them into a policy's inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from latentcache.bundle.contract import FieldSpec
from latentcache.bundle.policy import PolicyBatch, PolicyCaller, reference_entry
from latentcache.bundle.run.encoding import FrameRows
from latentcache.sampling.row_builder import common_dtype


class InputHistory:
    """Keeps the rows that a policy will still need, and serves them as the sampler would."""

    def __init__(self, policy: PolicyCaller) -> None:
        self._contract, self._stats = policy.contract, policy.stats
        self._earliest_offset = min(map(min, self._contract.offsets("window").values()), default=0)
        self.frames: dict[int, FrameRows] = {}
        """The rows of recent frames, by their number in the episode."""
        self.goal: FrameRows = {}
        self.task: str | None = None
        self.text: FrameRows = {}
        """The rows of the task, for each text key."""

    def add(self, frame: int, rows: FrameRows) -> None:
        self.frames.setdefault(frame, {}).update(rows)

    def drop_unneeded(self, frame: int) -> None:
        """Drop the frames that no window reads at `frame` or later."""
        earliest = frame + self._earliest_offset
        self.frames = {at: rows for at, rows in self.frames.items() if at >= earliest}

    def sample(self, frame: int) -> dict[str, Any]:
        """Return the entries of a batch for the sample at `frame`, without the batch axis."""
        sample: dict[str, Any] = {"frame": torch.tensor(frame)}
        for field in self._contract.input_fields():
            if field.kind == "task":
                sample[field.name] = self.task
            elif field.kind == "text":
                sample[field.name] = self._text(field)
            elif field.kind in ("window", "goal"):
                sample[field.name] = self._rows(field, frame).reshape(field.shape)
        for key in (key for field in self._contract.target for key in field.reference_keys):
            sample[reference_entry(key)] = self.frames[frame][key].cpu()
        return sample

    def _text(self, field: FieldSpec) -> Tensor:
        tokens = self.text[field.keys[0]]
        if field.mask:
            return torch.arange(field.shape[0]) >= len(tokens)
        padding = tokens.new_zeros(field.shape[0] - len(tokens), *tokens.shape[1:])
        return torch.cat([tokens, padding]).to(getattr(torch, field.dtype))

    def _rows(self, field: FieldSpec, frame: int) -> Tensor:
        """Return a window or a goal. A window repeats frame 0 where it reaches before it."""
        if field.mask == "pad":
            return torch.tensor(field.offsets) < -frame
        values = self._built(field, frame).reshape(field.shape)
        if field.mask == "nan":
            return ~values.isfinite()
        if field.normalized:
            values = self._stats[field.name].normalize(values)
        values = values.to(getattr(torch, field.dtype))
        if field.fill is not None and values.is_floating_point():
            values = values.nan_to_num(field.fill, field.fill, field.fill)
        return values

    def _built(self, field: FieldSpec, frame: int) -> Tensor:
        """Join a field's keys, take its dimensions and subtract its reference."""
        builder, references = self._contract.builder(field), field.reference_keys
        frames = [self.goal]
        if field.kind == "window":
            frames = [self.frames[max(frame + offset, 0)] for offset in field.offsets]
        specs = [self._contract.keys[key] for key in (*field.keys, *references)]
        has_arithmetic = field.normalized or bool(references)
        dtype = getattr(torch, common_dtype({spec.dtype for spec in specs}, has_arithmetic))
        # Columns are on the CPU, and latents on the encoder's device.
        has_column = any(spec.kind == "column" for spec in specs)
        device = "cpu" if has_column else frames[0][field.keys[0]].device

        def stacked(keys: list[str], frames: list[FrameRows]) -> FrameRows:
            return {
                key: torch.stack([rows[key] for rows in frames]).to(device, dtype) for key in keys
            }

        values: Tensor = builder.build(stacked(field.keys, frames))
        if references:
            values = values - builder.origin(stacked(references, [self.frames[frame]]))
        return values


def stack(samples: Sequence[dict[str, Any]]) -> PolicyBatch:
    """Make a batch of results of `InputHistory.sample`."""
    columns = {name: [sample[name] for sample in samples] for name in samples[0]}
    return {
        n: torch.stack(each) if torch.is_tensor(each[0]) else each for n, each in columns.items()
    }
