"""Runs competing measurements in alternation, so that a busy spell on the machine affects all."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping

Measure = Callable[[], float]


def take_turns(contenders: Mapping[str, Measure], rounds: int) -> dict[str, list[float]]:
    """Measure every contender once in each round, and return each one's results.

    The order is reversed from one round to the next. An extra first round warms up, and is
    discarded.
    """
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name in list(contenders)[:: 1 if turn % 2 else -1]:
            results[name].append(contenders[name]())
    return {name: values[1:] for name, values in results.items()}


def rate_of(counts: Iterator[int], seconds: float = 1.5) -> Measure:
    """Return a function that measures items per second. `counts` yields batch sizes endlessly."""

    def measure() -> float:
        started, total = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            total += next(counts)
        return total / elapsed

    return measure


def timed(work: Callable[[], object]) -> float:
    """Return the number of seconds that `work` takes."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def spread(values: list[float], style: str) -> str:
    """Format the median and the range of `values`, using the format specification `style`."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:{style}} ({low:{style}} to {high:{style}})"


def print_table(
    results: Mapping[str, list[float]],
    subject: str,
    unit: str,
    style: str = ",.0f",
    *,
    inverse: bool = False,
) -> None:
    """Print a Markdown table of each contender's median and range, and its ratio with `subject`.

    Each ratio is taken within one round. It is the subject's result divided by the contender's, or
    the reverse with `inverse`.
    """
    heading = f"this over {subject}" if inverse else f"{subject} over this"
    print(f"\n| | {unit} | {heading} |\n|---|--:|--:|")
    for name, values in results.items():
        ratios = [ours / theirs for ours, theirs in zip(results[subject], values, strict=True)]
        ratios = [1 / ratio for ratio in ratios] if inverse else ratios
        ratio = "" if name == subject else spread(ratios, ".3g")
        print(f"| {name} | {spread(values, style)} | {ratio} |", flush=True)
