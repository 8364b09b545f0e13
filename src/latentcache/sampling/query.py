"""Match the user's fields with a cache: look up and check their keys, and make their readers."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import Hasher, array_bytes, digest
from latentcache._util.types import Array
from latentcache.errors import NotFoundError, UsageError, require_choice
from latentcache.sampling.backend import Backend, Batch, BatchEntries
from latentcache.sampling.fields import Clip, Field, Goal, Label, RowField, Text, Window
from latentcache.sampling.index import ClipIndex, FrameIndex
from latentcache.sampling.readers.base import Reader, as_entries
from latentcache.sampling.readers.clips import ClipList, ClipReader
from latentcache.sampling.readers.goals import GoalReader, goal_settings
from latentcache.sampling.readers.labels import LabelReader
from latentcache.sampling.readers.texts import TextReader
from latentcache.sampling.readers.windows import WindowReader
from latentcache.sampling.rng import RngContext
from latentcache.sampling.row_store import RowStore
from latentcache.sampling.stats import Method, Stats
from latentcache.sampling.transform import FieldTransform, KeyView
from latentcache.store.snapshot import Snapshot, StoredKey

Edges = Literal["drop", "pad"]
Missing = Literal["raise", "drop"]
GetStats = Callable[[str, Method], Stats]
"""`get_stats(key, method)` returns the statistics to normalise a key with."""


@dataclasses.dataclass(frozen=True)
class SampleSpec:
    """The arguments of `Cache.samples`, and the episodes that it was called on.

    A pickle of `Samples` holds this object, so the attribute names must not change.
    """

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
        are_valid = all(isinstance(n, str) and isinstance(f, Field) for n, f in fields.items())
        if not (fields and are_valid):
            raise UsageError(
                "Give the fields as a dict of Window, Goal, Clip, Text or Label values, such as "
                '{"action": lc.Window("action", range(5))}.'
            )
        object.__setattr__(self, "fields", fields)


class SampleQuery:
    """A set of fields, opened on a cache. It turns sample numbers into batches."""

    def __init__(self, spec: SampleSpec, get_stats: GetStats) -> None:
        self.spec = spec
        keys = {name: _look_up(spec.snapshot, field) for name, field in spec.fields.items()}
        all_keys = [stored for views in keys.values() for view in views for stored in view]
        self.episodes = _complete_episodes(spec, all_keys)
        """The episodes for which every key has rows."""
        self.stores: dict[StoredKey, RowStore] = {}
        """The rows of each key. Fields that read the same key use the same store."""
        self.stats: dict[tuple[str, Method], Stats] = {}
        """The results of `get_stats`, which a pickle keeps."""
        self.transforms = {
            name: self._make_transform(name, field, keys[name], get_stats)
            for name, field in spec.fields.items()
            if not isinstance(field, Label)
        }
        """The transform of each field that reads rows."""
        self.clips = self._find_clips()
        """The clips, if they are the samples. Otherwise the frames are, and this is None."""
        self.readers = {name: self._make_reader(name, field) for name, field in spec.fields.items()}
        self._require_distinct_names()
        readers = list(self.readers.values())
        self.index = (
            ClipIndex(self.clips, spec.snapshot.lengths, readers)
            if self.clips
            else FrameIndex(self.episodes, spec.snapshot.lengths, readers)
        )

    @cached_property
    def identity(self) -> dict[str, str]:
        """The digests by which a saved state recognises these samples.

        There is one for each thing that decides a batch, under the words that an error message uses
        for it. They stay the same if the cache moves, or if a new version changes only other
        streams. Users' checkpoints store them, so neither the strings here nor what goes into a
        digest may ever change.
        """
        snapshot, episodes = self.spec.snapshot, self.episodes
        texts = [(snapshot.tasks(each), snapshot.segments(each)) for each in episodes.tolist()]
        contents = (snapshot.table[name][episodes] for name in ("uid", "content"))
        identity = {
            "the episodes": digest(
                texts, [Hasher(array_bytes(each)).hexdigest() for each in contents]
            ),
            "edges": self.spec.edges,
            "training": str(self.spec.training),
        }
        for stored in self.stores:
            identity[f"the rows of {stored.key}"] = stored.identity(episodes)
        for name, field in self.spec.fields.items():
            transform = self.transforms.get(name)
            keys = [store.stored.key for store in transform.stores] if transform else []
            if transform and isinstance(transform.field.key, tuple):
                keys.append("joined")
            identity[f"the field {name}"] = digest(type(field).__name__, keys, _options(field))
            if transform and transform.stats:
                # Round to float32, because sums in float64 differ from one processor to another.
                rounded = np.array([transform.stats.mean, transform.stats.std], np.float32)
                identity[f"the statistics of {name}"] = Hasher(array_bytes(rounded)).hexdigest()
        return identity

    def batches(self, numbers: Array, context: RngContext, backend: Backend) -> Iterator[Batch]:
        """Yield the samples with these numbers, in batches of `context.batch_size`.

        Both `Batches` and `SampleDataset` get all their batches here.
        """
        indices = self.index.find(numbers, context)
        entries: BatchEntries = {}
        for reader in self.readers.values():
            entries |= reader.plan(indices, backend)
        episode_numbers = self.spec.snapshot.numbers.take(indices.blocks)
        origins = {"episode": episode_numbers, "frame": indices.frames}
        if self.clips:
            origins["clip"] = self.clips.numbers[indices.clips]
        entries |= as_entries(origins, indices, backend)
        for values in zip(*entries.values(), strict=True):
            yield dict(zip(entries, values, strict=True))

    def _make_transform(
        self, name: str, field: RowField | Text, keys: list[list[StoredKey]], get_stats: GetStats
    ) -> FieldTransform:
        if isinstance(field, Text):
            field = RowField(field.key)
        if not self.spec.training:  # Validation reads a posterior's mean, and no log-variance.
            keys = [view[:1] for view in keys]
        views = [KeyView(*map(self._open_store, view)) for view in keys]
        stats = [field.normalize] if isinstance(field.normalize, Stats) else []
        if isinstance(method := field.normalize, str):
            stats = [get_stats(view[0].key, method) for view in keys]
            self.stats |= {(view[0].key, method): s for view, s in zip(keys, stats, strict=True)}
        return FieldTransform(name, field, views, stats)

    def _open_store(self, stored: StoredKey) -> RowStore:
        if stored not in self.stores:
            self.stores[stored] = RowStore(stored, self.episodes, augment=self.spec.training)
            # Map the shards here, so that a truncated one stops a run at its start.
            _ = self.stores[stored].shard_view
        return self.stores[stored]

    def _find_clips(self) -> ClipList | None:
        if clip_keys := [stored for stored in self.stores if stored.stream.kind == "clips"]:
            return ClipList(clip_keys, self.episodes)
        if any(isinstance(field, Clip) for field in self.spec.fields.values()):
            raise UsageError(
                "No Clip field names a key of clips, so there are none to sample. Add one, or take "
                "frames with a Window."
            )
        return None

    def _make_reader(self, name: str, field: Field) -> Reader:
        if isinstance(field, Label):
            return LabelReader(name, field, self.spec.snapshot, self.episodes)
        transform, pad = self.transforms[name], self.spec.edges == "pad"
        if isinstance(field, Text):
            return TextReader(field, transform, self.clips, training=self.spec.training)
        if isinstance(field, Window):
            return WindowReader(field, transform, pad=pad)
        if isinstance(field, Clip):
            assert self.clips
            return ClipReader(field, transform, self.clips)
        peers = [
            self.transforms[other]
            for other, goal in self.spec.fields.items()
            if isinstance(goal, Goal) and goal_settings(goal) == goal_settings(field)
        ]
        return GoalReader(field, transform, peers, pad=pad, training=self.spec.training)

    def _require_distinct_names(self) -> None:
        """Check that no two entries of a batch would have the same name."""
        names = Counter(["episode", "frame", "clip"] if self.clips else ["episode", "frame"])
        for name, reader in self.readers.items():
            names.update(name + suffix for suffix in ["", *reader.suffixes])
        if clashes := [name for name, count in names.items() if count > 1]:
            raise UsageError(f"Batches already have {text.listing(clashes)}. Rename that field.")


def _look_up(snapshot: Snapshot, field: Field) -> list[list[StoredKey]]:
    """Return a list for each of a field's keys: `[rows]`, or `[mean, logvar]` with `draw`."""
    if isinstance(field, Label):
        return []
    keys = [field.key] if isinstance(field.key, str) else field.key
    is_drawn = isinstance(field, RowField) and field.draw
    views = [_posterior(snapshot, key) if is_drawn else [snapshot.stored_key(key)] for key in keys]
    first = views[0][0]
    of_clips = first.stream.kind == "clips"
    for stored in (stored for view in views for stored in view):
        _require_kind(field, stored)
        if stored.spec != first.spec or (stored.stream.kind == "clips") != of_clips:
            raise UsageError(
                f"{first.key} has {first.stream.kind} of {first.spec}, and {stored.key} has "
                f"{stored.stream.kind} of {stored.spec}. Give each a field of its own."
            )
    return views


