"""`inspect`: what a dataset holds, what is wrong with it, and how to encode it. Needs no torch."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache._util.parallel import ParallelReader, default_threads
from latentcache._util.progress import track
from latentcache._util.types import Json
from latentcache.errors import SourceError
from latentcache.inspection import advice, columns, frames
from latentcache.scan.location import resolve_source
from latentcache.scan.scanner import EpisodeScan, Problem, SourceScanner
from latentcache.scan.selection import EpisodesLike, Selection, parse_cameras
from latentcache.sources import Episode, Source, open_source
from latentcache.sources.base import NO_FILES, UPSIDE_DOWN, explain_read_errors, traits_of
from latentcache.sources.hub import Address, unfetched
from latentcache.sources.names import resolve_camera

_FROM_THE_HUB = 3
"""How many episodes are fetched, unless some are named."""


@dataclass(kw_only=True)
class Inspection:
    source: str
    format: str
    version: str
    """Of the format, if it has any."""
    unit: str
    """What the source has: "episode" or "sample"."""
    episodes: int
    frames: int
    lengths: list[int]
    """The least, median and greatest count of frames."""
    fps: float | None
    """As the source states it."""
    splits: dict[str, int]
    """The source's own subsets, each with its count of episodes."""
    inspected: int = 0
    """The count of episodes that all below is about."""
    measured_fps: float | None = None
    """From the `timestamp` column."""
    cameras: dict[str, list[list[int]]] = field(default_factory=dict)
    """Each one's heights and widths, the commonest first."""
    columns: dict[str, Json] = field(default_factory=dict)
    """Each one's `dtype`, `shape`, and finite `min` and `max`."""
    tasks: dict[str, int] = field(default_factory=dict)
    """Each text's count of episodes, the commonest first."""
    bad: list[int] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What would stop `encode`. Damage past a video's first frame shows only with `deep`."""
    warnings: list[str] = field(default_factory=list)
    """What `encode` would take, and training may suffer from."""
    notes: list[str] = field(default_factory=list)
    cache_bytes: dict[str, int] = field(default_factory=dict)
    """What the command's latents would take, for each `--pool`."""
    command: str | None = None
    """None if there is nothing that it could encode."""

    @property
    def ok(self) -> bool:
        return not self.problems


def inspect(
    source: str | os.PathLike[str],
    *,
    source_args: Mapping[str, Any] | None = None,
    cameras: str | Sequence[str] | None = None,
    episodes: EpisodesLike | None = None,
    deep: bool = False,
    progress: bool = True,
) -> Inspection:
    """Check a dataset as `encode` does before it starts, and its columns and timestamps too.

    `deep` decodes every frame, to find damage, black and frozen cameras, and duplicate episodes.
    """
    selection, named = Selection.parse(episodes), parse_cameras(cameras)
    is_glance = episodes is None and Address.parse(source) is not None
    looked_at = _Glance() if is_glance else selection
    path = resolve_source(source, looked_at, named, progress=progress)
    with closing(open_source(path, source_args)) as opened:
        report = _outline(opened, str(Address.parse(source) or os.fspath(source)))
        if not opened.episodes:
            report.problems.append(f"It lists no {opened.unit}s. Name a dataset that has some.")
            return report
        chosen = _choose_cameras(report, opened, named)
        scanner = SourceScanner(
            opened, chosen, DigestCache(), threads=default_threads(), progress=progress
        )
        scanner.scan(looked_at.pick(opened.episodes))
        _look_closer(report, scanner, deep=deep, progress=progress)
        plan = advice.EncodeAdvice.of(scanner, selection.pick(opened.episodes))
    _summarise(report, scanner)
    report.problems += advice.describe_faults(scanner)
    report.notes += plan.notes()
    unseen = len(unfetched(path))
    if is_glance and report.inspected < report.episodes + unseen:
        report.notes.append(
            f"Only {text.episode_list(scanner.found)} came from the Hub. --episodes 0: checks all."
            + f" The counts and sizes leave out {unseen:,} more." * bool(unseen)
        )
    if not deep:
        report.notes.append(
            "--deep also finds damaged frames, black or frozen cameras, and duplicates."
        )
    report.cache_bytes = plan.cache_bytes()
    given = {"cameras": named and ",".join(named), "episodes": episodes is not None and selection}
    report.command = plan.command(report.source, source_args or {}, given)
    return report


