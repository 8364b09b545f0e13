"""Mix the samples of several datasets, after checking that they belong in one batch."""

import math
from collections.abc import Mapping
from numbers import Real

import numpy as np

from latentcache._util import text
from latentcache._util.types import Json, to_builtin
from latentcache.encoders import compare
from latentcache.encoders.recipes import recipe_differences
from latentcache.errors import MismatchError, UsageError, warn
from latentcache.sampling.backend import Backend
from latentcache.sampling.mixture.samples import Mixture
from latentcache.sampling.rng import RngContext
from latentcache.sampling.samples import Samples
from latentcache.store.snapshot import StoredKey


def mix(datasets: Mapping[str, Samples], weights: Mapping[str, float] | None = None) -> Mixture:
    """Mix the samples of several datasets, to train on all of them at once.

    The datasets must have fields of the same names and shapes, but each may read its own keys.
    Each is normalised with its own statistics, unless you give their fields the same `Stats`.

    Within a dataset, no sample repeats until all have been served, even across epochs. A dataset
    that has `weights` of its own is drawn by those instead.

    Args:
        datasets: The `Samples` of each dataset, under a name of your choice. `batch["dataset"]` is
            the position of a sample's dataset in this dict.
        weights: A number of 0 or more for each name. Divided by their sum, they are the datasets'
            fractions of the samples. The default is the datasets' sizes, so that an epoch serves
            every sample once.

    Returns:
        A `Mixture`. Call its `batches` or `dataset` to train. If the datasets' frame rates differ,
        there is a warning, since an offset in frames then means another time in each.

    Raises:
        MismatchError: A field's latents come from different recipes. The message says how they
            differ.
        UsageError: The datasets' batches differ in their names, shapes or types, a field is called
            `dataset`, or the weights cannot be used.

    Example:
        cache, fields = lc.open("cache"), {"context": lc.Window("dino/top", [-1, 0])}
        sim, real = cache.select([0, 1, 2, 3]).samples(fields), cache.select([4, 5]).samples(fields)
        mixed = lc.mix({"sim": sim, "real": real}, weights={"sim": 1, "real": 3})
        next(mixed.batches(64))["dataset"]  # about 16 zeros and 48 ones
    """
    datasets = dict(datasets) if isinstance(datasets, Mapping) else {}
    are_valid = all(isinstance(n, str) and isinstance(s, Samples) for n, s in datasets.items())
    if not (datasets and are_valid):
        raise UsageError(
            "Give the datasets as a dict of names and the results of `cache.samples`, such as "
            '{"sim": sim.samples(fields), "real": real.samples(fields)}.'
        )
    numbers = _weights_in_order(datasets, weights)
    _require_same_recipes(datasets)
    _require_same_entries(datasets)
    _warn_of_frame_rates(datasets)
    return Mixture(datasets, numbers)


def _weights_in_order(datasets: Mapping[str, Samples], weights: object) -> list[float]:
    if weights is None:
        return [len(samples) for samples in datasets.values()]
    if not isinstance(weights, Mapping) or set(weights) != set(datasets):
        given = text.listing(map(str, weights)) if isinstance(weights, Mapping) else "no names"
        raise UsageError(
            f"The datasets are {text.listing(datasets)}, and the weights have {given}. Give a dict "
            "with a weight for each dataset."
        )
    numbers = [to_builtin(weights[name]) for name in datasets]
    for name, number in zip(datasets, numbers, strict=True):
        if not (isinstance(number, Real) and 0 <= float(number) < math.inf):
            raise UsageError(
                f"The weight of {name!r} cannot be {number!r}. Give a finite number of 0 or more."
            )
    if not any(numbers):
        raise UsageError("Every dataset's weight is 0. Give at least one a weight above 0.")
    return list(map(float, numbers))


def _require_same_recipes(datasets: Mapping[str, Samples]) -> None:
    """Check that each part of each field holds latents of one recipe, in all the datasets."""
    firsts: dict[tuple[str, int], tuple[str, StoredKey]] = {}
    unknown: dict[tuple[str, int], str] = {}
    for name, samples in datasets.items():
        for field, transform in samples._query.transforms.items():
            for part, view in enumerate(transform.views):
                stored = view.store.stored
                if not stored.stream.encoder:
                    unknown[field, part] = f"{stored.key} in {name!r}"
                    continue
                first_name, first = firsts.setdefault((field, part), (name, stored))
                if differences := _differences(first, stored):
                    raise MismatchError(
                        f"The field {field!r} would mix latents of different recipes. From "
                        f"{first.key} in {first_name!r} to {stored.key} in {name!r}, this "
                        f"changes:{text.bullets(differences)}\n"
                        "Encode both datasets with the same encoder and options."
                    )
    for place in sorted(unknown.keys() & firsts.keys()):
        name, stored = firsts[place]
        warn(
            f"{unknown[place]} has no recipe, so it cannot be compared with {stored.key} in "
            f"{name!r}. Make sure that the same encoder made both."
        )


