"""Writes the HTML page that describes a cache's latents and recommends a key to train on.

`report` first summarises each key (`summary.py`), with a few of its frames (`previews.py`). It then
fits linear probes to the keys (`probes.py`) and renders the page (`page.py`). Every step reads only
a bounded number of rows (`subsample.py`), however large the cache is.
"""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from latentcache._util.paths import absolute
from latentcache._util.progress import track
from latentcache._util.types import Json, to_builtin
from latentcache.errors import UsageError, explain_disk_errors
from latentcache.reporting import page, previews, probes, summary
from latentcache.scan.location import source_path
from latentcache.store import atomic
from latentcache.store.directory import CacheDir
from latentcache.store.snapshot import Snapshot


@dataclass(frozen=True, kw_only=True)
class Report:
    """The figures on the page that `report` wrote. `latentcache report --json` prints the same.

    Example:
        report = lc.report("cache", "report.html")
        for key, errors in report.probes.items():
            print(key, errors["action"], report.streams[key]["effective_rank"])
    """

    path: str
    """The absolute path of the HTML file."""
    streams: dict[str, Json]
    """The size and health of each key of latents. A posterior is listed under the key of its mean.

    Every key has `bytes`, its size on disk, and `warnings`, a list of sentences. Except for text
    embeddings, a key that has rows also has:

    - `sampled_rows`: how many rows the following figures were computed from.
    - `dimensions`: the number of values in one row.
    - `dead`: how many of those dimensions never vary.
    - `effective_rank`: roughly how many principal components the variance is spread over.
    - `collapsed`: in how many dimensions a posterior's mean varies far less than its noise. It is
      None if the key is not the mean of a posterior.
    - `outliers`: the numbers of the episodes whose latents are unlike the others'.
    """
    probes: dict[str, dict[str, float]]
    """`probes[key][column]` says how well a linear probe predicts the column from the key.

    It is the squared error on held-out episodes, as a fraction of the squared error of always
    predicting the mean. Lower is better, and 1.0 is no better than predicting the mean.
    """
    baseline: dict[str, float]
    """For each column, the root mean square error of predicting the mean, in the column's units."""
    best: str | None
    """The key to train on. It is None if no key scores 0.9 or lower, or if none could be probed."""
    verdict: str
    """The recommendation and its reason, in a sentence or two."""
    notes: list[str]
    """Sentences that say which keys, columns, episodes or frames were left out, and why."""


def report(
    cache: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    targets: str | Sequence[str] | None = None,
    source: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Report:
    """Write an HTML page that compares a cache's latents, and recommend a key to train on.

    For each key, the page shows how well linear probes predict columns such as the action. It also
    shows the key's recipe, size and health, some trajectories and some frames. It is a single file
    with no scripts. No encoder is loaded, and each figure comes from at most 4,000 rows of a key.

    Args:
        cache: The folder of the cache.
        out: The file to write, which must end in `.html` or `.htm`. An existing file is replaced.
        targets: The column or columns that the probes predict. By default they predict up to six
            columns whose names suggest a state or an action, or other columns if no name does.
        source: Where the dataset is, if it has moved since it was encoded. Only the frames on the
            page come from the dataset, so the report is written without them if it is missing.
        progress: Whether to show progress on stderr.

    Returns:
        A `Report` with the page's figures and the recommended key.

    Raises:
        UsageError: If `out` is not the name of an HTML file, or `source` is given but is missing.
        NotFoundError: If a name in `targets` matches no column of the cache, or several.
        CacheError: If the cache is missing or damaged, or the page cannot be written.

    Example:
        report = lc.report("cache", "report.html", targets=["action"])
        print(report.verdict)
    """
    file = absolute(out)
    folder = CacheDir(cache)
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise UsageError(f"The report cannot be written to {file}. Name a file that ends in .html.")
    with explain_disk_errors(folder.path):
        snapshot = Snapshot(folder, folder.published())
        keys = summary.latent_keys(snapshot)
        columns = probes.choose_targets(snapshot, to_builtin(targets))
        suite = probes.ProbeSuite(snapshot, keys, columns)
        frames = previews.SourceFrames(snapshot, source_path(folder, snapshot.manifest, source))
        summaries = []
        studying = track("Studying the latents", len(keys), "keys", progress=progress)
        with closing(frames), studying as advance:
            for stored in keys:
                summaries.append(summary.summarize(stored, suite, frames))
                advance(1)
        suite.exclude({n for each in summaries if each.health for n in each.health.outliers})
        with track("Probing them", len(suite.keys), "keys", progress=progress) as advance:
            for stored in (key for key in keys if key in suite.keys):
                suite.run(stored)
                advance(1)
    best, verdict = probes.recommend(suite)
    notes = list(dict.fromkeys(suite.notes + frames.notes))  # Several keys can add the same note.
    html = page.render(summaries, suite, best, verdict, notes)
    with explain_disk_errors(file):
        atomic.write(file, html.encode(errors="replace"))
    return Report(
        path=str(file),
        streams={each.stored.key: each.to_json() for each in summaries},
        probes={stored.key: suite.relative_errors(stored) for stored in suite.scores},
        baseline=suite.baselines,
        best=best,
        verdict=verdict,
        notes=notes,
    )
