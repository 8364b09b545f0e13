"""`report`: one page that shows a cache's latents, and says which to train on."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from latentcache._util.paths import absolute
from latentcache._util.progress import track
from latentcache._util.types import Json
from latentcache.errors import UsageError, explain_disk_errors
from latentcache.reporting import page, probes
from latentcache.reporting.previews import Frames
from latentcache.reporting.summary import Study, study, subjects
from latentcache.scan.location import source_path
from latentcache.store import atomic
from latentcache.store.directory import CacheDir
from latentcache.store.snapshot import Snapshot


@dataclass(frozen=True, kw_only=True)
class Report:
    path: str
    streams: dict[str, Json]
    """By key: `bytes`, `warnings`, and but for texts, `sampled_rows`, `dimensions`, `dead`,
    `effective_rank`, `collapsed` (None without a posterior) and `outliers`."""
    probes: dict[str, dict[str, float]]
    """By key and column: the held-out squared error, as a share of that of predicting the mean."""
    baseline: dict[str, float]
    """By column: the root mean square error of predicting the mean, in the dataset's units."""
    best: str | None
    """The key to train on. None if none beats the mean, or nothing could be probed."""
    verdict: str
    notes: list[str]


def report(
    cache: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    targets: str | Sequence[str] | None = None,
    source: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Report:
    """Write a self-contained HTML page, from a bounded sample of each key's rows.

    `targets` are the columns that probes predict, by default those named as states and actions
    are. `source` says where the dataset is now. Without it, the page lacks only its frames.
    """
    file, folder = absolute(out), CacheDir(cache)
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise UsageError(f"The report cannot be written to {file}. Name a file that ends in .html.")
    with explain_disk_errors(folder.path):
        snapshot = Snapshot(folder, folder.published())
        keys = subjects(snapshot)
        trial = probes.ProbeSuite(
            snapshot, keys, [targets] if isinstance(targets, str) else targets
        )
        studies: list[Study] = []
        with (
            closing(Frames(snapshot, source_path(folder, snapshot.manifest, source))) as frames,
            track("Studying the latents", len(keys), "keys", progress=progress) as advance,
        ):
            for rows in keys:
                studies.append(study(rows, trial, frames))
                advance(1)
        trial.leave_out({n for each in studies if each.health for n in each.health.outliers})
        with track("Probing them", len(trial.keys), "keys", progress=progress) as advance:
            for rows in filter(trial.keys.__contains__, keys):
                trial.run(rows)
                advance(1)
    best, verdict = probes.verdict(trial)
    made = Report(
        path=str(file),
        streams={each.rows.key: each.summary() for each in studies},
        probes={
            rows.key: {name: score.relative for name, score in own.items()}
            for rows, own in trial.scores.items()
        },
        baseline={name: s.baseline for own in trial.scores.values() for name, s in own.items()},
        best=best,
        verdict=verdict,
        notes=[*trial.notes, *frames.notes],
    )
    with explain_disk_errors(file):
        atomic.write(file, page.render(snapshot, studies, trial, made).encode(errors="replace"))
    return made
