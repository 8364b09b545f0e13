"""Prints each command's result, as lines for people or as JSON for programs.

Everything is printed as plain text with control characters escaped, since names and reasons
come from users' files.
"""

import json
import logging
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import latentcache as lc
from latentcache._util import text
from latentcache._util.progress import say

if TYPE_CHECKING:
    from latentcache.demo import DemoResult


def show_json(value: object) -> None:
    # One write keeps the line whole when several ranks share an unbuffered stdout.
    print(json.dumps(value, default=str) + "\n", end="", flush=True)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"[{record.relativeCreated / 1000:6.1f} s] {record.getMessage()}")


@contextmanager
def logging_to_stderr(verbose: bool) -> Iterator[None]:
    """If `verbose`, print the library's log meanwhile, with the seconds since the start."""
    logger, handler = logging.getLogger("latentcache"), _StderrHandler()
    level = logger.level
    if verbose:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def finish(result: Any, describe: Callable[[Any], Iterable[str]], as_json: bool) -> int:
    """Print a command's result to stdout, and return its exit status."""
    if as_json:
        fields = result if isinstance(result, dict) else asdict(result)
        show_json(fields | ({"ok": result.ok} if hasattr(result, "ok") else {}))
    else:
        print(text.printable("\n".join(describe(result))))
    return 0 if getattr(result, "ok", True) else 1


def build(result: "lc.BuildResult", verb: str = "Encoded") -> Iterator[str]:
    unit, seconds = result.unit, text.duration(result.seconds)
    episodes, item = text.count(result.encoded, unit), "frame" if unit == "episode" else unit
    counts = [(result.frames if unit == "episode" else 0, item), (result.texts, "text")]
    amounts = [text.count(*count) for count in counts if count[0]]
    notes = [f"Columns changed in {text.count(result.copied, unit)}."] if result.copied else []
    if result.trimmed:
        notes.append(
            f"Trimmed {text.count(sum(result.trimmed.values()), 'frame')} from the ends of "
            f"segments, to fit whole clips and latents, in {text.episode_list(result.trimmed)}."
        )
    skipped = f", skipped {len(result.skipped):,}" if result.skipped else ""
    if result.dry_run:
        yield f"Would encode {episodes}, reuse {result.reused:,} and skip {len(result.skipped):,}."
        yield from (f"  {line}" for line in text.by_reason(result.reasons, unit))
        yield from (f"  recipe: {line}" for line in result.recipe_changes)
        yield from notes
        yield f"Disk: {text.size(result.new_bytes)}, of {text.size(result.free_bytes)} free."
        yield f"Time: about {seconds}, for {' and '.join(amounts) or episodes}."
        yield f"Keys: {text.listing(result.keys)}"
        return
    work = f" ({', '.join([*amounts, text.size(result.new_bytes)])}) in {seconds}"
    rate = f", {text.rate(result.frames / result.seconds)} {item}s/s" if result.frames else ""
    done = f"{verb} {episodes}{work}{rate}" if result.encoded else f"{verb} no {unit}s"
    yield f"{done}; reused {result.reused:,}{skipped}."
    yield from notes
    if result.waiting:
        yield f"Other shards have {text.count(result.waiting, unit)} to check. The last publishes."
        return
    state = "Published" if result.published else "Nothing new to publish. Still"
    yield f"{state} version {result.version}: {text.listing(result.keys)}"


def imported(result: "lc.BuildResult") -> Iterator[str]:
    return build(result, "Imported")


def exported(result: "lc.ExportResult") -> Iterator[str]:
    files = [*result.written, *result.unchanged]
    named = text.listing(files) if len(files) <= 5 else text.count(len(files), "file")
    yield f"Exported {named} ({text.size(result.bytes)}) to {result.folder}."
    if result.unchanged or result.removed:
        yield (
            f"Wrote {len(result.written):,}, found {len(result.unchanged):,} up to date, and "
            f"removed {len(result.removed):,} of the last export."
        )


def status(report: "lc.Status") -> Iterator[str]:
    if report.version is None:
        yield report.path
    else:
        fps = f", {report.source['fps']:g} fps" if report.source["fps"] else ""
        unit = report.source.get("unit", "episode")
        frames = f", {text.count(report.frames, 'frame')}" if unit == "episode" else ""
        episodes = text.count(report.episodes, unit)
        yield f"{report.path}: version {report.version}, {episodes}{frames}"
        place = text.one_line(report.source.get("hub") or report.source["path"])
        yield f"Source: {place} ({report.source['format']}{fps})"
        yield from (
            f"Encoder {name}: {text.recipe(each)}" for name, each in report.encoders.items()
        )
        yield ""
        rows = [
            (key, f"{s['dtype']} {s['shape']}", f"{s['episodes']:,}", text.size(s["bytes"]))
            for key, s in report.streams.items()
        ]
        yield from table(("key", "row", f"{unit}s", "size"), rows, left=2)
    yield from section("Notes", report.notes)
    yield from section("Not checked", report.unchecked)
    yield from section("Problems", report.problems)
    yield from section("To bring it up to date, run", report.commands)
    if report.ok:
        yield "\nNothing partial or stale was found."


