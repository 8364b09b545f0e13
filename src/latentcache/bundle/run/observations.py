"""From a robot's observations to the rows that a cache would hold for them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from latentcache._util import text
from latentcache._util.arrays import to_tensor
from latentcache._util.types import Array
from latentcache.bundle.contract import Contract, KeySpec
from latentcache.encoders.base import Outputs
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.errors import NotFoundError, UsageError
from latentcache.store.tensorfile import numpy_dtype

FrameRows = dict[str, Tensor]
"""By key, for one frame."""

_FAR = 10
"""Degrees in place of radians are 57 times too large, and no new pose is 10."""


@dataclass(frozen=True, kw_only=True)
class ObservationEncoder:
    contract: Contract
    encoders: Mapping[str, LoadedEncoder]
    ranges: Mapping[str, Mapping[str, Array]]
    """Each column's `low`, `mean` and `high` in training."""
    any_size: bool
    any_range: bool

    def accept(
        self, observation: Any, keys: Iterable[str], optional: Collection[str] = ()
    ) -> dict[str, Array]:
        """Check what these keys need of an observation. Returns it by the dataset's names."""
        wanted = {self.contract.keys[key].input: self._root(key) for key in keys}
        needed = text.listing(wanted.keys() - optional)
        if not isinstance(observation, Mapping):
            raise UsageError(f"This is a {type(observation).__name__}. Give a dict of: {needed}.")
        given = {self._full_name(str(name), wanted): observation[name] for name in observation}
        if len(given) < len(observation):
            raise UsageError(f"Two of {text.listing(observation)} mean the same. Give one.")
        if lacking := wanted.keys() - given.keys() - {*optional}:
            raise NotFoundError(
                f"The observation lacks {text.listing(lacking)}. The policy needs: {needed}."
            )
        accepted = {}
        for name in wanted.keys() & given.keys():
            value, key = given[name], wanted[name]
            value = value.detach().cpu().numpy() if isinstance(value, Tensor) else value
            accepted[name] = (self._frame if key.encoder else self._column)(value, key)
        return accepted

    def encode(self, accepted: Mapping[str, Array], keys: Collection[str]) -> FrameRows:
        """The cameras of one encoder and size are one batch."""
        roots = {(root.encoder, root.input): root for root in map(self._root, keys)}.values()
        done: dict[tuple[str, str], Outputs] = {}
        for name, loaded in self.encoders.items():
            if cameras := [root for root in roots if root.encoder == name]:
                outputs = loaded.encode_frames(
                    [(accepted[c.input][None], c.reads) for c in cameras]
                )
                done |= {(name, c.input): own for c, own in zip(cameras, outputs, strict=True)}

        def row(key: KeySpec) -> Tensor:
            if not key.encoder:
                return to_tensor(accepted[key.input])
            if key.parent and (key.encoder, key.input) not in done:
                parent = row(self.contract.keys[key.parent])[None].float()
                done[key.encoder, key.input] = (
                    self.encoders[key.encoder].encoder("rows").encode(parent)
                )
            return done[key.encoder, key.input][key.output][0]

        return {key: row(self.contract.keys[key]) for key in keys}

    def read(self, task: object) -> FrameRows:
        if not isinstance(task, str):
            raise UsageError(f"The task is a {type(task).__name__}. Give its text.")
        rows = {}
        for feed in self.contract.feeds("text"):
            if (name := feed.keys[0]) not in rows:
                key = self.contract.keys[name]
                rows[name] = (
                    self.encoders[str(key.encoder)].text_encoder().encode([task])[key.output]
                )
            if len(rows[name]) > feed.shape[0]:
                raise UsageError(
                    f"The task {text.quote(task)} has {len(rows[name])} tokens, and the policy was "
                    f"trained on up to {feed.shape[0]}. Shorten it."
                )
        return rows

    def _root(self, name: str) -> KeySpec:
        key = self.contract.keys[name]
        return self._root(key.parent) if key.parent else key

    def _full_name(self, name: str, wanted: Collection[str]) -> str:
        """The dataset's other cameras and columns pass, so that one dict serves a whole set."""
        name = name.replace("/", ".")
        if name in self.contract.names:
            return name
        own, other = (
            [n for n in ns if n.endswith(f".{name}")] for ns in (wanted, self.contract.names)
        )
        return other[0] if other and not own else text.resolve(name, wanted, "camera or column")

    def _frame(self, value: Any, key: KeySpec) -> Array:
        frame, (height, width) = np.asarray(value), key.frame_size or (0, 0)
        expected = f"uint8 RGB in 0..255, of shape [{height}, {width}, 3]"
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
            raise UsageError(f"{key.input} is {frame.dtype} {list(frame.shape)}. Give {expected}.")
        if frame.shape[:2] != (height, width):
            is_resized = self.encoders[str(key.encoder)].settings.size
            if not (is_resized and self.any_size):
                other = ", or load with any_size=True to resize it as training's were"
                raise UsageError(
                    f"{key.input} is {frame.shape[0]}x{frame.shape[1]}, and was {height}x{width} "
                    f"in training. Give frames of that size{other if is_resized else ''}."
                )
        if not self.any_range and frame.max() == 1:
            raise UsageError(
                f"The values of {key.input} are all 0 or 1, as floats become when they are cast. "
                f"Give {expected}, or load with any_range=True."
            )
        return frame

    def _column(self, value: Any, key: KeySpec) -> Array:
        try:
            row = np.asarray(value)
        except ValueError:
            row = np.asarray(None)
        stored = numpy_dtype(key.dtype)
        fits = row.shape == tuple(key.shape) or row.size == 1 == np.prod(key.shape)
        if not (fits and row.dtype.kind in ("biu" if stored.kind in "biu" else "biuf")):
            raise UsageError(
                f"{key.input} is {row.dtype} {list(row.shape)}. Give {key.dtype} {key.shape}."
            )
        finite, feeds = np.isfinite(row), (f for port in self.contract.inputs for f in port)
        if not finite.all() and any(f.fill is None and key.input in f.keys for f in feeds):
            raise UsageError(f"{key.input} holds NaN or infinity. Give finite numbers.")
        low, high = (
            float(end(self.ranges[key.input][n])) for end, n in ((np.min, "low"), (np.max, "high"))
        )
        largest, usual = np.abs(row[finite].astype(float)).max(initial=0), max(-low, high)
        if not self.any_range and largest > _FAR * usual > 0:
            raise UsageError(
                f"{key.input} holds a value of size {largest:.4g}, and ranged from {low:.4g} to "
                f"{high:.4g} in training. Check its units, or load with any_range=True."
            )
        return row.astype(stored).reshape(key.shape)
