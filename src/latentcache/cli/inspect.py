"""The commands that look at a dataset or at its latents: `inspect` and `report`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import latentcache as lc
from latentcache._util import text
from latentcache.cli import output
from latentcache.cli.app import START, command, read_pairs

_MOST_LINES, _MOST_TASKS = 20, 8


def _inspection(found: "lc.Inspection") -> Iterator[str]:
    yield f"{text.one_line(found.source)}: {found.format} {found.version}".rstrip()
    yield _extent(found)
    if found.splits:
        splits = (f"{text.one_line(name)} ({count:,})" for name, count in found.splits.items())
        yield f"Splits: {', '.join(splits)}"
    cameras = [
        (
            name,
            (", ".join(f"{h}x{w}" for h, w in sizes[:3]) or "-") + (", ..." if sizes[3:] else ""),
        )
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


def _extent(found: "lc.Inspection") -> str:
    """Return one line with the numbers of episodes and frames, and the frame rate."""
    parts = [text.count(found.episodes, found.unit)]
    if found.unit == "episode" and found.lengths:
        low, middle, high = found.lengths
        each = f"{low:,}" if low == high else f"{low:,} to {high:,}, median {middle:,}"
        rates = {"stated": found.fps, "measured": found.measured_fps}
        known = [f"{rate:g} fps {how}" for how, rate in rates.items() if rate]
        parts += [f"{text.count(found.frames, 'frame')} ({each} each)", *(known or ["no rate"])]
    return ", ".join(parts)


def _more(lines: Sequence[object], most: int) -> list[str]:
    """Return a line that counts what was left out after the first `most`, if anything was."""
    hidden = len(lines) - most
    return [f"... and {hidden:,} more, which --json lists"] if hidden > 0 else []


def _report(made: "lc.Report") -> Iterator[str]:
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


@command(_inspection, START)
def inspect(
    source: str,
    /,
    *,
    source_arg: list[str] | None = None,
    cameras: str | None = None,
    episodes: str | None = None,
    deep: bool = False,
) -> object:
    """Show what a dataset holds, what is wrong with it, and how to encode it.

    The exit status is 1 if a problem is found.

    Args:
        source: The dataset's file or folder, or hf://OWNER/NAME.
        source_arg: KEY=VALUE for the dataset's reader. Repeat the flag for each.
        cameras: The cameras to check, such as top,wrist. The default is all of them.
        episodes: The episodes to check, such as 0:50 or 3,7,20:. The default is all of them, or
            the first three of a dataset on the Hub.
        deep: Decode every frame, to find damage, black or frozen cameras, and duplicate episodes.

    Example:
        latentcache inspect data --deep
    """
    args = read_pairs("--source-arg", source_arg)
    return lc.inspect(source, source_args=args, cameras=cameras, episodes=episodes, deep=deep)


@command(_report, START)
def report(
    cache: Path, /, *, out: Path, target: list[str] | None = None, source: str | None = None
) -> object:
    """Write an HTML page that helps you choose which of a cache's latents to train on.

    The page shows whether the latents are healthy, and how well they predict states and actions.

    Args:
        cache: The cache's folder.
        out: The HTML file to write.
        target: A column to predict. Repeat the flag for several. The default is the columns whose
            names mark them as states or actions.
        source: The dataset's present path, if it has moved. The page shows some of its frames.

    Example:
        latentcache report cache --out report.html
    """
    return lc.report(cache, out, targets=target, source=source)
