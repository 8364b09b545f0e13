"""`inspect` reports what a dataset holds, what is wrong with it, and how to encode it.

It scans the dataset as `encode` does. Then `columns.py` and `frames.py` look for what would harm
training, and `advice.py` works out the command to suggest. Nothing here imports torch.
"""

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
from latentcache._util.types import Json, to_builtin
from latentcache.errors import SourceError
from latentcache.inspection.advice import EncodeAdvice, describe_bad_episodes
from latentcache.inspection.columns import ByColumn, ColumnChecks, summarise_column
from latentcache.inspection.frames import ByCamera, FrameChecks, summarise_frames
from latentcache.scan.findings import describe_turned, time_warnings
from latentcache.scan.location import resolve_source
from latentcache.scan.scanner import Checks, EpisodeScan, Problem, SourceScanner
from latentcache.scan.selection import EpisodesLike, Selection, parse_cameras
from latentcache.sources import Episode, Source, open_source
from latentcache.sources.base import (
    NO_VIDEO_FILES,
    UPSIDE_DOWN_WARNING,
    explain_read_errors,
    traits_of,
)
from latentcache.sources.hub import HubAddress, undownloaded
from latentcache.sources.names import resolve_camera
from latentcache.sources.orientation import is_upright

_HUB_PREVIEW_EPISODES = 3
"""How many episodes are fetched from the Hub, unless the user selects some."""