def _posterior(snapshot: Snapshot, key: str) -> list[StoredKey]:
    """Return a posterior's mean and log-variance. `key` names the mean, or its stream."""
    if not (pairs := snapshot.posteriors):
        raise NotFoundError(
            f"draw=True takes a posterior, and the cache has no `mu` with a `logvar`. Leave it out "
            f"for {key!r}, or encode with a VAE."
        )
    mean_keys = {snapshot.keys[each][0]: each for each in pairs} | {each: each for each in pairs}
    mean_key = mean_keys[text.resolve(key, mean_keys, "posterior")]
    mean, logvar = snapshot.stored_key(mean_key), snapshot.stored_key(pairs[mean_key])
    if mean.spec != logvar.spec:
        raise UsageError(
            f"{mean.key} has rows of {mean.spec}, and {logvar.key} of {logvar.spec}, so draw=True "
            "cannot pair them. Take each with a field of its own."
        )
    return [mean, logvar]


def _require_kind(field: Field, stored: StoredKey) -> None:
    """Check that this type of field can read this kind of stream."""
    kind = stored.stream.kind
    if isinstance(field, Text) != (kind == "texts"):
        remedy = "Take it with lc.Text" if kind == "texts" else "Name a key such as NAME/task"
        raise UsageError(
            f"{stored.key} holds {kind}, which no {type(field).__name__} takes. {remedy}."
        )
    if kind == "clips" and not isinstance(field, Clip):
        raise UsageError(
            f"{stored.key} holds clips, and a slice of a clip's latents is not the latent of those "
            "frames. Take whole clips with lc.Clip, and encode with --clip-frames for shorter ones."
        )


def _complete_episodes(spec: SampleSpec, keys: list[StoredKey]) -> Array:
    """Return the episodes for which all the keys have rows, or raise as `spec.missing` asks."""
    is_complete = np.ones(len(spec.episodes), bool)
    for stored in keys:
        is_complete &= stored.present[spec.episodes]
    for stored in keys:
        if spec.missing == "raise":
            stored.require(spec.episodes, ', or pass missing="drop"')
        elif not is_complete.any():
            stored.require(spec.episodes)
    return spec.episodes.compress(is_complete)


def _options(field: Field) -> dict[str, str]:
    """Return a field's options without those at their default, so that a release can add one."""
    values = ((option, getattr(field, option.name)) for option in dataclasses.fields(field))
    return {
        option.name: _canonical(value)
        for option, value in values
        if option.name not in ("key", "normalize") and value != option.default
    }


def _canonical(value: object) -> str:
    """Write a value as text that is the same for 1, 1.0 and NumPy's numbers."""
    if isinstance(value, dict | tuple):
        return str([*map(_canonical, value.items() if isinstance(value, dict) else value)])
    return repr(float(value)) if isinstance(value, int | float | np.number) else repr(value)
