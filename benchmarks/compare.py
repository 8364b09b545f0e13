"""Paired measurements: contenders take turns, so that a noisy moment hits all of them."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping

Measure = Callable[[], float]


def take_turns(contenders: Mapping[str, Measure], rounds: int) -> dict[str, list[float]]:
    """Measure each once a round, reversing the order every round, after a round to warm up."""
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name in list(contenders)[:: 1 if turn % 2 else -1]:
            results[name].append(contenders[name]())
    return {name: values[1:] for name, values in results.items()}


def rate_of(counts: Iterator[int], seconds: float = 1.5) -> Measure:
    """Items a second from an endless iterator of batch sizes."""

    def measure() -> float:
        started, total = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            total += next(counts)
        return total / elapsed

    return measure


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def spread(values: list[float], style: str) -> str:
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
    """Print medians with ranges, and each row's ratio with the subject within a round."""
    heading = f"this over {subject}" if inverse else f"{subject} over this"
    print(f"\n| | {unit} | {heading} |\n|---|--:|--:|")
    for name, values in results.items():
        ratios = [ours / theirs for ours, theirs in zip(results[subject], values, strict=True)]
        ratios = [1 / ratio for ratio in ratios] if inverse else ratios
        ratio = "" if name == subject else spread(ratios, ".3g")
        print(f"| {name} | {spread(values, style)} | {ratio} |", flush=True)
