"""Fields meet a cache: keys are looked up and checked, and each field gets its reader."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.errors import NotFoundError, UsageError, require_choice
from latentcache.sampling.backend import Backend, Batch
from latentcache.sampling.fields import Clip, Field, Goal, Label, RowField, Text, Window
from latentcache.sampling.index import ClipIndex, FrameIndex
from latentcache.sampling.readers import goals
from latentcache.sampling.readers.base import Reader, in_batches
from latentcache.sampling.readers.clips import ClipList, ClipReader
from latentcache.sampling.readers.labels import LabelReader
from latentcache.sampling.readers.texts import TextReader
from latentcache.sampling.readers.windows import WindowReader
from latentcache.sampling.rng import RngContext
from latentcache.sampling.row_store import RowStore
from latentcache.sampling.stats import Method, Stats
from latentcache.sampling.transform import Columns, FieldTransform, KeyView
from latentcache.store.snapshot import Snapshot, StoredKey

Edges = Literal["drop", "pad"]
Missing = Literal["raise", "drop"]
StatsOf = Callable[[str, Method], Stats]


@dataclass(frozen=True, kw_only=True)
class SampleSpec:
    """What `Cache.samples` was asked for."""

    snapshot: Snapshot
    episodes: Array
    fields: Mapping[str, Field]
    edges: Edges
    missing: Missing
    training: bool

    def __post_init__(self) -> None:
        require_choice("edges", self.edges, get_args(Edges))
        require_choice("missing", self.missing, get_args(Missing))
        fields = dict(self.fields) if isinstance(self.fields, Mapping) else {}
        if not fields or not all(
            isinstance(n, str) and isinstance(fields[n], Field) for n in fields
        ):
            raise UsageError(
                "Give the fields as a dict of Window, Goal, Clip, Text or Label values, such as "
                '{"action": lc.Window("action", range(5))}.'
            )
        object.__setattr__(self, "fields", fields)


class SampleQuery:
    def __init__(self, spec: SampleSpec, stats_of: StatsOf) -> None:
        self.spec, snapshot = spec, spec.snapshot
        rows = {name: _look_up(snapshot, field) for name, field in spec.fields.items()}
        self.episodes = _complete(spec, [r for views in rows.values() for v in views for r in v])
        """Those that every key has."""
        self.tables: dict[StoredKey, RowStore] = {}
        self.stats: dict[tuple[str, Method], Stats] = {}
        self.values = {
            name: self._values(name, field, rows[name], stats_of)
            for name, field in spec.fields.items()
            if not isinstance(field, Label)
        }
        self.clips = self._clips()
        self.readers = {name: self._reader(name, field) for name, field in spec.fields.items()}
        names = Counter(["episode", "frame", *["clip"] * bool(self.clips), *self.readers])
        names.update(name + end for name, reader in self.readers.items() for end in reader.suffixes)
        if clashes := [name for name, times in names.items() if times > 1]:
            raise UsageError(f"Batches already have {text.listing(clashes)}. Rename that field.")
        readers = list(self.readers.values())
        self.index = (
            ClipIndex(self.clips, snapshot.lengths, readers)
            if self.clips
            else FrameIndex(self.episodes, snapshot.lengths, readers)
        )

    def batches(self, samples: Array, moment: RngContext, backend: Backend) -> Iterator[Batch]:
        """The samples of these numbers. Iterators and datasets both get theirs here."""
        picks, columns = self.index.find(samples, moment), Columns()
        for reader in self.readers.values():
            columns |= reader.plan(picks, backend)
        numbers = self.spec.snapshot.numbers.take(picks.blocks)
        origins = {"episode": numbers, "frame": picks.frames}
        if self.clips:
            origins["clip"] = self.clips.numbers[picks.clips]
        columns |= in_batches(origins, picks, backend)
        for values in zip(*columns.values(), strict=True):
            yield dict(zip(columns, values, strict=True))

    def _values(
        self, name: str, field: RowField | Text, rows: list[list[StoredKey]], stats_of: StatsOf
    ) -> FieldTransform:
        if isinstance(field, Text):
            field = RowField(field.key)
        taken = (view if self.spec.training else view[:1] for view in rows)
        views = [KeyView(*map(self._table, view)) for view in taken]
        stats = [field.normalize] if isinstance(field.normalize, Stats) else []
        if isinstance(method := field.normalize, str):
            stats = [stats_of(view[0].key, method) for view in rows]
            self.stats |= {(view[0].key, method): s for view, s in zip(rows, stats, strict=True)}
        return FieldTransform(name, field, views, stats)

    def _table(self, rows: StoredKey) -> RowStore:
        if rows not in self.tables:
            table = self.tables[rows] = RowStore(rows, self.episodes, varied=self.spec.training)
            _ = table.span  # A truncated shard should stop a run now, not hours into it.
        return self.tables[rows]

    def _clips(self) -> ClipList | None:
        if streams := [rows for rows in self.tables if rows.stream.kind == "clips"]:
            return ClipList(streams, self.episodes)
        if any(isinstance(field, Clip) for field in self.spec.fields.values()):
            raise UsageError(
                "No Clip field names a key of clips, so there are none to sample. Add one, or take "
                "frames with a Window."
            )
        return None

    def _reader(self, name: str, field: Field) -> Reader:
        pad, training = self.spec.edges == "pad", self.spec.training
        if isinstance(field, Label):
            return LabelReader(name, field, self.spec.snapshot, self.episodes)
        values = self.values[name]
        if isinstance(field, Text):
            return TextReader(field, values, self.clips, training=training)
        if isinstance(field, Window):
            return WindowReader(field, values, pad=pad)
        if isinstance(field, Clip):
            assert self.clips
            return ClipReader(field, values, self.clips)
        peers = [
            self.values[other]
            for other, goal in self.spec.fields.items()
            if isinstance(goal, Goal) and goals.settings(goal) == goals.settings(field)
        ]
        anywhere = None
        if "random" in goals.shares(field):
            readers = [WindowReader(Window(""), peer, pad=False) for peer in peers]
            frames = FrameIndex(self.episodes, self.spec.snapshot.lengths, readers)
            if not frames.size:
                raise UsageError(f"Every row of {name!r} holds NaN or infinity. Name another key.")
            anywhere = frames.size, frames.find
        return goals.GoalReader(field, values, peers, anywhere, pad=pad, training=training)


def _look_up(snapshot: Snapshot, field: Field) -> list[list[StoredKey]]:
    """For each view, its rows, and if they are drawn, their log-variance."""
    if isinstance(field, Label):
        return []
    keys = [field.key] if isinstance(field.key, str) else field.key
    is_drawn = isinstance(field, RowField) and field.draw
    views = [_posterior(snapshot, key) if is_drawn else [snapshot.rows(key)] for key in keys]
    first = views[0][0]
    for rows in (rows for view in views for rows in view):
        _require_kind(field, rows)
        if rows.spec != first.spec or (rows.stream.kind == "clips") != (
            first.stream.kind == "clips"
        ):
            raise UsageError(
                f"{first.key} has {first.stream.kind} of {first.spec}, and {rows.key} has "
                f"{rows.stream.kind} of {rows.spec}. Give each a field of its own."
            )
    return views


def _posterior(snapshot: Snapshot, key: str) -> list[StoredKey]:
    """`key` is that of the mean, or of its stream."""
    if not (pairs := snapshot.posteriors):
        raise NotFoundError(
            f"draw=True takes a posterior, and the cache has no `mu` with a `logvar`. Leave it out "
            f"for {key!r}, or encode with a VAE."
        )
    means = {snapshot.keys[mean][0]: mean for mean in pairs} | {mean: mean for mean in pairs}
    mean = means[text.resolve(key, means, "posterior")]
    both = [snapshot.rows(mean), snapshot.rows(pairs[mean])]
    if both[0].spec != both[1].spec:
        raise UsageError(
            f"{mean} has rows of {both[0].spec}, and {pairs[mean]} of {both[1].spec}, so draw=True "
            "cannot pair them. Take each with a field of its own."
        )
    return both


def _require_kind(field: Field, rows: StoredKey) -> None:
    kind = rows.stream.kind
    if isinstance(field, Text) != (kind == "texts"):
        remedy = "Take it with lc.Text" if kind == "texts" else "Name a key such as NAME/task"
        raise UsageError(
            f"{rows.key} holds {kind}, which no {type(field).__name__} takes. {remedy}."
        )
    if kind == "clips" and not isinstance(field, Clip):
        raise UsageError(
            f"{rows.key} holds clips, and a slice of a clip's latents is not the latent of those "
            "frames. Take whole clips with lc.Clip, and encode with --clip-frames for shorter ones."
        )


def _complete(spec: SampleSpec, needed: list[StoredKey]) -> Array:
    whole = np.ones(len(spec.episodes), bool)
    for rows in needed:
        whole &= rows.present[spec.episodes]
    for rows in needed:
        if spec.missing == "raise":
            rows.require(spec.episodes, ', or pass missing="drop"')
        elif not whole.any():
            rows.require(spec.episodes)
    complete: Array = spec.episodes[whole]
    return complete
