"""Open a cache, read its episodes, split them, and make training samples of them."""

import os
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array, to_builtin
from latentcache.errors import (
    NotFoundError,
    UsageError,
    explain_disk_errors,
    require_choice,
    require_flag,
    require_whole,
)
from latentcache.remote import find_folder
from latentcache.sampling.compute_stats import compute_stats
from latentcache.sampling.fields import Field
from latentcache.sampling.indexing import episode_mask, find_episodes, row_numbers
from latentcache.sampling.keys import Edges, RelativeField
from latentcache.sampling.query import Missing, SampleSpec
from latentcache.sampling.relative_stats import relative_stats
from latentcache.sampling.samples import Samples
from latentcache.sampling.splits import validation_mask, warn_of_copies
from latentcache.sampling.stats import Method, Stats
from latentcache.sampling.weights import PerEpisode
from latentcache.store.snapshot import Snapshot
from latentcache.store.tables import ClipInfo, split_lists, task_at

if TYPE_CHECKING:
    import torch

    from latentcache.encoders.live import LiveEncoder
    from latentcache.encoders.spec import EncoderLike


def open(
    cache: str | os.PathLike[str], *, version: int | None = None, verify: bool = True
) -> "Cache":
    """Open a cache for reading and sampling.

    This loads no latents and does not import torch. The result keeps reading the version that it
    opened, even if another process adds to the cache.

    Args:
        cache: The folder that `encode`, `import_latents` or `pull` wrote, or the URL of a cache
            that was pushed. Of that, each stream is downloaded when it is first read.
        version: The number of the version to open, counted from 1. The default is the latest. An
            earlier version can be opened until `gc` removes it.
        verify: Whether rows must pass their checksum before they are first used, and whether
            `samples` checks that the dataset and the weights are unchanged. A passed checksum is
            remembered until the file is copied or changed. With False, damaged or stale rows are
            served as they are.

    Returns:
        A `Cache` with all the episodes of that version.

    Raises:
        CacheError: The folder is not a cache, is unfinished or damaged, or lacks that version.
        UsageError: `version` is not a whole number of at least 1.

    Example:
        cache = lc.open("cache")
        print(cache.keys())
    """
    require_whole(1, version=version)
    require_flag(verify=verify)
    folder = find_folder(cache, version)
    with explain_disk_errors(folder.path):
        snapshot = Snapshot(folder, folder.published(version), verify)
    return whole_cache(snapshot)


def whole_cache(snapshot: Snapshot) -> "Cache":
    """Return a `Cache` with all the episodes of a snapshot."""
    return Cache(snapshot, np.arange(len(snapshot.uids)), None)


