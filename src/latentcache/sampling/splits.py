"""Chooses the validation episodes, and warns of copies, which would leak into validation."""

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.errors import UsageError, warn
from latentcache.sampling.rng import draw, keys
from latentcache.store.snapshot import Snapshot


def validation_mask(
    snapshot: Snapshot, positions: Array, fraction: float, seed: int, repeats: int
) -> Array:
    """Return, for each episode, whether it is in the validation split.

    The answer follows from the episode's own uid, so adding or removing others does not change it.
    A copy takes the answer of its original. `repeats` counts the earlier splits with this seed
    that the episodes came out of, whose draws must not be used again.
    """
    if not 0 < fraction < 1:
        raise UsageError(
            f"val cannot be {fraction!r}. Give a fraction between 0 and 1, or a list of episodes."
        )
    if len(positions) < 2:
        raise UsageError("A split needs at least two episodes. Encode or select more.")
    uids = _original_uids(snapshot, positions)
    if (uids == uids[0]).all():  # Copies of a single episode cannot all stay on one side.
        uids = snapshot.uids[positions]
    key = keys("split", seed, repeats) if repeats else keys("split", seed)
    scores = draw(key[0], uids) / 2**32
    mask: Array = scores < fraction
    if mask.all() or not mask.any():
        empty = "training" if mask.all() else "validation"
        mask ^= uids == uids[np.abs(scores - fraction).argmin()]  # Move the one that came closest.
        warn(
            f"With val={fraction} and seed={seed}, none of {len(uids)} episodes falls to {empty}, "
            "so it takes the nearest. That one may change sides when episodes are added."
        )
    return mask


def warn_of_copies(snapshot: Snapshot, positions: Array, held_out: Array) -> None:
    """Warn if some of the episodes are exact copies of others, and say where the split put them."""
    originals = _first_identical(snapshot, positions)
    is_copy = originals != np.arange(len(positions))
    if not is_copy.any():
        return
    is_apart = held_out != held_out[originals]
    named = is_apart if is_apart.any() else is_copy
    found = (
        f"The dataset holds exact copies: {snapshot.name_episodes(positions[named])} of "
        f"{snapshot.name_episodes(positions[originals[named]])}"
    )
    effect = (
        "They lie on both sides of this split, so validation will look better than it is."
        if is_apart.any()
        else "Each copy is on the same side of the split as its original, where it counts twice."
    )
    copies = text.spans(snapshot.numbers[positions[is_copy]].tolist())
    warn(f"{found}. {effect} To leave the copies out, first `select` all but {copies}.")


def _first_identical(snapshot: Snapshot, positions: Array) -> Array:
    """Return, for each episode, the index of the first one with the same columns and frames."""
    identity = snapshot.table["content"][positions]
    first = _first_equal(identity)
    if (first == np.arange(len(first))).all():  # Usually the columns already tell them apart.
        return first
    uids = snapshot.uids[positions]
    is_comparable = np.full(len(uids), snapshot.manifest.source["imported"])
    for stream in snapshot.manifest.streams.values():
        if stream.camera:
            index = snapshot.folder.read_table(stream.index)
            _, ours, lines = np.intersect1d(uids, index["episode"], True, return_indices=True)
            inputs = np.zeros((len(uids), index["input"].shape[1]), np.uint8)
            inputs[ours] = index["input"][lines]
            identity, is_comparable[ours] = np.hstack([identity, inputs]), True
    # If no frames of an episode were encoded, only `encode` could tell whether it is a copy.
    originals = np.where(is_comparable, 0, _original_uids(snapshot, positions))
    return _first_equal(np.hstack([identity, originals[:, None].view(np.uint8)]))


def _original_uids(snapshot: Snapshot, positions: Array) -> Array:
    """Return each episode's uid, or that of its original if it was recorded as a copy."""
    uids: Array = snapshot.uids[positions]
    if "copy_of" not in snapshot.table:
        return uids
    originals = snapshot.table["copy_of"][positions]
    return np.where(originals, originals, uids)


def _first_equal(rows: Array) -> Array:
    """Return, for each row of a uint8 matrix, the index of the first row that equals it."""
    whole_rows = np.ascontiguousarray(rows).view(f"V{rows.shape[1]}").ravel()
    _, first, inverse = np.unique(whole_rows, return_index=True, return_inverse=True)
    result: Array = first[inverse]
    return result
