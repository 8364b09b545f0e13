"""From the samples that a policy was trained on to its contract."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array, Json
from latentcache.bundle.contract import FieldSpec, KeySpec
from latentcache.cache import Cache
from latentcache.errors import UsageError
from latentcache.sampling.compute_stats import measure
from latentcache.sampling.fields import Goal, RowField, Text, Window
from latentcache.sampling.samples import Samples
from latentcache.store.snapshot import Snapshot

InputGroup = str | Sequence[str]
"""A field, or several that are joined along their last axis."""

_KINDS: dict[type, Any] = {Window: "window", Goal: "goal", Text: "text"}
_MOST_EPISODES_TIMED = 100
_PLAUSIBLE_HZ = 0.1, 2000
"""Outside it, the timestamps are not in seconds."""


class Description:
    def __init__(self, samples: Samples, inputs: Sequence[InputGroup], target: InputGroup) -> None:
        if not isinstance(samples, Samples):
            raise UsageError("Give samples= what `cache.samples(...)` returned for training.")
        self._trained, self.snapshot = samples._bound, samples._bound.spec.snapshot
        ports = [_names(port) for port in (*_listed(inputs), target)]
        owners = {name: self._owner(name) for port in ports for name in port}
        self._fields = {field: samples.fields[field] for field, _ in owners.values()}
        self.episodes = self._trained.episodes
        self.samples = self.evaluation(self.episodes)
        example = next(self.samples.batches(1, numpy=True, world_size=1))
        *self.inputs, self.target = (
            [self._feed(name, *owners[name], example[name][0]) for name in port] for port in ports
        )
        self.extremes: dict[str, tuple[Array, Array]] = {}
        """Of the columns whose range in training the cache does not show."""
        self.keys: dict[str, KeySpec] = {}
        for feed in (feed for port in (*self.inputs, self.target) for feed in port):
            for key in feed.keys:
                self._add_key(key)
        self._require_runnable()

    def evaluation(self, episodes: Array, *, for_replay: bool = False) -> Samples:
        """The policy's fields with training's statistics, and nothing left to chance but goals."""
        fields, stats = dict(self._fields), self._trained.stats
        for name, field in fields.items():
            if isinstance(field, Text):
                fields[name] = replace(field, tokens=self._trained.readers[name].rows)
            elif isinstance(field, Goal) and for_replay:
                fields[name] = replace(field, mix="final", max_steps=None, stride=1, discount=0.5)
        spec = replace(self._trained.spec, episodes=episodes, fields=fields, training=False)
        return Samples(spec, lambda key, method: stats[key, method])

    def positions_of(self, held_out: Cache | None) -> Array | None:
        if held_out is None:
            return None
        own = self.snapshot
        if not (isinstance(held_out, Cache) and held_out._snapshot.manifest == own.manifest):
            raise UsageError("Give as held_out the other side of the split that samples is of.")
        return held_out._positions

    def provenance(self) -> Json:
        numbers = self.snapshot.numbers[self.episodes].tolist()
        cache = {"name": self.snapshot.folder.path.name, "version": self.snapshot.manifest.version}
        lineages = {name: self.snapshot.rows(name).stream.lineage for name in self.keys}
        return {"cache": cache | {"episodes": text.spans(numbers), "lineages": lineages}}

    def _owner(self, name: str) -> tuple[str, Any]:
        """The field that gives a batch this value, and which of its masks that is."""
        usable: dict[str, tuple[str, str | None]] = {}
        for field, reader in self._trained.readers.items():
            if (kind := type(self._trained.spec.fields[field])) in _KINDS:
                ends = {"_is_nan"} if kind is Goal else {"_is_nan", "_is_pad"}
                usable |= {field + end: (field, end[-3:]) for end in ends & {*reader.suffixes}}
                usable[field] = field, None
        if name not in usable:
            raise UsageError(
                f"A robot cannot give the policy {name!r}. Name windows, goals, texts or their "
                f"masks: {text.listing(usable)}."
            )
        return usable[name]

    def _feed(self, name: str, owner: str, mask: Any, example: Array) -> FieldSpec:
        field, values = self._fields[owner], self.samples._bound.values[owner]
        offsets = [0]
        if isinstance(field, Window):
            offsets = (
                np.add.outer(np.array(field.offsets), range(field.block or 1)).ravel().tolist()
            )
        nan = field.nan if isinstance(field, RowField) else "drop"
        return FieldSpec(
            name=name,
            kind=_KINDS[type(field)],
            keys=[view.table.rows.key for view in values.views],
            offsets=offsets,
            mask=mask,
            fill=None if nan == "drop" else 0.0 if nan == "mask" else float(nan),
            normalized=values.stats is not None and not mask,
            dtype=example.dtype.name,
            shape=list(example.shape),
        )

    def _add_key(self, key: str) -> None:
        rows = self.snapshot.rows(key)
        stream, parent = rows.stream, _parent_key(self.snapshot, key)
        if stream.kind == "samples" or (self.snapshot.manifest.source["imported"]):
            raise UsageError(
                f"{key} holds {'imported latents' if stream.kind != 'samples' else 'samples'}, "
                "which no robot's camera gives. Train on frames that `latentcache encode` made."
            )
        if parent:
            self._add_key(parent)
        kind: Any = stream.kind if stream.encoder else "column"
        self.keys[key] = KeySpec(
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

    def _require_runnable(self) -> None:
        chunk = self.target[0].chunk
        for feed in self.target:
            is_column = len(feed.keys) == 1 and self.keys[feed.keys[0]].kind == "column"
            is_even = chunk and chunk == [at * max(1, *chunk[:2]) for at in range(len(chunk))]
            if not (is_column and is_even and feed.kind == "window" and not feed.mask):
                raise UsageError(
                    f"{feed.name!r} cannot be executed. Give as target a Window of one column, "
                    "whose offsets go on evenly from 0, such as range(8)."
                )
        actions = {feed.keys[0] for feed in self.target}
        for port in (*self.inputs, self.target):
            shapes = {(*feed.shape[:-1], len(feed.shape)) for feed in port}
            offsets = {tuple(feed.offsets) for feed in port}
            if len(port) > 1 and (len(shapes) > 1 or len(offsets) > 1 or not port[0].shape):
                raise UsageError(
                    f"{text.listing(feed.name for feed in port)} cannot be joined along their last "
                    "axis. Give them the same offsets, and block=1 to make each row a vector."
                )
        for feed in (feed for port in self.inputs for feed in port if feed.kind == "window"):
            if max(feed.offsets) > (latest := -1 if actions & {*feed.keys} else 0):
                raise UsageError(
                    f"The input {feed.name!r} reaches offset {max(feed.offsets)}, which a robot "
                    f"has not seen when it acts. Give it offsets up to {latest}."
                )


def _parent_key(snapshot: Snapshot, key: str) -> str | None:
    link = snapshot.rows(key).stream.parent
    wanted = link and (link["stream"], link["tensor"])
    return next((other for other, place in snapshot.keys.items() if place == wanted), None)


def _listed(inputs: Any) -> list[InputGroup]:
    if not (listed := [inputs] if isinstance(inputs, str) else list(inputs or ())):
        raise UsageError('inputs is empty. Name the fields that the policy takes: ["context"].')
    return listed


def _names(port: Any) -> list[str]:
    names = list(port) if isinstance(port, Iterable) and not isinstance(port, str) else [port]
    if not (names and all(isinstance(name, str) for name in names)):
        raise UsageError(f"{port!r} names no field. Give a field's name, or a list of them.")
    return names


def measure_rate(snapshot: Snapshot, episodes: Array) -> float | None:
    """Frames a second: by the recorded timestamps if there are any, or else as declared."""
    declared: float | None = snapshot.manifest.source["fps"]
    if "timestamp" not in snapshot.keys:
        return declared
    rows = snapshot.rows("timestamp")
    timed = episodes[rows.present[episodes]][:_MOST_EPISODES_TIMED]
    each = (np.diff(rows.episode(at).ravel().astype(float)) for at in timed.tolist())
    gaps = np.concatenate([[], *each])
    if not len(gaps := gaps[gaps > 0]):
        return declared
    # The mean evens out jitter and rounding, and the median tells which gaps are pauses.
    rate = 1 / float(gaps[gaps < 1.5 * np.median(gaps)].mean())
    return rate if _PLAUSIBLE_HZ[0] < rate < _PLAUSIBLE_HZ[1] else declared


def statistics_of(description: Description) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for name, stats in description.samples.stats.items():
        tensors |= {f"fields/{name}/mean": stats.mean, f"fields/{name}/std": stats.std}
    for name, key in description.keys.items():
        if key.kind == "column":
            rows = description.snapshot.rows(name)
            ends, usual = (measure(rows, description.episodes, m) for m in ("minmax", "zscore"))
            low, high = description.extremes.get(name, (ends.mean - ends.std, ends.mean + ends.std))
            own = {"low": low, "mean": usual.mean, "high": high}
            tensors |= {f"columns/{name}/{end}": np.asarray(own[end]) for end in own}
    return tensors