class _Glance(Selection):
    def pick(self, episodes: Sequence[Episode]) -> list[Episode]:
        return list(episodes[:_FROM_THE_HUB])


def _outline(source: Source, name: str) -> Inspection:
    lengths, traits = [episode.length for episode in source.episodes], traits_of(source)
    splits = Counter(split for episode in source.episodes for split in episode.splits)
    return Inspection(
        source=name,
        format=source.format,
        version=traits.version,
        unit=source.unit,
        episodes=len(lengths),
        frames=sum(lengths),
        lengths=[min(lengths), int(median(lengths)), max(lengths)] if lengths else [],
        fps=source.fps,
        splits=dict(sorted(splits.items())),
        warnings=list(source.doubts),
        notes=[*traits.notes, *[UPSIDE_DOWN] * traits.upside_down],
    )


def _choose_cameras(report: Inspection, source: Source, named: Sequence[str] | None) -> list[str]:
    declared = [*source.cameras, *source.left_out]
    chosen = [resolve_camera(name, declared) for name in named] if named else source.cameras
    for name, reason in source.left_out.items():
        remedy = " Fetch its files, if you need it." * (reason == NO_FILES)
        if name in chosen:
            report.problems.append(f"{name} cannot be encoded: {reason}. Choose another camera.")
        elif not (named and reason == NO_FILES):
            report.warnings.append(f"{name} is left out: {reason}.{remedy}")
    if not chosen:
        report.problems.append("It has no frames to encode. Fetch the dataset's RGB frames.")
    return [name for name in chosen if name in source.cameras]


def _look_closer(report: Inspection, scanner: SourceScanner, *, deep: bool, progress: bool) -> None:
    """Read what the survey only digests. What cannot be read joins its problems."""
    source = scanner.source
    rows, frames_info = columns.ColumnChecks(source), frames.FrameChecks(source)

    def read(
        found: EpisodeScan,
    ) -> Iterator[tuple[EpisodeScan, columns.EpisodeColumns | None, frames.Entry]]:
        entry = None
        if None not in found.problems:
            with suppress(SourceError), explain_read_errors():
                entry = columns.examine(source.rows(found.episode).columns)
        yield found, entry, frames.examine(source, found) if deep else {}

    every = list(scanner.found.values())
    feed = ParallelReader(
        every, read, frames=lambda found: found.episode.length, threads=scanner.threads
    )
    label = "Decoding every frame" if deep else "Checking the columns"
    with (
        track(label, len(every), "episodes", progress=progress) as advance,
        closing(feed.pieces()) as done,
    ):
        for found, entry, seen in done:
            rows.add(found.episode.number, entry)
            frames_info.add(found, seen)
            advance(1)
    if not deep:
        _decode_a_frame(scanner)
    report.columns, report.measured_fps = rows.describe(), rows.measured_fps()
    report.warnings += [*rows.warnings(), *frames_info.warnings()]


def _decode_a_frame(scanner: SourceScanner) -> None:
    """Of each camera, from the first episode that gives one, in case no decoder knows it."""
    for camera in scanner.cameras:
        for found in (found for found in scanner.found.values() if camera in found.cameras):
            try:
                with explain_read_errors():
                    next(scanner.source.frames(found.episode, camera))
                break
            except SourceError as error:
                found.problems[camera] = Problem(camera, str(error))


def _summarise(report: Inspection, scanner: SourceScanner) -> None:
    every = scanner.found.values()
    report.inspected, report.bad = len(every), [f.episode.number for f in every if f.problems]
    tasks = Counter(task for f in every for task in dict.fromkeys(task for _, task in f.tasks))
    report.tasks = dict(tasks.most_common())
    for camera in scanner.cameras:
        sizes = Counter(found.cameras[camera][1:] for found in every if camera in found.cameras)
        report.cameras[camera] = [list(size) for size, _ in sizes.most_common()]
        if len(sizes) > 1 and report.unit == "episode":
            report.warnings.append(
                f"The frames of {camera} differ in size. A backbone resizes them; for any other "
                "encoder, give --size."
            )
