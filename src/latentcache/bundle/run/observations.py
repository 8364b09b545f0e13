"""Checks a robot's observations, and computes the rows that a cache would hold for them."""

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
"""The rows of one frame, by key."""

_RANGE_FACTOR = 10
"""A value is refused if it is this many times larger than any in training.

Degrees given for radians are 57 times too large, while no new pose is 10 times too large.
"""


@dataclass(frozen=True)
class ObservationEncoder:
    """Turns observations and tasks into rows, with the encoders that filled the cache."""

    contract: Contract
    encoders: Mapping[str, LoadedEncoder]
    ranges: Mapping[str, Mapping[str, Array]]
    """Each column's `low`, `mean` and `high` in training."""
    any_size: bool
    any_range: bool

    def validate(
        self, observation: Any, keys: Iterable[str], optional: Collection[str] = ()
    ) -> dict[str, Array]:
        """Check the cameras and columns that `keys` need, and return them by their full names.

        Those in `optional` may be absent. Raises `UsageError` or `NotFoundError` for bad input.
        """
        wanted = {self.contract.keys[key].input: self.contract.root_key(key) for key in keys}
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
        arrays = {}
        for name in wanted.keys() & given.keys():
            value, key = given[name], wanted[name]
            value = value.detach().cpu().numpy() if isinstance(value, Tensor) else value
            arrays[name] = self._as_frame(value, key) if key.encoder else self._as_row(value, key)
        return arrays

    def encode(self, arrays: Mapping[str, Array], keys: Collection[str]) -> FrameRows:
        """Return the row of each key, given the result of `validate`.

        Each encoder runs once for each camera. Its cameras of one size share a batch.
        """
        roots = {(root.encoder, root.input): root for root in map(self.contract.root_key, keys)}
        outputs: dict[tuple[str, str], Outputs] = {}  # The keys are an encoder and a camera.
        for name, loaded in self.encoders.items():
            if cameras := [root for root in roots.values() if root.encoder == name]:
                encoded = loaded.encode_frames([(arrays[c.input][None], c.reads) for c in cameras])
                outputs |= {(name, c.input): out for c, out in zip(cameras, encoded, strict=True)}

        def row(key: KeySpec) -> Tensor:
            if not key.encoder:
                return to_tensor(arrays[key.input])
            if key.parent and (key.encoder, key.input) not in outputs:
                parent_rows = row(self.contract.keys[key.parent])[None].float()
                head = self.encoders[key.encoder].encoder("rows")
                outputs[key.encoder, key.input] = head.encode(parent_rows)
            return outputs[key.encoder, key.input][key.output][0]

        return {key: row(self.contract.keys[key]) for key in keys}

    def encode_task(self, task: object) -> FrameRows:
        """Return the task's rows `[tokens, ...]` for each text key that the policy takes."""
        if not isinstance(task, str):
            raise UsageError(f"The task is a {type(task).__name__}. Give its text.")
        rows = {}
        for field in self.contract.input_fields("text"):
            if (name := field.keys[0]) not in rows:
                key = self.contract.keys[name]
                encoder = self.encoders[str(key.encoder)].text_encoder()
                rows[name] = encoder.encode([task])[key.output]
            if len(rows[name]) > field.shape[0]:
                raise UsageError(
                    f"The task {text.quote(task)} has {len(rows[name])} tokens, and the policy was "
                    f"trained on up to {field.shape[0]}. Shorten it."
                )
        return rows

    def _full_name(self, name: str, wanted: Collection[str]) -> str:
        """Return the dataset's name for a camera or column, which may have been shortened.

        Those that this policy does not use are accepted too, so that one observation serves every
        policy of a comparison set.
        """
        name = name.replace("/", ".")
        if name in self.contract.names:
            return name
        matches = [full for full in self.contract.names if full.endswith(f".{name}")]
        if matches and not any(full in wanted for full in matches):
            return matches[0]
        return text.resolve(name, wanted, "camera or column")

    def _as_frame(self, value: Any, key: KeySpec) -> Array:
        """Check a camera's frame, and return it as an array."""
        frame = np.asarray(value)
        height, width = key.frame_size or (0, 0)
        expected = f"uint8 RGB in 0..255, of shape [{height}, {width}, 3]"
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
            raise UsageError(f"{key.input} is {frame.dtype} {list(frame.shape)}. Give {expected}.")
        if frame.shape[:2] != (height, width):
            can_resize = self.encoders[str(key.encoder)].settings.size
            if not (can_resize and self.any_size):
                alternative = ", or load with any_size=True to resize it as training's were"
                raise UsageError(
                    f"{key.input} is {frame.shape[0]}x{frame.shape[1]}, and was {height}x{width} "
                    f"in training. Give frames of that size{alternative if can_resize else ''}."
                )
        if not self.any_range and frame.max() == 1:
            raise UsageError(
                f"The values of {key.input} are all 0 or 1, as floats become when they are cast. "
                f"Give {expected}, or load with any_range=True."
            )
        return frame

    def _as_row(self, value: Any, key: KeySpec) -> Array:
        """Check a column's value, and return it with the dtype and the shape of the cache's row."""
        try:
            row = np.asarray(value)
        except ValueError:  # The value is ragged. An array of objects is refused below.
            row = np.asarray(None)
        stored = numpy_dtype(key.dtype)
        fits = row.shape == tuple(key.shape) or row.size == 1 == np.prod(key.shape)
        # A column of booleans or integers takes no floats.
        if not (fits and row.dtype.kind in ("biu" if stored.kind in "biu" else "biuf")):
            raise UsageError(
                f"{key.input} is {row.dtype} {list(row.shape)}. Give {key.dtype} {key.shape}."
            )
        finite = np.isfinite(row)
        if not finite.all():
            fields = self.contract.input_fields()
            if any(field.fill is None and key.input in field.keys for field in fields):
                raise UsageError(f"{key.input} holds NaN or infinity. Give finite numbers.")
        trained = self.ranges[key.input]
        low, high = float(np.min(trained["low"])), float(np.max(trained["high"]))
        largest = np.abs(row[finite].astype(float)).max(initial=0)
        if not self.any_range and largest > _RANGE_FACTOR * max(-low, high) > 0:
            raise UsageError(
                f"{key.input} holds a value of size {largest:.4g}, and ranged from {low:.4g} to "
                f"{high:.4g} in training. Check its units, or load with any_range=True."
            )
        return row.astype(stored).reshape(key.shape)
