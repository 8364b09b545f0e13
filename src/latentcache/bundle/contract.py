"""The contract: what a policy takes and returns, in terms of a robot's cameras and columns.

A `Contract` is stored as `contract.json`. The attribute names of the classes here are that file's
keys, so they cannot change. A key that this release does not know is ignored, so an optional entry
can be added without a new format number. An entry that older releases must not ignore needs one.
"""

import dataclasses
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar

from latentcache._util import text
from latentcache._util.kinds import Reads, StreamKind
from latentcache._util.types import Json
from latentcache.errors import UsageError
from latentcache.sampling.row_builder import RowBuilder

FieldKind = Literal["window", "goal", "text", "task", "dataset"]
_Spec = TypeVar("_Spec")

_FORMAT_1_KINDS = ("window", "goal", "text")
_FORMAT_2_ENTRIES = ("builder", "value")
"""The entries of a field that format 1 lacks. They are left out of the file while they are None."""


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
    builder: RowBuilder | None = None
    """How a row is made of the keys' rows, unless it is just those rows one after another."""
    value: int | None = None
    """For the kind "dataset", the position in the mixture of the dataset that is shipped."""

    @classmethod
    def from_json(cls, data: Json) -> "FieldSpec":
        return _from_json(cls, data, builder=_builder_from_json(data.get("builder")))

    def to_json(self) -> Json:
        return {
            k: v for k, v in asdict(self).items() if v is not None or k not in _FORMAT_2_ENTRIES
        }

    @property
    def reference_keys(self) -> list[str]:
        """The keys that the field is relative to. They are read at the sample's own frame."""
        return self.builder.reference.keys if self.builder and self.builder.reference else []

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
        return _from_json(
            cls,
            data,
            inputs=[[FieldSpec.from_json(field) for field in group] for group in data["inputs"]],
            target=[FieldSpec.from_json(field) for field in data["target"]],
            keys={name: _from_json(KeySpec, key) for name, key in data["keys"].items()},
        )

    def to_json(self) -> Json:
        return asdict(self) | {
            "inputs": [[field.to_json() for field in group] for group in self.inputs],
            "target": [field.to_json() for field in self.target],
        }

    @property
    def format(self) -> int:
        """The lowest format that can hold this contract, so that most releases can load it."""
        fields = *self.input_fields(), *self.target
        has_new_field = any(field.builder or field.kind not in _FORMAT_1_KINDS for field in fields)
        return (
            2 if has_new_field or any("rebuilt" in each for each in self.encoders.values()) else 1
        )

    def input_fields(self, kind: FieldKind | None = None) -> list[FieldSpec]:
        """Return the fields that the policy takes: all of them, or those of one kind."""
        return [field for group in self.inputs for field in group if kind in (None, field.kind)]

    def offsets(self, kind: FieldKind) -> dict[str, set[int]]:
        """Return the keys that are read for fields of one kind, each with its offsets.

        Those of "window" include the keys that any input or the target is relative to.
        """
        found: dict[str, set[int]] = {}
        for field in self.input_fields(kind):
            for key in field.keys:
                found.setdefault(key, set()).update(field.offsets)
        for field in (*self.input_fields(), *self.target) if kind == "window" else ():
            for key in field.reference_keys:
                found.setdefault(key, set()).add(0)
        return found

    def builder(self, field: FieldSpec) -> RowBuilder:
        """Return what makes the rows of a window or a goal."""
        return field.builder or self._plain_builders[field.name]

    @cached_property
    def _plain_builders(self) -> dict[str, RowBuilder]:
        return {
            field.name: RowBuilder(
                keys=field.keys,
                shapes=[self.keys[key].shape for key in field.keys],
                join="views" if len(field.keys) > 1 else None,
            )
            for field in (*self.input_fields(), *self.target)
        }

    def root_key(self, name: str) -> KeySpec:
        """Return the key's own spec or, for a head's key, that of its first ancestor."""
        key = self.keys[name]
        return self.root_key(key.parent) if key.parent else key

    @property
    def actions(self) -> list[str]:
        """The columns that the policy predicts."""
        return list(dict.fromkeys(key for field in self.target for key in field.keys))

    @property
    def takes_task(self) -> bool:
        return bool(self.input_fields("text") or self.input_fields("task"))


def _builder_from_json(data: Json | None) -> RowBuilder | None:
    if data is None:
        return None
    return _from_json(RowBuilder, data, reference=_builder_from_json(data["reference"]))


def _from_json(kind: type[_Spec], data: Json, **typed: Any) -> _Spec:
    """Make a dataclass from the entries that it knows. `typed` has those that are not plain."""
    known = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: data[name] for name in data.keys() & known} | typed)
