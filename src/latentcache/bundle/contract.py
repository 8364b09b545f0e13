"""What a policy is given and what it returns, in terms of a robot's cameras and columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from latentcache._util.kinds import Reads, StreamKind
from latentcache._util.types import Json

FieldKind = Literal["window", "goal", "text"]


@dataclass(frozen=True, kw_only=True)
class KeySpec:
    """One of the cache's keys."""

    input: str
    """The camera, the column, or "task"."""
    kind: Literal["frames", "texts", "column"]
    dtype: str
    shape: list[int]
    encoder: str | None
    output: str
    """Its name among the encoder's outputs."""
    parent: str | None
    """The key whose rows a head is given."""
    reads: Reads
    frame_size: list[int] | None

    @property
    def canary_input(self) -> tuple[StreamKind, tuple[int, int] | None, Reads]:
        """The arguments that give `Canary` the fixed input of this key's stream."""
        size = (self.frame_size[0], self.frame_size[1]) if self.frame_size else None
        return "texts" if self.kind == "texts" else "frames", size, self.reads


@dataclass(frozen=True, kw_only=True)
class FieldSpec:
    """One of a batch's values."""

    name: str
    kind: FieldKind
    keys: list[str]
    offsets: list[int]
    """Of a window, with its blocks written out."""
    mask: Literal["pad", "nan"] | None
    """It is this mask of its field, and not the values."""
    fill: float | None
    """What is served for NaN and infinity, unless they are refused."""
    normalized: bool
    dtype: str
    shape: list[int]

    @property
    def chunk(self) -> list[int]:
        """Of a target, the offsets of the actions that can be executed."""
        return [offset for offset in self.offsets if offset >= 0]


@dataclass(frozen=True, kw_only=True)
class Contract:
    policy: Json
    """A blueprint."""
    call: str | None
    inputs: list[list[FieldSpec]]
    """The feeds of one input are joined along their last axis, as are those of the target."""
    target: list[FieldSpec]
    output: Literal["normalized", "raw"]
    exec_n: int
    hold: int
    """For how many source frames an action lasts."""
    action_hz: float | None
    input_dtype: str
    """Of the floats that the policy is given."""
    keys: dict[str, KeySpec]
    encoders: dict[str, Json]
    """By name: the cache's `recipe`, a `folder`, and for the user's own a `blueprint`."""
    names: list[str]
    """All the dataset's cameras and columns, used or not."""

    @classmethod
    def from_json(cls, data: Json) -> "Contract":
        typed: Json = {
            "inputs": [[FieldSpec(**feed) for feed in port] for port in data["inputs"]],
            "target": [FieldSpec(**feed) for feed in data["target"]],
            "keys": {name: KeySpec(**key) for name, key in data["keys"].items()},
        }
        return cls(**data | typed)

    def feeds(self, kind: FieldKind) -> Iterator[FieldSpec]:
        return (feed for port in self.inputs for feed in port if feed.kind == kind)

    def offsets(self, kind: FieldKind) -> dict[str, set[int]]:
        """The keys that inputs of this kind take, each with its offsets."""
        found: dict[str, set[int]] = {}
        for feed in self.feeds(kind):
            for key in feed.keys:
                found.setdefault(key, set()).update(feed.offsets)
        return found

    @property
    def actions(self) -> list[str]:
        """The target's columns."""
        return [feed.keys[0] for feed in self.target]

    @property
    def step_hz(self) -> float | None:
        return self.action_hz and round(self.action_hz * self.hold, 2)
