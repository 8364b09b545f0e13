"""The commands that look at a dataset, or at its latents."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import latentcache as lc
from latentcache._util import text
from latentcache.cli import output
from latentcache.cli.app import JsonFlag, app, read_pairs

if TYPE_CHECKING:
    from latentcache.inspection import Inspection
    from latentcache.reporting import Report

_MOST_LINES, _MOST_TASKS = 20, 8


@app.command(sort_key=1.5)
def inspect(
    source: str,
    /,
    *,
    source_arg: list[str] | None = None,
    cameras: str | None = None,
    episodes: str | None = None,
    deep: bool = False,
    json: JsonFlag = False,
) -> int:
    """Show what a dataset holds, and what is wrong with it. Exits 1 if it finds a problem.

    Parameters
    ----------
    source
        A dataset's file or folder, or hf://OWNER/NAME.
    source_arg
        KEY=VALUE for the source's reader. May be repeated.
    cameras
        Comma-separated cameras. Default: all.
    episodes
        As for encode. Default: all, and from the Hub the first three.
    deep
        Decode every frame, to find damage, black or frozen cameras, and duplicate episodes.
    """
    args = read_pairs("--source-arg", source_arg)
    found = lc.inspect(source, source_args=args, cameras=cameras, episodes=episodes, deep=deep)
    return output.finish(found, _inspection, json)


@app.command(sort_key=4.5)
def report(
    cache: Path,
    /,
    *,
    out: Path,
    target: list[str] | None = None,
    source: str | None = None,
    json: JsonFlag = False,
) -> int:
    """Write one HTML page on a cache's latents: their health, and which predict state and action.

    Parameters
    ----------
    cache
        The cache's folder.
    out
        The page's file.
    target
        A column to predict. May be repeated. Default: those named as states and actions are.
    source
        Where the dataset is now, for the frames on the page.
    """
    return output.finish(lc.report(cache, out, targets=target, source=source), _report, json)


def _inspection(found: "Inspection") -> Iterator[str]:
    yield f"{text.one_line(found.source)}: {found.format} {found.version}".rstrip()
    yield _extent(found)
    if found.splits:
        splits = (f"{text.one_line(name)} ({count:,})" for name, count in found.splits.items())
        yield f"Splits: {', '.join(splits)}"
    cameras = [
        (name, ", ".join([f"{h}x{w}" for h, w in sizes[:3]] + ["..."] * (len(sizes) > 3)) or "-")
        for name, sizes in found.cameras.items()
    ]
    columns = [
        (name, f"{c['dtype']} {c['shape']}", *("-" if v is None else f"{v:.5g}" for v in ends))
        for name, c in found.columns.items()
        for ends in [(c["min"], c["max"])]
    ]
    tasks = [(f'"{text.shorten(task)}"', f"{count:,}") for task, count in found.tasks.items()]
    for header, rows, left, most in (
        (("camera", "height x width"), cameras, 2, len(cameras)),
        (("column", "row", "least", "greatest"), columns, 2, len(columns)),
        (("task", f"{found.unit}s"), tasks, 1, _MOST_TASKS),
    ):
        if rows:
            yield ""
            yield from output.table(header, rows[:most], left=left)
            yield from _more(rows, most)
    for title in ("notes", "warnings", "problems"):
        lines = list(map(text.one_line, getattr(found, title)))
        yield from output.section(title.title(), [*lines[:_MOST_LINES], *_more(lines, _MOST_LINES)])
    yield ""
    if found.ok:
        yield f"No problem found in {text.count(found.inspected, found.unit)}."
    if found.cache_bytes:
        sizes = (f"{text.size(size)} with {pool}" for pool, size in found.cache_bytes.items())
        yield f"DINOv2-small's latents at 224 pixels would take, by --pool: {', '.join(sizes)}."
    yield (
        f"Run, or time it with --dry-run:\n  {found.command}"
        if found.command
        else "Nothing can be encoded as it is."
    )


def _extent(found: "Inspection") -> str:
    parts = [text.count(found.episodes, found.unit)]
    if found.unit == "episode" and found.lengths:
        low, middle, high = found.lengths
        each = f"{low:,}" if low == high else f"{low:,} to {high:,}, median {middle:,}"
        rates = {"stated": found.fps, "measured": found.measured_fps}
        known = [f"{rate:g} fps {how}" for how, rate in rates.items() if rate]
        parts += [f"{text.count(found.frames, 'frame')} ({each} each)", *(known or ["no rate"])]
    return ", ".join(parts)


def _more(lines: Sequence[object], most: int) -> list[str]:
    return [f"... and {len(lines) - most:,} more, which --json lists"] * (len(lines) > most)


def _report(made: "Report") -> Iterator[str]:
    if made.probes:
        targets = list(made.baseline)
        rows = [
            (key, *(f"{errors[name]:.2f}" if name in errors else "-" for name in targets))
            for key, errors in made.probes.items()
        ]
        rows.append(("(predicting the mean)", *["1.00"] * len(targets)))
        yield from output.table(("held-out error", *targets), rows, left=1)
        yield ""
    yield text.one_line(made.verdict)
    warnings = [f"{key}: {line}" for key, s in made.streams.items() for line in s["warnings"]]
    yield from output.section("Warnings", list(map(text.one_line, warnings)))
    yield from output.section("Notes", list(map(text.one_line, made.notes)))
    yield f"\nWrote {made.path}"
