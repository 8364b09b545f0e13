"""The contract: what a policy takes and returns, in terms of a robot's cameras and columns.

A `Contract` is stored as `contract.json`. The attribute names of the classes here are that file's
keys, so they cannot change.
"""

from dataclasses import dataclass
from typing import Literal

from latentcache._util import text
from latentcache._util.kinds import Reads, StreamKind
from latentcache._util.types import Json
from latentcache.errors import UsageError

FieldKind = Literal["window", "goal", "text"]

_RESET_ARGUMENTS: dict[str, FieldKind] = {"task": "text", "goal": "goal"}
"""The arguments of `Runner.reset`, each with the kind of field that needs it."""


@dataclass(frozen=True, kw_only=True)
class KeySpec:
    """How to compute one of the cache's keys from what the robot observes."""

    input: str
    """The name of the camera or the column, or "task"."""
    kind: Literal["frames", "texts", "column"]
    dtype: str
    shape: list[int]
    """The shape of one row."""
    encoder: str | None
    """The encoder's name, or None for a column."""
    output: str
    """Which of the encoder's outputs this key holds."""
    parent: str | None
    """If the encoder is a head, the key whose rows it takes."""
    reads: Reads
    """How the encoder reads this input, such as the size to which this one camera is resized."""
    frame_size: list[int] | None
    """The camera's `[height, width]` in the dataset."""

    @property
    def canary_input(self) -> tuple[StreamKind, tuple[int, int] | None, Reads]:
        """The arguments with which `Canary` makes the fixed input of this key's stream."""
        size = (self.frame_size[0], self.frame_size[1]) if self.frame_size else None
        return "texts" if self.kind == "texts" else "frames", size, self.reads


@dataclass(frozen=True, kw_only=True)
class FieldSpec:
    """How to compute one entry of a training batch: a field's values, or one of its masks."""

    name: str
    """The entry's name in the batch, such as "context" or "context_is_pad"."""
    kind: FieldKind
    keys: list[str]
    """The keys that the field reads."""
    offsets: list[int]
    """The offset of every frame that a window reads, those within blocks too. Otherwise `[0]`."""
    mask: Literal["pad", "nan"] | None
    """Which mask of the field this is, or None for the field's values."""
    fill: float | None
    """The value that replaces NaN and infinity, or None if they are refused."""
    normalized: bool
    dtype: str
    shape: list[int]
    """The shape for one sample, without the batch axis."""

    @property
    def chunk(self) -> list[int]:
        """For a target, the offsets of the actions that can be executed."""
        return [offset for offset in self.offsets if offset >= 0]

    def require_executable(self, exec_n: int) -> None:
        """Raise unless this target's chunk has at least `exec_n` actions."""
        if exec_n > len(self.chunk):
            actions = text.count(len(self.chunk), "action")
            raise UsageError(f"exec_n is {exec_n}, and a chunk has {actions}. Give up to that.")


@dataclass(frozen=True, kw_only=True)
class Contract:
    """Everything but the weights and statistics that is needed to build a policy and run it."""

    policy: Json
    """The `FactoryCall` that builds the policy, as a dict."""
    call: str | None
    """The `module:name` of the user's function that calls the policy, if there is one."""
    inputs: list[list[FieldSpec]]
    """For each argument of the policy, the fields that are joined along their last axis."""
    target: list[FieldSpec]
    """The fields that the policy predicts, joined in the same way."""
    output: Literal["normalized", "raw"]
    """Whether the policy returns normalised actions, or actions in the dataset's units."""
    exec_n: int
    """How many actions of a chunk are executed before the policy is called again."""
    hold: int
    """The number of source frames for which one action lasts."""
    action_hz: float | None
    """Actions per second, if that is known."""
    input_dtype: str
    """The type to which the policy's floating-point inputs are cast."""
    keys: dict[str, KeySpec]
    """Every key that a field reads. The key that a head takes comes before the head's own."""
    encoders: dict[str, Json]
    """For each encoder's name, the entry that `store_encoder` returned."""
    names: list[str]
    """All of the dataset's cameras and columns, whether the policy uses them or not."""

    @classmethod
    def from_json(cls, data: Json) -> "Contract":
        typed: Json = {
            "inputs": [[FieldSpec(**field) for field in group] for group in data["inputs"]],
            "target": [FieldSpec(**field) for field in data["target"]],
            "keys": {name: KeySpec(**key) for name, key in data["keys"].items()},
        }
        return cls(**data | typed)

    def input_fields(self, kind: FieldKind | None = None) -> list[FieldSpec]:
        """Return the fields that the policy takes: all of them, or those of one kind."""
        return [field for group in self.inputs for field in group if kind in (None, field.kind)]

    def offsets(self, kind: FieldKind) -> dict[str, set[int]]:
        """Return the keys that the input fields of one kind read, each with its offsets."""
        found: dict[str, set[int]] = {}
        for field in self.input_fields(kind):
            for key in field.keys:
                found.setdefault(key, set()).update(field.offsets)
        return found

    def root_key(self, name: str) -> KeySpec:
        """Return the key's own spec or, for a head's key, that of its first ancestor."""
        key = self.keys[name]
        return self.root_key(key.parent) if key.parent else key

    @property
    def actions(self) -> list[str]:
        """The columns that the policy predicts."""
        return [field.keys[0] for field in self.target]

    def card(self) -> Json:
        """Return the summary in `card.yaml`, which people and a robot's launcher read."""
        windows, keys = self.input_fields("window"), self.keys
        visual = [field for field in windows if keys[field.keys[0]].kind == "frames"]
        offsets = (visual or windows)[0].offsets if windows else [0]
        cameras = [self.root_key(key) for field in visual for key in field.keys]
        columns = (key for field in windows for key in field.keys if keys[key].kind == "column")
        # The card has room for one image size and one kind of feature: those of the first camera.
        encoder = self.encoders[str(cameras[0].encoder)] if cameras else {}
        recipe = encoder.get("recipe", {})
        size = recipe.get("size") or (cameras[0].frame_size if cameras else None)
        return {
            "views": list(dict.fromkeys(camera.input for camera in cameras)),
            "img_size": size[0] if size and size[0] == size[1] else size,
            "frame_sizes": {key.input: key.frame_size for key in keys.values() if key.frame_size},
            "feature_key": recipe.get("pool") or encoder.get("folder", "").split("/")[-1] or None,
            "obs_horizon": len(offsets),
            "stride": abs(offsets[-1] - offsets[-2]) if len(offsets) > 1 else self.hold,
            "chunk": len(self.target[0].chunk),
            "exec_n": self.exec_n,
            "action_hz": self.action_hz,
            "step_hz": self.action_hz and round(self.action_hz * self.hold, 2),
            "act_fields": self.actions,
            "proprio_fields": [key for key in dict.fromkeys(columns) if key not in self.actions],
            "needs": [name for name, kind in _RESET_ARGUMENTS.items() if self.input_fields(kind)],
        }