def _differences(first: StoredKey, other: StoredKey) -> list[str]:
    """Say how the encoders of two keys differ."""
    if found := recipe_differences(_description(first), _description(other)):
        return found
    # A recipe does not cover a user's own code, so compare the outputs for the fixed input too.
    ours, theirs = first.stream, other.stream
    if not (ours.canary and theirs.canary) or _canary_input(first) != _canary_input(other):
        return []
    expected, actual = (
        key.snapshot.folder.read_table(canary)[key.output]
        for key, canary in ((first, ours.canary), (other, theirs.canary))
    )
    if expected.shape != actual.shape:
        return ["the canary: the encoders' outputs for a fixed input differ in shape"]
    error = compare.relative_error(actual, expected)
    if error > max(_canary_tolerance(first), _canary_tolerance(other)):
        how = f"by a relative error of {error:.2g}"
        return [f"the canary: the encoders' outputs for a fixed input differ {how}"]
    return []


def _canary_tolerance(stored: StoredKey) -> float:
    """Return the error that rounding on another machine explains in this key's canary."""
    entry = stored.snapshot.manifest.encoders[stored.stream.encoder or ""]
    precision = entry.hint.get("precision", {}).get(stored.stream.kind, "float32")
    # In a recipe of latentcache 0.1, only `runtime` shows that the model has half precision.
    return compare.canary_tolerance("bfloat16" if "runtime" in entry.recipe else precision)


def _description(stored: StoredKey) -> Json:
    """Return a key's recipe, with the output, the options and the parent that also shape it."""
    stream, snapshot = stored.stream, stored.snapshot
    recipe = snapshot.manifest.encoders[stream.encoder or ""].recipe
    options = {name: stream.reads.get(name) or recipe.get(name) for name in ("size", "prompt")}
    description = recipe | options | {"output": stored.output}
    if parent := stream.parent:
        key = next(
            k for k, at in snapshot.keys.items() if at == (parent["stream"], parent["tensor"])
        )
        if (parent_rows := snapshot.stored_key(key)).stream.encoder:
            description["parent"] = _description(parent_rows)
    return description


def _canary_input(stored: StoredKey) -> object:
    """Return what decides the fixed input, besides the recipe."""
    size = _description(stored)["size"] or stored.stream.frame_size
    return size, stored.stream.reads.get("example")


def _require_same_entries(datasets: Mapping[str, Samples]) -> None:
    """Check that the datasets' batches have the same names, shapes and types."""
    (first_name, first), *others = ((name, _entries(each)) for name, each in datasets.items())
    if "dataset" in first:
        raise UsageError("The batches of a mixture already have `dataset`. Rename that field.")
    for name, entries in others:
        differences = [
            f"{entry}: {first.get(entry, 'absent')} in {first_name!r}, and "
            f"{entries.get(entry, 'absent')} in {name!r}"
            for entry in first | entries
            if first.get(entry) != entries.get(entry)
        ]
        if differences:
            raise UsageError(
                f"These datasets give different batches:{text.bullets(differences)}\n"
                "Give them the same fields and `edges`. Where the shapes differ, choose offsets, "
                "`dims`, `tokens` or `latents` that make them equal."
            )


def _entries(samples: Samples) -> dict[str, str]:
    """Describe each entry of a batch, as in `float32 [B, 5, 2]`."""
    zero = np.zeros(1, np.int64)
    context, backend = RngContext(0, 0, zero, 1, math.inf), Backend("float32", samples._readahead)
    [batch] = samples._query.batches(zero, context, backend)
    return {
        name: "a list of strings"
        if isinstance(values, list)
        else f"{values.dtype} [{', '.join(['B', *map(str, values.shape[1:])])}]"
        for name, values in batch.items()
    }


def _warn_of_frame_rates(datasets: Mapping[str, Samples]) -> None:
    names_by_rate: dict[str, list[str]] = {}
    for name, samples in datasets.items():
        if fps := samples._query.spec.snapshot.manifest.source["fps"]:
            names_by_rate.setdefault(f"{fps:.4g}", []).append(name)
    if len(names_by_rate) > 1:
        rates = (f"{rate} fps in {text.listing(names)}" for rate, names in names_by_rate.items())
        warn(
            f"The datasets have different frame rates: {'; '.join(rates)}. Offsets count frames, "
            "so give each dataset offsets that span the same time."
        )