@dataclass(kw_only=True)
class Inspection:
    """What `inspect` found in a dataset.

    The attributes from `episodes` to `splits` describe the whole dataset. Those after `inspected`
    describe only the episodes that were inspected.

    Example:
        inspection = lc.inspect("data")
        print(inspection.episodes, inspection.cameras, inspection.columns["action"])
    """

    source: str
    """The dataset's path as you gave it, or its address on the Hub."""
    format: str
    """The name of the dataset's format, such as "lerobot"."""
    version: str
    """The version of that format, such as "v3.0". It is empty if the format has no versions."""
    unit: str
    """What the dataset consists of: "episode", or "sample" for a label file."""
    episodes: int
    """The number of episodes in the dataset."""
    frames: int
    """The total number of frames in those episodes."""
    lengths: list[int]
    """The smallest, median and largest number of frames in an episode."""
    fps: float | None
    """The frame rate that the dataset states, or None if it states none."""
    splits: dict[str, int]
    """The number of episodes in each of the dataset's own named splits."""
    inspected: int = 0
    """The number of episodes that were inspected."""
    measured_fps: float | None = None
    """The frame rate measured from the `timestamp` column, or None if there is no such column."""
    cameras: dict[str, list[list[int]]] = field(default_factory=dict)
    """For each camera, every `[height, width]` that its frames have, the most common first."""
    columns: dict[str, Json] = field(default_factory=dict)
    """For each column: the `dtype` and `shape` of one row, and the `min` and `max` of its finite
    values. Those two are None if no value is finite."""
    tasks: dict[str, int] = field(default_factory=dict)
    """The number of episodes that have each task text, the most common text first."""
    bad: list[int] = field(default_factory=list)
    """The numbers of the episodes whose rows or frames have a problem."""
    problems: list[str] = field(default_factory=list)
    """A message for everything that would stop `encode`. Damage after a video's first frame is
    found only with `deep`."""
    warnings: list[str] = field(default_factory=list)
    """A message for everything that `encode` accepts, but that may harm training."""
    notes: list[str] = field(default_factory=list)
    """Remarks on the dataset, on what was not checked, and on the suggested command."""
    cache_bytes: dict[str, int] = field(default_factory=dict)
    """The size of the latents that `command` would store, for each of the pools "cls", "4x4" and
    "patches". It is empty for a label file, and if there is no command."""
    command: str | None = None
    """The suggested `latentcache encode` command, or None if nothing can be encoded."""

    @property
    def ok(self) -> bool:
        """Whether there are no `problems`. Warnings do not count."""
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
    """Describe a dataset, find what is wrong with it, and suggest a command that encodes it.

    This runs the check that `encode` runs before it starts, which reads every video and array
    once. It also looks for NaN, constant columns and times that disagree. It changes no files and
    does not import torch. Bad episodes are reported in the result, and are not raised.

    Args:
        source: The dataset's path, or its address on the Hub.
        source_args: The options of the dataset's format, such as `{"fps": 20}`, as for `encode`.
        cameras: The cameras to inspect, as a list of names or as a text such as `"top,wrist"`. By
            default, all RGB cameras are inspected.
        episodes: The episodes to inspect: a number, several numbers, a slice, or a text such as
            `"0:50"`, `"3,7,20:"` or the name of a split. A range excludes its end. By default, all
            episodes are inspected, or the first three if the dataset is on the Hub.
        deep: Whether to decode every frame, to find damaged frames, black or frozen cameras, and
            duplicate episodes. By default, only one frame of each camera is decoded.
        progress: Whether to show progress on stderr.

    Returns:
        The dataset's contents, its problems and warnings, and the suggested command.

    Raises:
        SourceError: If there is no dataset at `source`, or it cannot be opened.
        NotFoundError: If the dataset does not have one of the `cameras` or `episodes`.
        UsageError: If `episodes` is malformed, or the format lacks one of the `source_args`.

    Example:
        inspection = lc.inspect("data", cameras=["top"], episodes="0:3", deep=True)
        print(inspection.problems, inspection.warnings)
        print(inspection.command)
    """
    source_args = to_builtin(source_args or {})
    selection = Selection.parse(to_builtin(episodes))
    named_cameras = parse_cameras(cameras)
    is_preview = episodes is None and HubAddress.parse(source) is not None
    to_inspect = _FirstEpisodes() if is_preview else selection
    path = resolve_source(source, to_inspect, named_cameras, progress=progress)
    with closing(open_source(path, source_args)) as dataset:
        result = _describe_source(dataset, str(HubAddress.parse(source) or os.fspath(source)))
        if not dataset.episodes:
            result.problems.append(f"It lists no {dataset.unit}s. Name a dataset that has some.")
            return result
        usable = _choose_cameras(result, dataset, named_cameras)
        threads, checks = default_threads(), Checks(times=True, orientation=True)
        scanner = SourceScanner(
            dataset, usable, DigestCache(), threads=threads, progress=progress, checks=checks
        )
        scanner.scan(to_inspect.pick(dataset.episodes))
        _read_values(result, scanner, deep=deep, progress=progress)
        advice = EncodeAdvice.from_scan(scanner, selection.pick(dataset.episodes))
    _describe_episodes(result, scanner)
    result.notes += advice.notes()
    not_fetched = len(undownloaded(path))
    if is_preview and result.inspected < result.episodes + not_fetched:
        result.notes.append(
            f"Only {text.episode_list(scanner.scans)} came from the Hub. --episodes 0: checks all."
            + (f" The counts and sizes leave out {not_fetched:,} more." if not_fetched else "")
        )
    if not deep:
        result.notes.append(
            "--deep also finds damaged frames, black or frozen cameras, and duplicates."
        )
    result.cache_bytes = advice.cache_bytes()
    episodes_flag = None if episodes is None else str(selection)
    result.command = advice.command(result.source, source_args, named_cameras, episodes_flag)
    return result


class _FirstEpisodes(Selection):
    """Selects the first few episodes of a dataset, whatever their numbers are."""

    def pick(self, episodes: Sequence[Episode]) -> list[Episode]:
        return list(episodes[:_HUB_PREVIEW_EPISODES])


def _describe_source(source: Source, name: str) -> Inspection:
    """Start the result with what is known of a dataset before any episode is read."""
    traits = traits_of(source)
    lengths = [episode.length for episode in source.episodes]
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
        notes=[*traits.notes, UPSIDE_DOWN_WARNING] if traits.upside_down else list(traits.notes),
    )


