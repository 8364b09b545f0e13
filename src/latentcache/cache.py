"""What `open` returns."""

import operator
import os
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.errors import (
    NotFoundError,
    UsageError,
    explain_disk_errors,
    require_choice,
    require_whole,
)
from latentcache.sampling.compute_stats import measure
from latentcache.sampling.fields import Field
from latentcache.sampling.query import Edges, Missing, SampleSpec
from latentcache.sampling.rng import validation_mask
from latentcache.sampling.samples import Samples
from latentcache.sampling.stats import Method, Stats
from latentcache.store.clips import ClipInfo
from latentcache.store.directory import CacheDir
from latentcache.store.snapshot import Snapshot
from latentcache.store.tables import split_lists
from latentcache.store.texts import task_at

if TYPE_CHECKING:
    import torch

    from latentcache.encoders.live import LiveEncoder
    from latentcache.encoders.spec import EncoderLike


def open(cache: str | os.PathLike[str], *, version: int | None = None) -> "Cache":
    """Open the latest version of a cache, or an earlier one that `gc` has not collected."""
    require_whole(1, version=version)
    folder = CacheDir(cache)
    with explain_disk_errors(folder.path):
        manifest = folder.published()
        snapshot = Snapshot(folder, folder.manifest(version) if version else manifest)
    return whole_cache(snapshot)


def whole_cache(snapshot: Snapshot) -> "Cache":
    return Cache(snapshot, np.arange(len(snapshot.uids)), None)