class Cache:
    """One version of a cache, or a selection of its episodes.

    Get one from `open`, and narrow it with `select` or `split`. A `Cache` can be pickled and sent
    to worker processes, which then read the files themselves.

    Wherever a method takes a key, you can drop the leading dotted words of a name if only one key
    matches. For example, `dino/top` stands for `dino/observation.images.top`.

    Example:
        train, val = lc.open("cache").split(val=[5])
        latents = val.read("dino/top", episode=5)  # [frames, 16, D]
        samples = train.samples({"context": lc.Window("dino/top", [-1, 0])})
    """

    _split_seeds: tuple[int, ...] = ()  # Older pickles have no such attribute.

    def __init__(
        self,
        snapshot: Snapshot,
        positions: Array,
        training: Array | None,
        split_seeds: tuple[int, ...] = (),
    ) -> None:
        # Users' pickles hold these attributes, so their names must not change.
        self._snapshot = snapshot
        self._positions = positions
        """The selected episodes, as positions in the snapshot's episode table."""
        self._numbers = snapshot.numbers[positions]
        self._training = training
        """The positions of the training episodes, or None if there has been no split."""
        self._split_seeds = split_seeds
        """The seeds of the splits by a fraction that these episodes came out of."""
        self._stats: dict[tuple[str, Method], Stats] = {}

    def __repr__(self) -> str:
        episodes = text.count(len(self._positions), "episode")
        keys = text.listing(self.keys())
        return f"<Cache {self.path}, version {self.version}: {episodes} of {keys}>"

    @property
    def path(self) -> Path:
        """The cache's folder."""
        return self._snapshot.folder.path

    @property
    def version(self) -> int:
        """The number of the version that this object reads, counted from 1."""
        return self._snapshot.manifest.version

    @property
    def fps(self) -> float | None:
        """The dataset's frame rate in frames per second, or None if it states none."""
        fps: float | None = self._snapshot.manifest.source["fps"]
        return fps

    @property
    def episodes(self) -> list[int]:
        """The numbers of the episodes, in ascending order. They are the dataset's own numbers."""
        return list(self._numbers.tolist())

    @property
    def splits(self) -> dict[str, list[int]]:
        """The episode numbers in each split that the dataset defines, such as robomimic's masks.

        Only episodes in `episodes` are listed. `select` and `split` accept these names.
        """
        names_by_position = split_lists(self._snapshot.table)
        splits: dict[str, list[int]] = {}
        for position, number in zip(self._positions, self.episodes, strict=True):
            for name in names_by_position[position]:
                splits.setdefault(name, []).append(number)
        return splits

    def keys(self) -> list[str]:
        """List the names of everything that can be read: latents and copied columns.

        Returns:
            The full keys, in alphabetical order.

        Example:
            lc.open("cache").keys()  # ["action", "dino/observation.images.top", ...]
        """
        return sorted(self._snapshot.keys)

    def length(self, episode: int) -> int:
        """Return the length of an episode.

        Args:
            episode: One of the numbers in `episodes`.

        Returns:
            The number of frames. A column such as `action` may have one row fewer.

        Raises:
            NotFoundError: There is no such episode.

        Example:
            lc.open("cache").length(3)  # 33
        """
        return int(self._snapshot.lengths[self._position(episode)])

    def task(self, episode: int, frame: int = 0) -> str | None:
        """Return the task text of an episode.

        Args:
            episode: One of the numbers in `episodes`.
            frame: The frame to look at, counted from 0. It matters only if the task changes during
                the episode.

        Returns:
            The text, or None if the dataset has none for this episode.

        Raises:
            NotFoundError: There is no such episode or frame.

        Example:
            lc.open("cache").task(3)  # "Push the T onto the target."
        """
        length = self.length(episode)
        if not 0 <= frame < length:
            raise NotFoundError(f"Episode {episode} has frames 0 to {length - 1}, not {frame}.")
        return task_at(self._snapshot.tasks(self._position(episode)), frame)

    def labels(self, episode: int) -> dict[str, Any]:
        """Return the labels of a labelled sample, including its metadata.

        Args:
            episode: The sample's number. A cache stores each labelled sample as an episode.

        Returns:
            Each label's value by name. The dict is empty for an ordinary episode.

        Raises:
            NotFoundError: There is no such sample.

        Example:
            lc.open("beliefs").labels(0)["outcome"]  # "safe" or "crash"
        """
        return self._snapshot.sample(self._position(episode)).labels

    def clips(self, key: str, episode: int) -> list[ClipInfo]:
        """List the clips into which a video encoder divided an episode.

        Args:
            key: The key of a video encoder's latents.
            episode: One of the numbers in `episodes`.

        Returns:
            A `ClipInfo` for each clip, in the order in which `read` numbers them.

        Raises:
            NotFoundError: There is no such key or episode, or the key has no rows for the episode.
            UsageError: The key does not hold clips.
            CacheError: A file is damaged, or `gc` has removed this version.

        Example:
            for clip in lc.open("video-cache").clips("wan/top", episode=0):
                print(clip.start, clip.end, clip.text)
        """
        return self._snapshot.stored_key(key).clips(self._position(episode))

    def read(
        self,
        key: str,
        episode: int,
        *,
        clip: int | None = None,
        frames: int | slice | Iterable[int] | None = None,
    ) -> Array:
        """Read one episode's latents, or its rows of a column.

        Args:
            key: One of `keys()`.
            episode: One of the numbers in `episodes`.
            clip: For a key of clips, the number of the clip to read, counted from 0 within the
                episode. The default reads all the episode's clips, one after another.
            frames: The rows to read, without copying the others. It indexes the result as NumPy
                would: a list of frames, a slice, a mask, or one frame, which drops the first axis.
                Negative numbers count from the end. The default reads all rows.

        Returns:
            A new NumPy array in the stored dtype. Its shape is `[frames, ...]`, or
            `[latents, ...]` for a key of clips. A key of texts gives the rows of the episode's
            first task, `[tokens, ...]`.

        Raises:
            NotFoundError: There is no such key, episode, clip or frame, or the key has no rows for
                the episode.
            UsageError: `clip` is given for a key that does not hold clips, or `frames` is no index.
            CacheError: A file is damaged, or `gc` has removed this version.

        Example:
            cache = lc.open("cache")
            latents = cache.read("dino/top", episode=3)  # [33, 16, D]
            actions = cache.read("action", episode=3)  # [33, 2]
            ends = cache.read("dino/top", episode=3, frames=[0, -1])  # [2, 16, D]
        """
        stored, position = self._snapshot.stored_key(key), self._position(episode)
        rows = stored.episode(position)
        if clip is not None:
            clips = stored.clips(position)
            if clip not in range(len(clips)):
                raise NotFoundError(
                    f"Episode {episode} has clips 0 to {len(clips) - 1}, not {clip}."
                )
            rows = rows[clips[clip].rows]
        if frames is None:
            return rows.copy()
        return np.asarray(rows.take(row_numbers(frames, len(rows), f"Episode {episode}"), axis=0))

    def read_text(self, key: str, text: str) -> Array:
        """Read the cached embedding of a text.

        The cache holds the texts of its episodes, and the empty text. To embed any other, use
        `encoder`.

        Args:
            key: The key of a text encoder's output, such as `wan/task`.
            text: The text, exactly as the dataset has it.

        Returns:
            A new NumPy array `[tokens, ...]` in the stored dtype.

        Raises:
            NotFoundError: There is no such key, or the text is not cached.
            UsageError: The key does not hold texts.
            CacheError: A file is damaged, or `gc` has removed this version.

        Example:
            embedding = lc.open("video-cache").read_text("wan/task", "push")
        """
        return self._snapshot.stored_key(key).text(text).copy()

    def select(self, episodes: "Iterable[int] | str | Cache") -> "Cache":
        """Keep only some of the episodes.

        A selection from either half of a split keeps using the split's training statistics.

        Args:
            episodes: The episode numbers, a mask with one bool for each of `episodes`, the name of
                one of `splits`, or another `Cache` whose episode numbers are taken.

        Returns:
            A `Cache` of those episodes, in ascending order. This one is unchanged.

        Raises:
            NotFoundError: A number is not among `episodes`.
            UsageError: The selection is empty or none of these, or a mask has the wrong length.

        Example:
            cache = lc.open("cache")
            cache.select([0, 2, 4]).episodes  # [0, 2, 4]
            long = cache.select([cache.length(episode) > 30 for episode in cache.episodes])
        """
        seeds = self._split_seeds or (episodes._split_seeds if isinstance(episodes, Cache) else ())
        return Cache(self._snapshot, self._positions[self._mask(episodes)], self._training, seeds)

    def split(
        self, val: "float | Iterable[int] | str | Cache" = 0.05, *, seed: int = 0
    ) -> tuple["Cache", "Cache"]:
        """Divide the episodes into a training split and a validation split.

        Both splits are normalised with the statistics of the training episodes. Validation samples
        use no augmentation or sampling noise.

        With a fraction, each episode is assigned on its own, so adding, editing or renumbering
        episodes never moves another one between the splits. The fraction is therefore met only on
        average. If a split would be empty, it gets one episode, with a warning. Splitting one of
        the results again is a fresh draw, even with the same seed.

        If some episodes are exact copies of others, a warning names them. A fraction puts each copy
        on the side of its original, unless latentcache 0.1 added that copy to the cache.

        Args:
            val: The fraction of episodes to hold out, above 0 and below 1. It can also name the
                validation episodes, in any of the ways that `select` takes.
            seed: The seed of the assignment. It is used only with a fraction.

        Returns:
            The training episodes and the validation episodes, as two `Cache` objects.

        Raises:
            UsageError: The fraction is out of range, there is only one episode, or `val` names
                all of the episodes or none.
            NotFoundError: `val` names an episode that does not exist.

        Example:
            train, val = lc.open("cache").split(val=[4, 5])
            train.episodes  # [0, 1, 2, 3]
        """
        require_whole(0, seed=seed)
        snapshot, positions, seeds = self._snapshot, self._positions, self._split_seeds
        if isinstance(val, Real | float):
            held_out = validation_mask(snapshot, positions, float(val), seed, seeds.count(seed))
            seeds = (*seeds, seed)
        elif (held_out := self._mask(val)).all():
            raise UsageError("val names every episode. Leave at least one for training.")
        warn_of_copies(snapshot, positions, held_out)
        training = positions[~held_out]
        train = Cache(snapshot, training, training, seeds)
        validation = Cache(snapshot, positions[held_out], training, seeds)
        validation._stats = train._stats
        return train, validation

    def stats(self, key: str, method: Method = "zscore") -> Stats:
        """Return the statistics with which a field of this key is normalised.

        They come from the training episodes after a `split`, and otherwise from all the selected
        episodes. NaN and infinity are left out. If the cache was imported with a `stats.json` and
        all of its episodes are used, `"zscore"` takes the statistics from that file.

        If computing them reads more than 8 MB, the result is saved in the cache, so only the first
        run waits for it.

        Args:
            key: One of `keys()`.
            method: `"zscore"` maps the mean to 0 and the population standard deviation to 1.
                `"minmax"` maps the smallest and largest value to -1 and 1. `"quantile"` maps the
                exact 1% and 99% quantiles to -1 and 1, or acts as `"minmax"` where they are equal.
                It does so too, with a warning, for something like a gripper that seldom moves. With
                every method, an element that never varies is shifted to 0 and not scaled.

        Returns:
            A `Stats` whose `mean` and `std` have the shape of one row.

        Raises:
            NotFoundError: There is no such key, or it has no rows for any of these episodes.
            UsageError: `method` is unknown.
            CacheError: A file is damaged, or `gc` has removed this version.

        Example:
            cache = lc.open("cache")
            scaled = cache.stats("action", "minmax").normalize(cache.read("action", episode=3))
        """
        require_choice("method", method, get_args(Method))
        stored = self._snapshot.stored_key(key)
        if (stored.key, method) not in self._stats:
            episodes = self._positions if self._training is None else self._training
            if stored.stream.stats and method == "zscore" and len(episodes) == len(stored.present):
                self._stats[stored.key, method] = Stats(**stored.stream.stats)
            else:
                if not stored.present[episodes].any():
                    stored.require(episodes)
                self._stats[stored.key, method] = compute_stats(stored, episodes, method)
        return self._stats[stored.key, method]

    def samples(
        self,
        fields: Mapping[str, Field],
        *,
        edges: Edges = "drop",
        missing: Missing = "raise",
        training: bool | None = None,
        where: PerEpisode | None = None,
        weights: PerEpisode | None = None,
    ) -> Samples:
        """Describe what one training sample holds, and find every frame that can give one.

        A sample belongs to one frame of one episode, and its fields say what to read around that
        frame. If a field is a `Clip`, each clip is one sample instead.

        The first call also checks whether the dataset or an encoder's weights have changed since
        they were encoded, if they are on this machine. If so, it warns with the episodes and the
        command that updates the cache. Every call warns of episodes that have been removed from
        the dataset.

        Args:
            fields: A `Window`, `Goal`, `Clip`, `Text`, `Task` or `Label` for each name that a batch
                is to have. Batches also have `episode` and `frame`, so those names are taken.
            edges: What to do where a window or goal would reach past the start or end of its
                episode. `"drop"` leaves that sample out. `"pad"` repeats the first or last row,
                and marks the repeats in `<field>_is_pad`.
            missing: What to do with episodes for which a key has no rows. `"raise"` raises an
                error, and `"drop"` leaves them out.
            training: Whether to draw from posteriors, use augmented variants, apply text dropout
                and follow goal curricula. The default is true, except for a validation split.
            where: A function that takes an episode's number and says which samples to keep. It
                returns a bool for the whole episode, or one for each frame. A window may still
                reach over a removed frame, and the statistics stay those of all frames.
            weights: A function that takes an episode's number, and returns a weight of 0 or more
                for all of its frames, or one for each frame. An epoch is then `len(samples)` draws,
                in which each sample's chance is proportional to its weight.

        Returns:
            The `Samples`. Call their `batches` or `dataset` to train.

        Raises:
            NotFoundError: A key or label does not exist, or a key has no rows for an episode.
            UsageError: A field does not fit its key, two names clash, `where` or `weights`
                returns values that cannot be used, or no frame gives a sample.
            CacheError: A file is damaged, or `gc` has removed this version.

        Example:
            samples = lc.open("cache").samples(
                {
                    "context": lc.Window("dino/top", [-10, -5, 0]),
                    "action": lc.Window("action", range(5), normalize="zscore"),
                }
            )
            next(samples.batches(8))["action"].shape  # [8, 5, 2]
        """
        if training is None:
            training = self._training is None or self._positions[0] in self._training
        spec = SampleSpec(self._snapshot, self._positions, fields, edges, missing, bool(training))
        # Importing this would slow down `lc.open`, which does not need it.
        from latentcache.pipeline.staleness import warn_if_stale

        warn_if_stale(self._snapshot, self._positions)
        return Samples(spec, self._field_stats, where, weights)

    def _field_stats(self, values: str | RelativeField, method: Method) -> Stats:
        """Return the statistics of a key, or those of a relative field's values."""
        if isinstance(values, str):
            return self.stats(values, method)
        episodes = self._positions if self._training is None else self._training
        return relative_stats(self._snapshot, episodes, values, method)

    def encoder(
        self,
        name: str,
        *,
        encoder: "EncoderLike | None" = None,
        args: Mapping[str, Any] | None = None,
        device: "str | torch.device" = "auto",
        trust_code: bool = False,
    ) -> "LiveEncoder":
        """Load one of the cache's encoders, to encode input that is not in the cache.

        The encoder must still have the recipe and the canary that the cache records, so it gives
        the latents that the cache would hold.

        Args:
            name: The encoder's name in the cache, such as `dino` for the key `dino/top`.
            encoder: The encoder, in any form that `encode` takes. Give it if it has moved, or was
                a Python object. The default loads it from where the cache last found it.
            args: The keyword arguments for your factory function. The default uses those that the
                cache records.
            device: The torch device to run on. `"auto"` takes an accelerator if there is one.
            trust_code: Whether to run a factory's code that the cache names. It is not needed if
                you name the factory yourself, in `encoder`.

        Returns:
            A `LiveEncoder`. Call it with frames, or with whatever else this encoder takes.

        Raises:
            NotFoundError: The cache has no encoder of this name.
            EncoderError: The encoder cannot be found or loaded, or needs `trust_code`.
            MismatchError: The encoder's recipe or canary differs from the cache's.

        Example:
            encoder = lc.open("cache").encoder("dino", device="cpu")
            latent = encoder(np.zeros((96, 96, 3), np.uint8))  # float32 [16, D]
        """
        # These modules import torch, which reading a cache does not need.
        from latentcache.encoders.live import LiveEncoder
        from latentcache.pipeline.identity import load_verified_encoder

        folder, manifest = self._snapshot.folder, self._snapshot.manifest
        self._snapshot.require_on_disk()
        name = text.resolve(name, manifest.encoders, "encoder")
        args = dict(to_builtin(args or {}))
        loaded = load_verified_encoder(
            folder, manifest, name, encoder=encoder, args=args, device=device, trust_code=trust_code
        )
        streams = [stream for stream in manifest.streams.values() if stream.encoder == name]
        samples = map(self._snapshot.sample, range(len(self._snapshot.uids)))
        non_metadata = {label for s in samples for label in s.labels if label not in s.metadata}
        return LiveEncoder(loaded, {s.input: s.reads for s in streams if s.camera}, non_metadata)

    def _position(self, episode: int) -> int:
        """Return the position of an episode number in the snapshot's episode table."""
        return int(self._positions[find_episodes([episode], self._numbers)[0]])

    def _mask(self, episodes: "Iterable[int] | str | Cache") -> Array:
        """Return, for each selected episode, whether `episodes` names it."""
        if isinstance(episodes, str):
            if episodes not in (splits := self.splits):
                raise UsageError(
                    f"{episodes!r} does not name episodes. Use the numbers in `cache.episodes`, or "
                    f"one of the source's splits: {text.listing(splits)}."
                )
            episodes = splits[episodes]
        named = episodes.episodes if isinstance(episodes, Cache) else episodes
        return episode_mask(named, self._numbers)
