"""Measures what each option of the sampler costs, on the samples of `benchmarks.sampling`.

It compares the rate of each option, and of mixtures, with the plain rate. A mixture's caches hold
the same episodes between them, and each has its own statistics. It then measures how start-up and
memory grow with ten times the frames, given a filter and a weight for each frame.
"""

import tempfile
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import latentcache as lc
from benchmarks.compare import print_table, rate_of, spread, take_turns, timed
from benchmarks.datasets import EPISODES, random_rows, reference_latents
from benchmarks.sampling import FIELDS, endless
from tests import builders

ACTION_OPTIONS = {
    "`dims`": {"dims": [1, 0]},
    '`join="concat"`': {"key": ["action", "action"], "join": "concat"},
    "`relative_to`": {"relative_to": "action", "absolute": [1]},
}
"""Each of these changes the field of future actions."""


def imported(files: Path, cache: Path) -> lc.Cache:
    lc.import_latents(files, cache, format="flat-npy", progress=False)
    return lc.open(cache)


def divided(files: Path, root: Path, count: int) -> list[lc.Cache]:
    """Divide the episodes of `flat-npy` files among `count` caches."""
    latents, actions = (np.load(files / f"{name}.npy", "r") for name in ("latents", "actions"))
    caches, start = [], 0
    for part, lengths in enumerate(np.array_split(np.load(files / "ep_len.npy"), count)):
        rows = slice(start, start := start + lengths.sum())
        own = builders.write_flat_npy(root / f"flat-{part}", latents[rows], actions[rows], lengths)
        caches.append(imported(own, root / str(part)))
    return caches


def by_frame(cache: lc.Cache) -> dict[str, object]:
    """Return a `where` that keeps a random half of the frames, and a random weight for each."""
    lengths = {episode: cache.length(episode) for episode in cache.episodes}
    values = np.random.default_rng(0).random(len(lengths) + max(lengths.values()) + 1)
    return {
        "where": lambda episode: values[episode : episode + lengths[episode]] < 0.5,
        "weights": lambda episode: values[episode + 1 : episode + 1 + lengths[episode]],
    }


def contenders(cache: lc.Cache, parts: list[list[lc.Cache]]) -> dict[str, Iterator[int]]:
    found: dict[str, lc.Samples | lc.Mixture] = {"plain": cache.samples(FIELDS)}
    for name, options in ACTION_OPTIONS.items():
        action = lc.Window(
            **{"key": "action", "offsets": range(5), "normalize": "zscore"} | options
        )
        found[name] = cache.samples(FIELDS | {"real_action": action})
    found["`Task`"] = cache.samples(FIELDS | {"task": lc.Task()})
    for name, function in by_frame(cache).items():
        found[f"`{name}`, by frame"] = cache.samples(FIELDS, **{name: function})
    for caches in parts:
        datasets = {str(number): each.samples(FIELDS) for number, each in enumerate(caches)}
        weights = {name: 1 + int(name) % 3 for name in datasets}
        found[f"a mixture of {len(caches)} caches"] = lc.mix(datasets, weights)
    return {name: endless(samples) for name, samples in found.items()}


def narrow_cache(root: Path, longer: int) -> lc.Cache:
    """Make a cache with episodes `longer` times PushT's. Its rows are narrow, to save disk."""
    lengths = np.random.default_rng(0).integers(50, 201, EPISODES) * longer
    rows = random_rows(int(lengths.sum()), 2)
    stats = {"action_mean": [0, 0], "action_std": [1, 1]}
    files = builders.write_flat_npy(root / "flat", rows, rows.astype(np.float32), lengths, stats)
    return imported(files, root / "cache")


def print_growth(caches: list[lc.Cache]) -> None:
    print("\n| Frames | Options | Start-up, seconds | Bytes a frame, held | At the peak |")
    print("|--:|---|--:|--:|--:|")
    for cache in caches:
        frames, both = sum(map(cache.length, cache.episodes)), by_frame(cache)
        for options in (both, {"weights": both["weights"]}):

            def start(cache: lc.Cache = cache, options: dict = options) -> lc.Samples:
                samples = cache.samples(FIELDS, **options)
                next(samples.batches(1024))
                return samples

            seconds = [timed(start) for _ in range(3)]
            tracemalloc.start()
            samples = start()
            held, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            del samples
            names = " and ".join(f"`{name}`" for name in options)
            memory = f"{held / frames:.1f} | {peak / frames:.1f}"
            print(f"| {frames:,} | {names} | {spread(seconds, '.2f')} | {memory} |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        files = reference_latents(root / "flat")
        parts = [divided(files, root / f"parts-{count}", count) for count in (2, 50)]
        streams = contenders(imported(files, root / "cache"), parts)
        results = take_turns({name: rate_of(each, 0.5) for name, each in streams.items()}, rounds=9)
        print_table(results, "plain", "samples/s", inverse=True)
        print_growth([narrow_cache(root / f"longer-{longer}", longer) for longer in (1, 10)])


if __name__ == "__main__":
    main()
