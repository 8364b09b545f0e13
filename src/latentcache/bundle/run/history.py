"""Keeps the recent rows of one episode, and turns them into a policy's inputs."""

import torch
from torch import Tensor

from latentcache.bundle.contract import FieldSpec
from latentcache.bundle.policy import PolicyCaller
from latentcache.bundle.run.encoding import FrameRows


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
