"""Works out from a policy's training samples what it takes, and checks that a robot has that."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array, Json
from latentcache.bundle.contract import FieldKind, FieldSpec, KeySpec
from latentcache.bundle.policy import reference_entry
from latentcache.bundle.save.runnable import require_runnable
from latentcache.cache import Cache
from latentcache.errors import UsageError
from latentcache.sampling.compute_stats import compute_range, compute_stats
from latentcache.sampling.fields import Goal, RowField, Task, Text, Window
from latentcache.sampling.samples import Samples
from latentcache.store.snapshot import Snapshot

InputGroup = str | Sequence[str]
"""The name of a field, or the names of several that are joined along their last axis."""

_KINDS: dict[type, FieldKind] = {Window: "window", Goal: "goal", Text: "text", Task: "task"}
_DATASET = "dataset"
"""The entry of a mixture's batch that says which dataset a sample is from."""
_MOST_EPISODES_TIMED = 100


@dataclass
class TrainingData:
    """The data that a policy was trained on. `inputs`, `target` and `keys` go into its contract."""

    samples: Samples
    """The policy's fields over the training episodes, without augmentation or sampling noise."""
    inputs: list[list[FieldSpec]]
    target: list[FieldSpec]
    keys: dict[str, KeySpec]
    held_out: Array | None
    """The positions in the cache of the episodes to score the policy on, if there are any."""
    ranges: Mapping[str, tuple[Array, Array]] | None = None
    """Each column's lowest and highest value, for a cache that lacks the training episodes."""

    def __post_init__(self) -> None:
        self.snapshot = self.samples._query.spec.snapshot
        self.episodes = self.samples._query.episodes
        """The positions in the cache of the training episodes."""
        self.stats = dict(self.samples.stats)
        """The statistics that the bundle gets, by field."""

    def samples_of(self, episodes: Array, *, for_replay: bool = False) -> Samples:
        """Return the same fields for other episodes, normalised with training's statistics.

        Only goals are still random. With `for_replay`, each goal is the episode's last frame.
        """
        fields = dict(self.samples.fields)
        for name, field in fields.items():
            if for_replay and isinstance(field, Goal):
                fields[name] = replace(field, mix="final", max_steps=None, stride=1, discount=0.5)
        return _derive(self.samples, episodes=episodes, fields=fields)

    def provenance(self) -> Json:
        """Return the entry of `provenance.json` that says which cache and episodes were used."""
        numbers = self.snapshot.numbers[self.episodes].tolist()
        cache = {"name": self.snapshot.folder.path.name, "version": self.snapshot.manifest.version}
        lineages = {name: self.snapshot.stored_key(name).stream.lineage for name in self.keys}
        return {"cache": cache | {"episodes": text.spans(numbers), "lineages": lineages}}

    def statistics(self) -> dict[str, Array]:
        """Return the arrays of `statistics.safetensors`: normalisation, and the columns' ranges."""
        arrays: dict[str, Array] = {}
        for name, stats in self.stats.items():
            arrays |= {f"fields/{name}/mean": stats.mean, f"fields/{name}/std": stats.std}
        for name in (name for name, key in self.keys.items() if key.kind == "column"):
            rows = self.snapshot.stored_key(name)
            low, high = (self.ranges or {}).get(name) or compute_range(rows, self.episodes)
            values = {
                "low": low,
                "mean": compute_stats(rows, self.episodes, "zscore").mean,
                "high": high,
            }
            arrays |= {f"columns/{name}/{part}": np.asarray(values[part]) for part in values}
        return arrays

    def frame_rate(self) -> float | None:
        """Return frames per second: measured from the timestamps, or else as the dataset states."""
        stated: float | None = self.snapshot.manifest.source["fps"]
        if "timestamp" not in self.snapshot.keys:
            return stated
        rows = self.snapshot.stored_key("timestamp")
        timed = self.episodes[rows.present[self.episodes]][:_MOST_EPISODES_TIMED].tolist()
        by_episode = (np.diff(rows.episode(position).ravel().astype(float)) for position in timed)
        intervals = np.concatenate([[], *by_episode])
        if not len(intervals := intervals[intervals > 0]):
            return stated
        # The mean evens out jitter and rounding, and the median tells which intervals are pauses.
        rate = 1 / float(intervals[intervals < 1.5 * np.median(intervals)].mean())
        # Any other rate means that the timestamps are not in seconds.
        return rate if 0.1 < rate < 2000 else stated


def describe(
    samples: Samples,
    inputs: Sequence[InputGroup],
    target: InputGroup,
    held_out: Cache | None,
    dataset: int | None = None,
) -> TrainingData:
    """Describe a policy's data. Raises `UsageError` if a robot could not run that policy.

    If the policy was trained on a mixture, `dataset` is the position of `samples` in it.
    """
    if not (listed := [inputs] if isinstance(inputs, str) else list(inputs or ())):
        raise UsageError('inputs is empty. Name the fields that the policy takes: ["context"].')
    groups = [_field_names(group) for group in (*listed, target)]
    constants = (
        {} if dataset is None else {_DATASET: _keyless_spec(_DATASET, "dataset", "int64", dataset)}
    )
    names = [name for group in groups for name in group if name not in constants]
    origins = {name: _origin(samples, name) for name in names}
    query = samples._query
    fields = {name: samples.fields[name] for name, _ in origins.values()}
    for name, field in list(fields.items()):
        if isinstance(field, Text):  # Texts stay padded to the length that they had in training.
            fields[name] = replace(field, tokens=query.readers[name].rows_per_sample)
        elif isinstance(field, Window) and name in groups[-1]:
            keys = (store.stored.key for store in query.transforms[name].reference)
            fields |= {reference_entry(key): Window(key, nan=0) for key in keys}
            # The runner refuses NaN in the target's reference, so no such sample is tried.
            fields[name] = replace(field, nan="drop") if field.relative_to else field
    samples = _derive(samples, episodes=query.episodes, fields=fields, training=False)
    batch = next(samples.batches(1, numpy=True, world_size=1))
    described = {n: _field_spec(samples, n, *origins[n], batch[n][0]) for n in origins} | constants
    specs = [[described[name] for name in group] for group in groups]
    snapshot = query.spec.snapshot
    key_specs: dict[str, KeySpec] = {}
    for spec in itertools.chain(*specs):
        for key in (*spec.keys, *spec.reference_keys):
            key_specs |= _key_specs(snapshot, key)
    require_runnable(specs[:-1], specs[-1], key_specs)
    return TrainingData(samples, specs[:-1], specs[-1], key_specs, _positions(held_out, snapshot))