def verification(report: "lc.Verification") -> Iterator[str]:
    if report.version:
        yield (
            f"Checked {text.count(report.files, 'file')} ({text.size(report.bytes)}) of version "
            f"{report.version}."
        )
    yield from report.restored
    for name, episodes in report.repaired.items():
        again = f", and made {text.episode_list(episodes)} again" if episodes else ""
        yield f"Mended {name}{again}."
    errors = ("absolute_error", "relative_error")
    for compared, names, header in (
        (report.reencoded, ("key", "episode"), ("encoded again", "episode")),
        (report.against, ("part",), ("reference",)),
    ):
        rows = [[*(str(c[n]) for n in names), *(f"{c[e]:.2g}" for e in errors)] for c in compared]
        if rows:
            yield from table((*header, "absolute error", "relative"), rows, left=1)
    yield from section("Problems", report.problems)
    if report.ok:
        yield "All is well."


def dropped(result: dict[str, list[str]]) -> Iterator[str]:
    if result["dropped"]:
        yield f"Dropped {text.listing(result['dropped'])}. `latentcache gc` frees the disk space."
    else:
        yield "Dropped the unfinished build."


def collected(result: "lc.GcResult") -> Iterator[str]:
    if result.running:
        yield f"Deleted nothing, as a build is running:{text.bullets(result.running)}"
        return
    verb = "Would delete" if result.dry_run else "Deleted"
    yield (
        f"{verb} {text.count(result.files, 'file')} ({text.size(result.bytes)}). Versions "
        f"removed: {text.spans(result.versions)}. Kept: {text.spans(result.kept)}."
    )


def bundle(report: "lc.BundleReport") -> Iterator[str]:
    yield f"{report.path}: {text.count(report.files, 'file')}, {text.size(report.bytes)}"
    columns: dict[str, Callable[[dict[str, Any]], Any]] = {
        "policy": lambda p: p["label"],
        "held-out error": lambda p: p["held_out"] and f"{p['held_out']['error']:.3g}",
        "of the mean": lambda p: p["held_out"] and f"{p['held_out']['error_of_the_mean']:.3g}",
        "step": lambda p: p.get("latency") and f"{1000 * p['latency']:,.1f} ms",
        "budget": lambda p: p["step_hz"] and f"{1000 / p['step_hz']:,.1f} ms",
        "size": lambda p: text.size(p["bytes"]),
        "encoder": lambda p: text.size(p["encoder_bytes"]),
    }
    shown = {title: cell for title, cell in columns.items() if any(map(cell, report.policies))}
    if rows := [[cell(policy) or "-" for cell in shown.values()] for policy in report.policies]:
        yield ""
        yield from table(list(shown), rows, left=1)
    yield from section("Notes", report.notes)
    yield from section("Problems", report.problems)
    if report.changed or report.missing or report.unexpected:
        yield "\nCopy the bundle again, and keep other files outside it."
    elif report.ok and report.replayed:
        latents, actions = (
            max(policy[name] or 0 for policy in report.policies)
            for name in ("latent_error", "action_error")
        )
        yield (
            "\nThe files are whole, and recorded pixels replay: the relative error is "
            f"{latents:.2g} in latents and {actions:.2g} in actions."
        )
    elif report.ok:
        yield "\nThe files are whole. --trust-code also replays the policies, and times them."


def demo(result: "DemoResult") -> Iterator[str]:
    successes = {"trained on the cache": result.successes, "random": result.random_successes}
    rows = [(name, f"{count} of {result.trials}") for name, count in successes.items()]
    yield from table(("policy", "reached the target"), rows, left=1)
    yield ""
    rates = {"from the cache": result.cached_rate, "encoding at every step": result.live_rate}
    rows = [(name, f"{rate:,.0f}") for name, rate in rates.items()]
    yield from table(("training", "samples/s"), rows, left=1)
    yield f"\nSpeed-up: {result.speedup:,.0f}x. Rollouts: {result.picture}"
    yield f"Try: latentcache bundle check {shlex.quote(str(result.bundle))} --trust-code"


def section(title: str, lines: Sequence[str]) -> Iterator[str]:
    """Yield a title with its indented lines, or nothing if there are none."""
    if lines:
        yield f"\n{title}:{text.bullets(lines)}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], *, left: int) -> Iterator[str]:
    """Yield a table's lines. The first `left` columns are aligned left, and the others right."""
    header, *rows = (list(map(text.one_line, row)) for row in (header, *rows))
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = enumerate(zip(row, widths, strict=True))
        padded = (cell.ljust(w) if at < left else cell.rjust(w) for at, (cell, w) in cells)
        yield "  ".join(padded).rstrip()