class Cache:
    """One version of a cache, or some of its episodes. It can be sent to worker processes."""

    def __init__(self, snapshot: Snapshot, positions: Array, training: Array | None) -> None:
        self._snapshot, self._positions = snapshot, positions
        self._numbers = snapshot.numbers[positions]
        self._training = training
        """The episodes that statistics come from, once there has been a split."""
        self._stats: dict[tuple[str, Method], Stats] = {}

    def __repr__(self) -> str:
        return (
            f"<Cache {self.path}, version {self.version}: "
            f"{text.count(len(self._positions), 'episode')} of {text.listing(self.keys())}>"
        )

    @property
    def path(self) -> Path:
        return self._snapshot.folder.path

    @property
    def version(self) -> int:
        return self._snapshot.manifest.version

    @property
    def fps(self) -> float | None:
        """The source's frame rate, if it states one."""
        fps: float | None = self._snapshot.manifest.source["fps"]
        return fps

    @property
    def episodes(self) -> list[int]:
        """The source's numbers, ascending."""
        return list(self._numbers.tolist())

    @property
    def splits(self) -> dict[str, list[int]]:
        """The episodes in each of the source's own subsets, such as robomimic's masks."""
        lists, found = split_lists(self._snapshot.table), dict[str, list[int]]()
        for position, number in zip(self._positions, self.episodes, strict=True):
            for name in lists[position]:
                found.setdefault(name, []).append(number)
        return found

    def keys(self) -> list[str]:
        return sorted(self._snapshot.keys)

    def length(self, episode: int) -> int:
        """In frames."""
        return int(self._snapshot.lengths[self._position(episode)])

    def task(self, episode: int, frame: int = 0) -> str | None:
        """The task text at a frame, if the source has any."""
        if not 0 <= frame < (length := self.length(episode)):
            raise NotFoundError(f"Episode {episode} has frames 0 to {length - 1}, not {frame}.")
        return task_at(self._snapshot.tasks(self._position(episode)), frame)

    def labels(self, episode: int) -> dict[str, Any]:
        """A labelled sample's fields, its metadata among them. Empty for an episode."""
        return self._snapshot.sample(self._position(episode)).labels

    def clips(self, key: str, episode: int) -> list[ClipInfo]:
        """The clips that a clip stream holds of an episode."""
        return self._snapshot.rows(key).clips(self._position(episode))

    def read(self, key: str, episode: int, *, clip: int | None = None) -> Array:
        """A copy of one episode's rows, `[frames, ...]`, in the stored dtype.

        A clip stream gives its clips' latents one after another, or those of one `clip`. A text
        stream gives the rows of the episode's first task.
        """
        rows, position = self._snapshot.rows(key), self._position(episode)
        if clip is None:
            return rows.episode(position).copy()
        if clip not in range(len(clips := rows.clips(position))):
            raise NotFoundError(f"Episode {episode} has clips 0 to {len(clips) - 1}, not {clip}.")
        return rows.episode(position)[clips[clip].rows].copy()

    def read_text(self, key: str, text: str) -> Array:
        """A copy of one text's rows, `[tokens, ...]`, from a text stream."""
        return self._snapshot.rows(key).text(text).copy()

    def select(self, episodes: "Iterable[int] | str | Cache") -> "Cache":
        """Keep only these episodes, or those of one of `splits`."""
        return Cache(self._snapshot, self._positions[self._mask(episodes)], self._training)

    def split(
        self, val: "float | Iterable[int] | str | Cache" = 0.05, *, seed: int = 0
    ) -> tuple["Cache", "Cache"]:
        """Divide the episodes into training and validation. Both use training's statistics.

        `val` is a fraction, the validation episodes themselves, or the name of one of `splits`.
        """
        require_whole(0, seed=seed)
        if isinstance(val, Real | float):
            mask = validation_mask(self._snapshot.uids[self._positions], float(val), seed)
        elif (mask := self._mask(val)).all():
            raise UsageError("val names every episode. Leave at least one for training.")
        training = self._positions[~mask]
        train = Cache(self._snapshot, training, training)
        validation = Cache(self._snapshot, self._positions[mask], training)
        validation._stats = train._stats
        return train, validation

    def stats(self, key: str, method: Method = "zscore") -> Stats:
        """The statistics that a field of this key uses for `normalize=method`."""
        require_choice("method", method, get_args(Method))
        rows = self._snapshot.rows(key)
        if (rows.key, method) not in self._stats:
            episodes = self._positions if self._training is None else self._training
            if rows.stream.stats and method == "zscore" and len(episodes) == len(rows.present):
                self._stats[rows.key, method] = Stats(**rows.stream.stats)
            else:
                if not rows.present[episodes].any():
                    rows.require(episodes)
                self._stats[rows.key, method] = measure(rows, episodes, method)
        return self._stats[rows.key, method]

    def samples(
        self,
        fields: Mapping[str, Field],
        *,
        edges: Edges = "drop",
        missing: Missing = "raise",
        training: bool | None = None,
    ) -> Samples:
        """Every frame, or with a `Clip` every clip, around which all the fields can be filled.

        With `edges="pad"`, windows and goals that reach past an episode repeat its edge, and
        `<field>_is_pad` marks where. With `missing="drop"`, episodes that a key lacks are left
        out. Only `training` draws posteriors and variants, drops texts, and follows curricula. It
        is true except on the validation side of a split.
        """
        if training is None:
            training = self._training is None or self._positions[0] in self._training
        spec = SampleSpec(
            snapshot=self._snapshot,
            episodes=self._positions,
            fields=fields,
            edges=edges,
            missing=missing,
            training=bool(training),
        )
        return Samples(spec, self.stats)

    def encoder(
        self,
        name: str,
        *,
        encoder: "EncoderLike | None" = None,
        args: Mapping[str, Any] | None = None,
        device: "str | torch.device" = "auto",
        trust_code: bool = False,
    ) -> "LiveEncoder":
        """Load an encoder for live input, and prove by recipe and canary that it is the same.

        `encoder` and `args` say where it is now. Code that only the cache names runs only with
        `trust_code`.
        """
        from latentcache.encoders.live import LiveEncoder
        from latentcache.pipeline.identity import load_verified_encoder

        folder, manifest = self._snapshot.folder, self._snapshot.manifest
        self._snapshot.require_current()
        name = text.resolve(name, manifest.encoders, "encoder")
        loaded = load_verified_encoder(
            folder,
            manifest,
            name,
            encoder=encoder,
            args=dict(args or {}),
            device=device,
            trust_code=trust_code,
        )
        streams = [stream for stream in manifest.streams.values() if stream.encoder == name]
        samples = map(self._snapshot.sample, range(len(self._snapshot.uids)))
        unseen = {label for s in samples for label in s.labels if label not in s.metadata}
        return LiveEncoder(loaded, {s.input: s.reads for s in streams if s.camera}, unseen)

    def _position(self, episode: int) -> int:
        return int(self._positions[self._find([episode])[0]])

    def _mask(self, episodes: "Iterable[int] | str | Cache") -> Array:
        if isinstance(episodes, str):
            if episodes not in (splits := self.splits):
                raise UsageError(
                    f"{episodes!r} does not name episodes. Use the numbers in `cache.episodes`, or "
                    f"one of the source's splits: {text.listing(splits)}."
                )
            episodes = splits[episodes]
        found = self._find(episodes.episodes if isinstance(episodes, Cache) else episodes)
        if not len(found):
            raise UsageError("The list of episodes is empty. Name at least one.")
        mask = np.zeros(len(self._positions), bool)
        mask[found] = True
        return mask

    def _find(self, episodes: Iterable[int]) -> Array:
        try:
            wanted = np.array([operator.index(episode) for episode in episodes], np.int64)
        except TypeError:
            raise UsageError(
                f"{episodes!r} does not name episodes. Use the numbers in `cache.episodes`."
            ) from None
        found: Array = np.searchsorted(self._numbers, wanted).clip(max=len(self._numbers) - 1)
        if len(unknown := wanted[self._numbers[found] != wanted]):
            raise NotFoundError(
                f"There is no {text.episode_list(unknown.tolist())} here. Use one of: "
                f"{text.spans(self.episodes)}."
            )
        return found
