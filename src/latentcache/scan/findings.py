"""Finds what makes no episode bad, but may mislead training: its times, and its orientation."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from latentcache._util import text
from latentcache.sources import Episode, Source
from latentcache.sources.alignment import AlignedSource
from latentcache.sources.clocks import GAP_FACTOR, Clock, read_clocks, time_columns
from latentcache.sources.orientation import is_upright, orientations_of

_APART_STEPS = 0.75
"""Two clocks disagree if they differ by more than this many steps. A lost frame makes it one."""


class Finding(NamedTuple):
    """One thing that was found in one episode."""

    kind: str
    """Either "apart" for clocks that disagree, "gap" for a pause, or "turned" for orientation."""
    subject: str
    """The cameras or columns concerned, as a message names them."""
    seconds: float = 0
    """The largest difference between the clocks, or the length of the longest gap."""


def check_times(
    source: Source, episode: Episode, cameras: Collection[str], columns: Collection[str]
) -> Iterator[Finding]:
    """Compare the times of an episode's readable `cameras` and `columns`, and look for gaps."""
    if isinstance(source, AlignedSource):
        clocks = list(filter(None, [source.row_clock(episode)]))
    else:
        values = source.rows(episode).columns if time_columns(columns, source.cameras) else {}
        clocks = list(read_clocks(source, episode, cameras, values).values())
    for one, other in itertools.combinations(clocks, 2):
        if seconds := _distance(one, other):
            yield Finding("apart", f"{one.name} and {other.name}", seconds)
    for clock in clocks:
        if (longest := float(np.diff(clock.seconds).max(initial=0))) > GAP_FACTOR * clock.step:
            yield Finding("gap", clock.name, longest)


def _distance(one: Clock, other: Clock) -> float:
    """Return the largest difference between the times of a row, or 0 if the clocks agree."""
    rows = min(len(one.seconds), len(other.seconds))  # A column may lack the last row.
    seconds = float(np.abs(one.seconds[:rows] - other.seconds[:rows]).max())
    return seconds if seconds > _APART_STEPS * max(one.step, other.step) else 0


def check_orientation(source: Source, episode: Episode, cameras: Collection[str]) -> list[Finding]:
    """Find the cameras whose files state that they are not stored upright."""
    return [Finding("turned", name) for name in cameras if orientations_of(source, episode, name)]


def time_warnings(findings: Mapping[int, Sequence[Finding]]) -> list[str]:
    """Return the warnings about times, given the findings by episode number."""
    warnings = []
    if apart := _by_subject(findings, "apart"):
        cases = (
            f"{pair} by up to {max(found.values()):.3g} s in {text.some_episodes(found)}"
            for pair, found in apart.items()
        )
        warnings.append(
            f"The times within a row differ: {'; '.join(cases)}. Row i still goes with frame i. If "
            "those times are true, pair by time with --source-arg align=time, or leave those "
            "episodes out with --episodes."
        )
    gaps = _by_subject(findings, "gap")
    return warnings + [gap_warning(name, found, unit=" s") for name, found in gaps.items()]


def gap_warning(name: str, longest: Mapping[int, float], *, unit: str) -> str:
    """Return the warning about a clock's gaps, given the longest one by episode number."""
    return (
        f"{name} has gaps in {text.some_episodes(longest)}, of up to {max(longest.values()):.3g}"
        f"{unit}. A window across one spans more time than it seems to: split those episodes "
        "there, or leave them out with --episodes."
    )


def describe_turned(findings: Mapping[int, Sequence[Finding]], source: Source) -> list[str]:
    """Return a message on the files that state an orientation, and on what is done with them."""
    cases = [
        f"{camera} in {text.some_episodes(found, source.unit)}"
        for camera, found in _by_subject(findings, "turned").items()
    ]
    outcome = (
        "They are turned upright, before any --rotate or --flip. To keep the stored pixels, give "
        "--source-arg upright=false."
        if is_upright(source)
        else "The stored pixels are used, without that turn. To turn them upright, give "
        "--source-arg upright=true, which encodes those episodes again."
    )
    stated = f"The files of {' and of '.join(cases)} say that their frames are rotated or flipped."
    return [f"{stated} {outcome}"] if cases else []


def _by_subject(
    findings: Mapping[int, Sequence[Finding]], kind: str
) -> dict[str, dict[int, float]]:
    """Return the seconds of the findings of one kind, by subject and then by episode number."""
    grouped: dict[str, dict[int, float]] = defaultdict(dict)
    for number, found in findings.items():
        for finding in found:
            if finding.kind == kind:
                grouped[finding.subject][number] = finding.seconds
    return dict(sorted(grouped.items()))
