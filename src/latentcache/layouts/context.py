"""`ExportContext`, through which a layout's `write(context, out)` reads a cache and saves files."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from latentcache._util import text
from latentcache._util.progress import track
from latentcache._util.types import Array
from latentcache.errors import CacheError, UsageError, warn
from latentcache.layouts.staging import ExportResult, Stage, open_stage
from latentcache.sources import Source
from latentcache.store.snapshot import Snapshot, StoredKey
from latentcache.store.tensorfile import nonfinite_rows


@dataclass(kw_only=True)
class ExportContext:
    """The cache and the options of one export, with helpers for the layout that writes it.

    A layout's `write(context, out)` takes four steps:

    1. Choose keys from `latents` and `columns`, for example with `only`.
    2. Choose episodes with `everything`, `current` or `aligned`.
    3. Call `stage`, and write every file through the `Stage` that it gives.
    4. Read the rows for those files with `blocks`.

    A key is given as a `StoredKey`. Its `key` is its full name, its `spec` has the `dtype` and
    `shape` of one row, and its `stream.kind` says whether the rows belong to frames, clips, texts
    or samples. An episode is given as a *position*, which is an index into `snapshot.numbers` and
    `snapshot.lengths`. It differs from the episode's number if the cache lacks earlier episodes.

    Example:
        def write(context, out):
            context.refuse_suffix()
            per_frame = [stored for stored in context.latents if stored.stream.kind == "frames"]
            latents = context.only("the latents", per_frame)
            positions = context.current()
            numbers = context.snapshot.numbers[positions]
            with context.stage(out, positions) as stage:
                for rows, number in zip(context.blocks(latents, positions, "float32"), numbers):
                    with stage.file(f"{number}.npy") as path, path.open("wb") as file:
                        np.save(file, rows)
    """

    format: str
    """The layout's name, as given to `--format`."""
    snapshot: Snapshot
    """The version of the cache that is exported. It also gives each episode's tasks and labels."""
    latents: list[StoredKey]
    """The keys of latents that `--stream` names. If it names none, all the cache's latents."""
    columns: list[StoredKey]
    """The columns that `--stream` names. If it names none, all the cache's columns."""
    named: set[str]
    """The full names of the keys that `--stream` names. It is empty without that flag."""
    suffix: str
    """The text to append to file names. It is empty, or starts with an underscore, as in "_v1"."""
    skip_bad: bool
    """Whether to leave out data that the layout cannot hold, instead of raising an error."""
    replace: bool
    """Whether files that latentcache did not write may be overwritten. `stage` applies this."""
    source: Source | None
    """The open dataset that the cache was made from, or None if it cannot be found."""
    stats: Callable[[str], tuple[Array, Array]]
    """A function that takes a key's name, and returns its mean and standard deviation over the
    whole cache, as `Cache.stats` gives them."""
    progress: bool
    """Whether to show progress. `blocks` and `track` apply this."""
    outcome: ExportResult = field(default_factory=ExportResult)
    """The result that `lc.export` returns. `stage` fills it in."""

    @property
    def everything(self) -> Array:
        """The positions of all episodes, including any that were removed from the source."""
        return np.arange(len(self.snapshot.uids))

    def current(self) -> Array:
        """Return the positions of the episodes that the source still has, and warn of the rest."""
        if len(departed := np.flatnonzero(self.snapshot.table["departed"])):
            episodes = self.snapshot.name_episodes(departed)
            warn(f"The export leaves out {episodes}, gone from the source.")
        return np.setdiff1d(self.everything, departed)

    def aligned(self) -> Array:
        """Return the same as `current`, after checking that the episodes are numbered 0, 1, 2, ...

        Use this if index i in the layout's arrays must be episode i of the source. It warns if the
        cache lacks the source's last episodes.

        Raises:
            CacheError: The episodes' numbers have a gap.
        """
        snapshot, positions = self.snapshot, self.current()
        numbers = snapshot.numbers[positions]
        if gaps := np.setdiff1d(np.arange(numbers.max() + 1), numbers).tolist():
            raise CacheError(
                f"The cache lacks {text.episode_list(gaps, snapshot.manifest.unit)}, so the rows "
                f"of {self.format} would not line up with the source. Encode those too, or take "
                "them out of the source."
            )
        if snapshot.manifest.skipped or snapshot.folder.unselected_names(snapshot.manifest):
            warn(f"The export ends early: the cache has only {snapshot.name_episodes(positions)}.")
        return positions

    def only(
        self, what: str, found: Iterable[StoredKey], remedy: str = "Encode it first"
    ) -> StoredKey:
        """Return the single key in `found`, or raise an error that tells the user what to do.

        Args:
            what: What the layout needs the key for, such as "the actions". The error quotes it.
            found: The keys that would fit.
            remedy: The advice to give if no key fits, as a sentence without a full stop. If
                several fit, the error asks the user to choose with `--stream` instead.

        Returns:
            The key.

        Raises:
            UsageError: `found` has no key, or more than one.
        """
        candidates = list(found)
        if len(candidates) == 1:
            return candidates[0]
        problem = f"{self.format} takes one key for {what}, and there are {len(candidates)}"
        names = text.listing(stored.key for stored in candidates or (*self.latents, *self.columns))
        if candidates:
            raise UsageError(f"{problem}. Choose with --stream among: {names}.")
        raise UsageError(f"{problem} among {names}. {remedy}.")

    def refuse_suffix(self) -> None:
        """Raise `UsageError` if the user gave a suffix. Call this if the file names are fixed."""
        if self.suffix:
            raise UsageError(f"The files of {self.format} have fixed names. Leave out --suffix.")

    def blocks(
        self, stored: StoredKey, positions: Array, dtype: str, *, pad: bool = False
    ) -> Iterator[Array]:
        """Read a key's rows one episode at a time, check their checksums, and show progress.

        Args:
            stored: The key to read. It must not belong to a text stream.
            positions: The positions of the episodes to read, in order.
            dtype: The NumPy dtype to convert the rows to, such as "float32".
            pad: If the key has one row fewer than the episode has frames, as actions often do,
                append a row of NaN. `padded_dtype` gives a dtype that allows this.

        Yields:
            For each episode, an array of shape `[rows, *stored.spec.shape]`.

        Raises:
            NotFoundError: The key has no rows for one of the episodes.
            CacheError: The rows are damaged, or `dtype` is "float16" and a value is too large.
        """
        snapshot = self.snapshot
        stored.require(positions)
        for position in self.track(f"Exporting {stored.key}", positions):
            rows = stored.read_verified(snapshot.uids[position])
            with np.errstate(over="ignore"):
                block = rows.astype(dtype, copy=False)
            if dtype == "float16" and len(nonfinite_rows(block)) > stored.nonfinite[position]:
                raise CacheError(
                    f"In {snapshot.name_episodes(np.array([position]))}, {stored.key} exceeds the "
                    f"range of float16, in which {self.format} stores it. Choose another format."
                )
            if pad and len(block) < snapshot.lengths[position]:
                block = np.concatenate([block, np.full_like(block[:1], np.nan)])
            yield block

    def padded_dtype(self, stored: StoredKey) -> str:
        """Return the dtype in which to save a key that is read with `blocks(..., pad=True)`.

        Args:
            stored: The key to save.

        Returns:
            The key's own dtype, with two exceptions that give "float32": bfloat16, which NumPy
            cannot save, and an integer or boolean key that needs a row of NaN.
        """
        dtype = stored.spec.dtype
        needs_nan = (stored.counts < self.snapshot.lengths).any() and not dtype.startswith("float")
        return "float32" if needs_nan or dtype == "bfloat16" else dtype

    def track(self, label: str, positions: Array) -> Iterator[int]:
        """Loop over episodes while showing progress. `blocks` does this for you.

        Args:
            label: The text to show, such as "Copying the dataset".
            positions: The positions of the episodes.

        Yields:
            Each position, as an int.
        """
        unit = f"{self.snapshot.manifest.unit}s"
        with track(label, len(positions), unit, progress=self.progress) as advance:
            for position in positions.tolist():
                yield position
                advance(1)

    def stage(
        self, folder: Path, positions: Array, name: str = ""
    ) -> AbstractContextManager[Stage]:
        """Start writing the export's files. Use the result in a `with` statement.

        The files get their final names when the block ends without an error. Files that the
        previous export wrote, and this one did not, are removed at that time.

        Args:
            folder: The folder to export into. It is created if necessary.
            positions: The positions of the exported episodes. The result reports their number.
            name: Distinguishes several exports of this layout in one folder. An export replaces
                only the previous one with the same name. Pass the suffix, if the layout takes one.

        Returns:
            A context manager that gives a `Stage`. Write files with its `file` and `write_json`.

        Raises:
            UsageError: `folder` is a file or a cache.
        """
        self.outcome.episodes = len(positions)
        export_name = f"{self.format} {name}".strip()
        return open_stage(folder, export_name, self.source, self.outcome, replace=self.replace)
