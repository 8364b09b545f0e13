"""Match the user's fields with a cache: look up and check their keys, and make their readers."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import Hasher, array_bytes, digest
from latentcache._util.types import Array
from latentcache.errors import UsageError, require_choice
from latentcache.sampling.backend import Backend, Batch, BatchEntries, SampleIndices
from latentcache.sampling.fields import Clip, Field, Goal, Label, RowField, Task, Text, Window
from latentcache.sampling.index import ClipIndex, FrameIndex
from latentcache.sampling.keys import Edges, FieldKeys, RelativeField, look_up
from latentcache.sampling.keys import GetStats as GetStats
from latentcache.sampling.readers.base import Reader, as_entries
from latentcache.sampling.readers.clips import ClipList, ClipReader
from latentcache.sampling.readers.goals import GoalReader, goal_settings
from latentcache.sampling.readers.labels import LabelReader
from latentcache.sampling.readers.tasks import TaskReader
from latentcache.sampling.readers.texts import TextReader
from latentcache.sampling.readers.windows import WindowReader
from latentcache.sampling.rng import RngContext
from latentcache.sampling.row_store import RowStore
from latentcache.sampling.stats import Method, Stats, stats_digest
from latentcache.sampling.transform import FieldTransform, KeyView
from latentcache.store.snapshot import Snapshot, StoredKey

Missing = Literal["raise", "drop"]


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
                "Give the fields as a dict of Window, Goal, Clip, Text, Task or Label values, such "
                'as {"action": lc.Window("action", range(5))}.'
            )
        object.__setattr__(self, "fields", fields)


class SampleQuery:
    """A set of fields, opened on a cache. It turns sample numbers into batches."""

    def __init__(self, spec: SampleSpec, get_stats: GetStats) -> None:
        self.spec = spec
        keys = {
            name: look_up(spec.snapshot, field)
            for name, field in spec.fields.items()
            if isinstance(field, RowField | Text)
        }
        all_keys = [stored for found in keys.values() for stored in found.all]
        self.episodes = _complete_episodes(spec, all_keys)
        """The episodes for which every key has rows."""
        self.stores: dict[StoredKey, RowStore] = {}
        """The rows of each key. Fields that read the same key use the same store."""
        self.stats: dict[tuple[str | RelativeField, Method], Stats] = {}
        """The results of `get_stats`, which a pickle keeps."""
        self.transforms = {
            n: self._make_transform(n, found, get_stats) for n, found in keys.items()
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
            if transform and transform.reference:
                keys += ["relative to", *(store.stored.key for store in transform.reference)]
            identity[f"the field {name}"] = digest(type(field).__name__, keys, _options(field))
            if transform and transform.stats:
                identity[f"the statistics of {name}"] = stats_digest(transform.stats)
        return identity

    def batches(self, numbers: Array, context: RngContext, backend: Backend) -> Iterator[Batch]:
        """Yield the samples with these numbers, in batches of `context.batch_size`.

        Both `Batches` and `SampleDataset` get all their batches here.
        """
        indices = self.index.find(numbers, context)
        episode_numbers = self.spec.snapshot.numbers.take(indices.blocks)
        origins = {"episode": episode_numbers, "frame": indices.frames}
        if self.clips:
            origins["clip"] = self.clips.numbers[indices.clips]
        return make_batches(self.readers, indices, origins, backend)

    def _make_transform(self, name: str, keys: FieldKeys, get_stats: GetStats) -> FieldTransform:
        def get_and_keep(values: str | RelativeField, method: Method) -> Stats:
            self.stats[values, method] = get_stats(values, method)
            return self.stats[values, method]

        # Validation reads a posterior's mean, and no log-variance.
        read = [view if self.spec.training else view[:1] for view in keys.views]
        views = [KeyView(*map(self._open_store, view)) for view in read]
        reference = [self._open_store(stored) for stored in keys.reference]
        stats = keys.stats(name, self.spec.edges, get_and_keep)
        return FieldTransform(name, keys.field, keys.builder, views, reference, stats)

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
        if isinstance(field, Task):
            return TaskReader(name, self.spec.snapshot, self.clips)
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


def make_batches(
    readers: Mapping[str, Reader], indices: SampleIndices, origins: Batch, backend: Backend
) -> Iterator[Batch]:
    """Yield the batches of these samples. `origins` has the arrays that say where each is from."""
    entries: BatchEntries = {}
    for reader in readers.values():
        entries |= reader.plan(indices, backend)
    entries |= as_entries(origins, indices, backend)
    for values in zip(*entries.values(), strict=True):
        yield dict(zip(entries, values, strict=True))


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
        if option.name not in ("key", "relative_to", "normalize") and value != option.default
    }


def _canonical(value: object) -> str:
    """Write a value as text that is the same for 1, 1.0 and NumPy's numbers."""
    if isinstance(value, dict | tuple):
        return str([*map(_canonical, value.items() if isinstance(value, dict) else value)])
    return repr(float(value)) if isinstance(value, int | float | np.number) else repr(value)
