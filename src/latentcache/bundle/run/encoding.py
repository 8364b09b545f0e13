"""Computes the rows that a cache would hold for a robot's observations and tasks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from latentcache._util import text
from latentcache._util.arrays import to_tensor
from latentcache._util.types import Array
from latentcache.bundle.contract import Contract, KeySpec
from latentcache.encoders.base import Outputs
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.errors import UsageError

FrameRows = dict[str, Tensor]
"""The rows of one frame, by key."""


class RawFrame(NamedTuple):
    """One frame's checked cameras and columns, with the keys to compute from them."""

    arrays: Mapping[str, Array]
    keys: Collection[str]


@dataclass(frozen=True)
class ObservationEncoder:
    """Turns observations and tasks into rows, with the encoders that filled the cache."""

    contract: Contract
    encoders: Mapping[str, LoadedEncoder]
    codecs: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)
    """By camera, a function that compresses a frame as training's were, before it is encoded."""

    def encode(self, frames: Sequence[RawFrame]) -> list[FrameRows]:
        """Return the rows of each frame.

        Each encoder runs once for each camera. Its images of one size share a batch.
        """
        keys = self.contract.keys
        roots = {
            (at, root.encoder, root.input): root
            for at, frame in enumerate(frames)
            for root in map(self.contract.root_key, frame.keys)
        }
        images = {(at, camera): frames[at].arrays[camera] for at, _, camera in roots}
        images |= {
            p: self.codecs[p[1]](image) for p, image in images.items() if p[1] in self.codecs
        }
        outputs: dict[tuple[int, str | None, str], Outputs] = {}  # By frame, encoder and camera.
        for name, loaded in self.encoders.items():
            if own := {place: root for place, root in roots.items() if root.encoder == name}:
                inputs = [(images[p[0], c.input][None], c.reads) for p, c in own.items()]
                outputs |= zip(own, loaded.encode_frames(inputs), strict=True)

        def row(at: int, key: KeySpec) -> Tensor:
            if not key.encoder:
                return to_tensor(frames[at].arrays[key.input])
            place = at, key.encoder, key.input
            if key.parent and place not in outputs:
                parent_rows = row(at, keys[key.parent])[None].float()
                outputs[place] = self.encoders[key.encoder].encoder("rows").encode(parent_rows)
            return outputs[place][key.output][0]

        return [{key: row(at, keys[key]) for key in frame.keys} for at, frame in enumerate(frames)]

    def encode_task(self, task: str) -> FrameRows:
        """Return the task's rows `[tokens, ...]` for each text key that the policy takes."""
        rows = {}
        for spec in self.contract.input_fields("text"):
            if (name := spec.keys[0]) not in rows:
                key = self.contract.keys[name]
                encoder = self.encoders[str(key.encoder)].text_encoder()
                rows[name] = encoder.encode([task])[key.output]
            if len(rows[name]) > spec.shape[0]:
                raise UsageError(
                    f"The task {text.quote(task)} has {len(rows[name])} tokens, and the policy was "
                    f"trained on up to {spec.shape[0]}. Shorten it."
                )
        return rows