def _derive(samples: Samples, **changes: Any) -> Samples:
    """Return samples with a changed `SampleSpec` and the same statistics."""
    query = samples._query
    return Samples(replace(query.spec, **changes), lambda key, method: query.stats[key, method])


def _field_names(group: Any) -> list[str]:
    names = list(group) if isinstance(group, Iterable) and not isinstance(group, str) else [group]
    if not (names and all(isinstance(name, str) for name in names)):
        raise UsageError(f"{group!r} names no field. Give a field's name, or a list of them.")
    return names


def _origin(samples: Samples, name: str) -> tuple[str, str | None]:
    """Return the field behind an entry of a batch, and which of its masks the entry is, if any."""
    usable: dict[str, tuple[str, str | None]] = {}
    for field, reader in samples._query.readers.items():
        if kind := _KINDS.get(type(samples.fields[field])):
            usable[field] = field, None
            for mask in ["nan"] if kind == "goal" else ["nan", "pad"]:
                if f"_is_{mask}" in reader.suffixes:
                    usable[f"{field}_is_{mask}"] = field, mask
    if name not in usable:
        raise UsageError(
            f"A robot cannot give the policy {name!r}. Name windows, goals, texts, tasks or their "
            f"masks: {text.listing(usable)}."
        )
    return usable[name]


def _field_spec(samples: Samples, name: str, origin: str, mask: Any, example: Array) -> FieldSpec:
    """Describe the batch entry `name` of the field `origin`. `example` is one sample's value."""
    field = samples.fields[origin]
    if isinstance(field, Task):
        return _keyless_spec(name, "task", "str")
    transform = samples._query.transforms[origin]
    offsets = [0]
    if isinstance(field, Window):
        offsets = np.add.outer(np.array(field.offsets), range(field.block or 1)).ravel().tolist()
    nan = field.nan if isinstance(field, RowField) else "drop"
    return FieldSpec(
        name=name,
        kind=_KINDS[type(field)],
        keys=[view.store.stored.key for view in transform.views],
        offsets=offsets,
        mask=mask,
        fill=None if nan == "drop" else 0.0 if nan == "mask" else float(nan),
        normalized=transform.stats is not None and not mask,
        dtype=example.dtype.name,
        shape=list(example.shape),
        builder=None if transform.builder.is_plain else transform.builder,
    )


def _keyless_spec(name: str, kind: FieldKind, dtype: str, value: int | None = None) -> FieldSpec:
    """Describe an entry of a batch that reads no rows, and has one value for each sample."""
    unused: Json = {"keys": [], "offsets": [0], "mask": None, "fill": None, "normalized": False}
    return FieldSpec(name=name, kind=kind, dtype=dtype, shape=[], value=value, **unused)


def _key_specs(snapshot: Snapshot, key: str) -> dict[str, KeySpec]:
    """Describe a key. If it is a head's output, its ancestors come first in the result."""
    rows = snapshot.stored_key(key)
    stream = rows.stream
    if stream.kind == "samples" or snapshot.manifest.source["imported"]:
        raise UsageError(
            f"{key} holds {'imported latents' if stream.kind != 'samples' else 'samples'}, "
            "which no robot's camera gives. Train on frames that `latentcache encode` made."
        )
    if len(stream.cameras) > 1:
        raise UsageError(
            f"{key} was encoded with --tile, and a bundle encodes each camera on its own. Encode "
            "without --tile, or join the cameras on the robot with `cache.encoder`."
        )
    link = stream.parent and (stream.parent["stream"], stream.parent["tensor"])
    parent = next((name for name, location in snapshot.keys.items() if location == link), None)
    kind: Any = stream.kind if stream.encoder else "column"
    specs = _key_specs(snapshot, parent) if parent else {}
    specs[key] = KeySpec(
        input=stream.input,
        kind=kind,
        dtype=rows.spec.dtype,
        shape=list(rows.spec.shape),
        encoder=stream.encoder,
        output=rows.output,
        parent=parent,
        reads=stream.reads,
        frame_size=list(stream.frame_size) if stream.frame_size else None,
    )
    return specs


def _positions(held_out: Cache | None, snapshot: Snapshot) -> Array | None:
    """Return the positions of the held-out episodes, which must be in the same cache version."""
    if held_out is None:
        return None
    if not (isinstance(held_out, Cache) and held_out._snapshot.manifest == snapshot.manifest):
        raise UsageError("Give as held_out the other side of the split that samples is of.")
    return held_out._positions
