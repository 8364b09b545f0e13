"""The rows that a policy will still need, and its inputs as the sampler would make them."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from latentcache.bundle.contract import Contract, FieldSpec
from latentcache.bundle.run.observations import FrameRows
from latentcache.sampling.stats import Stats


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