def _choose_cameras(result: Inspection, source: Source, named: Sequence[str] | None) -> list[str]:
    """Return the cameras to scan, and report the cameras and columns that cannot be used."""
    declared = [*source.cameras, *source.left_out]
    chosen = [resolve_camera(name, declared) for name in named] if named else source.cameras
    for name, reason in source.left_out.items():
        remedy = " Fetch its files, if you need it." if reason == NO_VIDEO_FILES else ""
        if name in chosen:
            result.problems.append(f"{name} cannot be encoded: {reason}. Choose another camera.")
        # A user who names the cameras is not warned that another camera has no files.
        elif not (named and reason == NO_VIDEO_FILES):
            result.warnings.append(f"{name} is left out: {reason}.{remedy}")
    if not chosen:
        result.problems.append("It has no frames to encode. Fetch the dataset's RGB frames.")
    return [name for name in chosen if name in source.cameras]


def _read_values(result: Inspection, scanner: SourceScanner, *, deep: bool, progress: bool) -> None:
    """Check the values in the columns, and with `deep` in the frames. The scan only hashes them.

    A camera whose frames cannot be decoded is added to the problems in its episode's scan.
    """
    source = scanner.source
    column_checks, frame_checks = ColumnChecks(source), FrameChecks(source)

    def read(scan: EpisodeScan) -> Iterator[tuple[EpisodeScan, ByColumn | None, ByCamera]]:
        columns = None
        if None not in scan.problems:  # The key None stands for the episode's rows.
            with suppress(SourceError), explain_read_errors():
                arrays = source.rows(scan.episode).columns
                columns = {name: summarise_column(name, array) for name, array in arrays.items()}
        yield scan, columns, summarise_frames(source, scan) if deep else {}

    scans = list(scanner.scans.values())
    reader = ParallelReader(scans, read, frames=lambda s: s.episode.length, threads=scanner.threads)
    label = "Decoding every frame" if deep else "Checking the columns"
    with (
        track(label, len(scans), "episodes", progress=progress) as advance,
        closing(reader.pieces()) as summaries,
    ):
        for scan, columns, frames in summaries:
            if columns is not None:
                column_checks.add(scan.episode.number, columns)
            frame_checks.add(scan, frames)
            advance(1)
    if not deep:
        _decode_one_frame_per_camera(scanner)
    result.columns = column_checks.describe()
    result.measured_fps = column_checks.measured_fps()
    findings = {number: scan.findings for number, scan in scanner.scans.items()}
    result.warnings += [
        *time_warnings(findings),
        *column_checks.warnings(),
        *frame_checks.warnings(),
    ]
    (result.notes if is_upright(source) else result.warnings).extend(
        describe_turned(findings, source)
    )


def _decode_one_frame_per_camera(scanner: SourceScanner) -> None:
    """Try each camera's episodes until a frame decodes, to find a codec that is not supported."""
    for camera in scanner.cameras:
        for scan in (scan for scan in scanner.scans.values() if camera in scan.cameras):
            try:
                with explain_read_errors():
                    next(scanner.source.frames(scan.episode, camera))
                break
            except SourceError as error:
                scan.problems[camera] = Problem(camera, str(error))


def _describe_episodes(result: Inspection, scanner: SourceScanner) -> None:
    """Report the problems, task texts and frame sizes of the scanned episodes."""
    scans = scanner.scans.values()
    result.inspected = len(scans)
    result.bad = [scan.episode.number for scan in scans if scan.problems]
    result.problems += describe_bad_episodes(scanner)
    # A text that recurs within an episode counts once.
    tasks = Counter(task for scan in scans for task in dict.fromkeys(t for _, t in scan.tasks))
    result.tasks = dict(tasks.most_common())
    for camera in scanner.cameras:
        infos = (scan.cameras[camera] for scan in scans if camera in scan.cameras)
        sizes = Counter((info.height, info.width) for info in infos)
        result.cameras[camera] = [list(size) for size, _ in sizes.most_common()]
        if len(sizes) > 1 and result.unit == "episode":
            result.warnings.append(
                f"The frames of {camera} differ in size. A backbone resizes them; for any other "
                "encoder, give --size."
            )
