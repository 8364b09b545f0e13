"""What a layout is given of a cache."""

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
    format: str
    snapshot: Snapshot
    latents: list[StoredKey]
    """Those that `--stream` names, or all."""
    columns: list[StoredKey]
    named: set[str]
    """The keys that `--stream` names."""
    suffix: str
    """Empty, or with a leading underscore."""
    skip_bad: bool
    replace: bool
    source: Source | None
    """None if it is not where it was."""
    stats: Callable[[str], tuple[Array, Array]]
    progress: bool
    outcome: ExportResult = field(default_factory=ExportResult)

    @property
    def everything(self) -> Array:
        """The positions of all episodes."""
        return np.arange(len(self.snapshot.uids))

    def current(self) -> Array:
        """The positions of the episodes that the source still has."""
        if len(departed := np.flatnonzero(self.snapshot.table["departed"])):
            warn(f"The export leaves out {self.snapshot.name(departed)}, gone from the source.")
        return np.setdiff1d(self.everything, departed)

    def aligned(self) -> Array:
        """Likewise, for a layout whose row i belongs to the source's episode i."""
        snapshot, positions = self.snapshot, self.current()
        numbers, unit = snapshot.numbers[positions], snapshot.manifest.unit
        if len(gaps := np.setdiff1d(np.arange(numbers.max() + 1), numbers)):
            raise CacheError(
                f"The cache lacks {text.episode_list(gaps.tolist(), unit)}, so the rows of "
                f"{self.format} would not line up with the source. Encode those too, or take them "
                "out of the source."
            )
        if snapshot.manifest.skipped or snapshot.folder.unselected_names(snapshot.manifest):
            warn(f"The export ends early: the cache has only {snapshot.name(positions)}.")
        return positions

    def only(
        self, what: str, found: Iterable[StoredKey], remedy: str = "Encode it first"
    ) -> StoredKey:
        """The one key that can play a part."""
        if len(candidates := list(found)) == 1:
            return candidates[0]
        if candidates:
            remedy = f"Choose with --stream among: {text.listing(r.key for r in candidates)}"
        chosen = text.listing(rows.key for rows in (*self.latents, *self.columns))
        raise UsageError(
            f"{self.format} takes one key for {what}, and there are {len(candidates)}"
            f"{'' if candidates else f' among {chosen}'}. {remedy}."
        )

    def refuse_suffix(self) -> None:
        if self.suffix:
            raise UsageError(f"The files of {self.format} have fixed names. Leave out --suffix.")

    def blocks(
        self, rows: StoredKey, positions: Array, dtype: str, *, pad: bool = False
    ) -> Iterator[Array]:
        """Each episode's rows, checksummed. `pad` gives a column that is a row short a last NaN."""
        snapshot = self.snapshot
        rows.require(positions)
        for position in self.track(f"Exporting {rows.key}", positions):
            stored = rows.verified(snapshot.uids[position])
            with np.errstate(over="ignore"):
                block = stored.astype(dtype, copy=False)
            if dtype == "float16" and len(nonfinite_rows(block)) > rows.nonfinite[position]:
                raise CacheError(
                    f"In {snapshot.name(np.array([position]))}, {rows.key} exceeds the range of "
                    f"float16, in which {self.format} stores it. Choose another format."
                )
            if pad and len(block) < snapshot.lengths[position]:
                block = np.concatenate([block, np.full_like(block[:1], np.nan)])
            yield block

    def padded_dtype(self, rows: StoredKey) -> str:
        """A type that NumPy can save and, if some episodes are a row short, that holds NaN."""
        dtype, is_short = rows.spec.dtype, (rows.counts < self.snapshot.lengths).any()
        fits = dtype.startswith("float") or not (is_short or dtype == "bfloat16")
        return dtype if fits else "float32"

    def track(self, label: str, positions: Array) -> Iterator[int]:
        unit = f"{self.snapshot.manifest.unit}s"
        with track(label, len(positions), unit, progress=self.progress) as advance:
            for position in positions.tolist():
                yield position
                advance(1)

    def stage(
        self, folder: Path, positions: Array, name: str = ""
    ) -> AbstractContextManager[Stage]:
        """Exports of one format into one folder replace each other, unless their `name` differs."""
        self.outcome.episodes, name = len(positions), f"{self.format} {name}".strip()
        return open_stage(folder, name, self.source, self.outcome, replace=self.replace)
