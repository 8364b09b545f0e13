"""What a policy is given and what it returns, in terms of a robot's cameras and columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from latentcache._util.kinds import Reads, StreamKind
from latentcache._util.types import Json

FieldKind = Literal["window", "goal", "text"]

_GIVEN_ONCE: dict[str, FieldKind] = {"task": "text", "goal": "goal"}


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


def card_of(contract: Contract) -> Json:
    windows, keys = list(contract.feeds("window")), contract.keys
    seeing = [feed for feed in windows if keys[feed.keys[0]].kind == "frames"]
    offsets = (seeing or windows)[0].offsets if windows else [0]
    cameras = [keys[key] for feed in seeing for key in feed.keys]
    columns = (key for feed in windows for key in feed.keys if keys[key].kind == "column")
    while cameras and cameras[0].parent:
        cameras[0] = keys[cameras[0].parent]
    entry = contract.encoders[str(cameras[0].encoder)] if cameras else {}
    recipe = entry.get("recipe", {})
    size = recipe.get("size") or (cameras[0].frame_size if cameras else None)
    return {
        "views": list(dict.fromkeys(camera.input for camera in cameras)),
        "img_size": size[0] if size and size[0] == size[1] else size,
        "frame_sizes": {key.input: key.frame_size for key in keys.values() if key.frame_size},
        "feature_key": recipe.get("pool") or entry.get("folder", "").split("/")[-1] or None,
        "obs_horizon": len(offsets),
        "stride": abs(offsets[-1] - offsets[-2]) if offsets[1:] else contract.hold,
        "chunk": len(contract.target[0].chunk),
        "exec_n": contract.exec_n,
        "action_hz": contract.action_hz,
        "step_hz": contract.step_hz,
        "act_fields": contract.actions,
        "proprio_fields": [key for key in dict.fromkeys(columns) if key not in contract.actions],
        "needs": [what for what, kind in _GIVEN_ONCE.items() if any(contract.feeds(kind))],
    }
