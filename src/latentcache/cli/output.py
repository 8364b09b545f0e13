"""Results as lines for people, or as JSON for programs.

Everything is printed as plain text with control characters escaped, since names and reasons
come from users' files.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TypeVar

from latentcache import text

if TYPE_CHECKING:
    from latentcache.demo import DemoResult
    from latentcache.pipeline.result import BuildResult
    from latentcache.pipeline.status import Status
    from latentcache.pipeline.upkeep import Collected
    from latentcache.pipeline.verify import Verification

Result = TypeVar("Result")


def say(message: str) -> None:
    print(text.printable(message), file=sys.stderr, flush=True)


def show_json(value: object) -> None:
    print(json.dumps(value, default=str))


def finish(result: Result, describe: Callable[[Result], Iterable[str]], as_json: bool) -> int:
    """Print a command's result to stdout, and return its exit status."""
    outcome: Any = result
    if as_json:
        fields = outcome if isinstance(outcome, dict) else asdict(outcome)
        show_json(fields | ({"ok": outcome.ok} if hasattr(outcome, "ok") else {}))
    else:
        print(text.printable("\n".join(describe(result))))
    return 0 if getattr(outcome, "ok", True) else 1


def build(result: "BuildResult", verb: str = "Encoded") -> Iterator[str]:
    episodes = text.count(result.encoded, "episode")
    frames = f"{text.count(result.frames, 'frame')}, " if result.frames else ""
    copied = [f"Columns changed in {text.count(result.copied, 'episode')}."] * bool(result.copied)
    skipped = f", skipped {len(result.skipped):,}" if result.skipped else ""
    if result.dry_run:
        yield f"Would encode {episodes}, reuse {result.reused:,} and skip {len(result.skipped):,}."
        yield from (f"  {line}" for line in text.by_reason(result.reasons))
        yield from (f"  recipe: {line}" for line in result.recipe_changes)
        yield from copied
        yield f"Disk: {text.size(result.new_bytes)}, of {text.size(result.free_bytes)} free."
        yield f"Time: about {text.duration(result.seconds)}, for {result.frames:,} frames."
        yield f"Keys: {text.listing(result.keys)}"
        return
    work = f" ({frames}{text.size(result.new_bytes)}) in {text.duration(result.seconds)}"
    rate = f", {text.rate(result.frames / result.seconds)} frames/s" if result.frames else ""
    done = f"{verb} {episodes}{work}{rate}" if result.encoded else f"{verb} no episodes"
    yield f"{done}; reused {result.reused:,}{skipped}."
    yield from copied
    state = "Published" if result.published else "Nothing new to publish. Still"
    yield f"{state} version {result.version}: {text.listing(result.keys)}"


def imported(result: "BuildResult") -> Iterator[str]:
    return build(result, "Imported")


def status(report: "Status") -> Iterator[str]:
    if report.version is None:
        yield report.path
    else:
        fps = f", {report.source['fps']:g} fps" if report.source["fps"] else ""
        yield (
            f"{report.path}: version {report.version}, {text.count(report.episodes, 'episode')}, "
            f"{text.count(report.frames, 'frame')}"
        )
        yield f"Source: {report.source['path']} ({report.source['format']}{fps})"
        for name, recipe in report.encoders.items():
            size = "x".join(map(str, recipe["size"] or ()))
            pool = f"pool {recipe['pool']}" if recipe["pool"] else ""
            kind = recipe.get("config", {}).get("model_type")
            resize = f"{recipe['fit']} to {size}" if size else "no resize"
            parts = kind, resize, pool, f"computed in {recipe['precision']}"
            yield f"Encoder {name}: {', '.join(filter(None, parts))}"
        yield ""
        rows = [
            (key, f"{s['dtype']} {s['shape']}", f"{s['episodes']:,}", text.size(s["bytes"]))
            for key, s in report.streams.items()
        ]
        yield from _table(("key", "row", "episodes", "size"), rows, left=2)
    yield from _section("Notes", report.notes)
    yield from _section("Not checked", report.unchecked)
    yield from _section("Problems", report.problems)
    if report.ok:
        yield "\nNothing partial or stale was found."


def verification(report: "Verification") -> Iterator[str]:
    yield (
        f"Checked {text.count(report.files, 'file')} ({text.size(report.bytes)}) of version "
        f"{report.version}."
    )
    if report.reencoded:
        rows = [
            (
                c["key"],
                str(c["episode"]),
                f"{c['absolute_error']:.2g}",
                f"{c['relative_error']:.2g}",
            )
            for c in report.reencoded
        ]
        yield from _table(("encoded again", "episode", "absolute error", "relative"), rows, left=1)
    yield from _section("Problems", report.problems)
    if report.ok:
        yield "All is well."


def dropped(result: dict[str, list[str]]) -> Iterator[str]:
    if result["dropped"]:
        yield f"Dropped {text.listing(result['dropped'])}. `latentcache gc` frees the disk space."
    else:
        yield "Dropped the unfinished build."


def collected(result: "Collected") -> Iterator[str]:
    if result.running:
        yield f"Deleted nothing, as a build is running:{text.bullets(result.running)}"
        return
    verb = "Would delete" if result.dry_run else "Deleted"
    yield (
        f"{verb} {text.count(result.files, 'file')} ({text.size(result.bytes)}). Versions "
        f"removed: {text.spans(result.versions)}. Kept: {text.spans(result.kept)}."
    )


def demo(result: "DemoResult") -> Iterator[str]:
    successes = {"trained on the cache": result.successes, "random": result.random_successes}
    rows = [(name, f"{count} of {result.trials}") for name, count in successes.items()]
    yield from _table(("policy", "reached the target"), rows, left=1)
    yield ""
    rates = {"from the cache": result.cached_rate, "encoding at every step": result.live_rate}
    rows = [(name, f"{rate:,.0f}") for name, rate in rates.items()]
    yield from _table(("training", "samples/s"), rows, left=1)
    yield f"\nSpeed-up: {result.speedup:,.0f}x. Rollouts: {result.picture}"


def _section(title: str, lines: Sequence[str]) -> Iterator[str]:
    if lines:
        yield f"\n{title}:{text.bullets(lines)}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], *, left: int) -> Iterator[str]:
    """The first `left` columns are aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = enumerate(zip(row, widths, strict=True))
        yield "  ".join(cell.ljust(w) if at < left else cell.rjust(w) for at, (cell, w) in cells)
