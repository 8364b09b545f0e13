"""The sampler against a plain loop over frames, on random episodes and fields.

The first value of every latent is `1000 * episode + frame`, so a goal shows where it came from.
"""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import builders
import latentcache as lc
from latentcache.sampling import transform
from latentcache.store import parts
from support import gather

rows = st.fixed_dictionaries(
    {
        "key": st.sampled_from(["latents", "action", ["action"], ["action", "latents"]]),
        "normalize": st.sampled_from([None, "zscore", "minmax"]),
        "nan": st.sampled_from(["drop", "drop", "mask", -3.0]),
    }
)
offsets = st.one_of(
    st.integers(-3, 3),
    st.lists(st.integers(-5, 5), min_size=1, max_size=4),
    st.builds(lambda start, n: range(start, start + n), st.integers(-4, 2), st.integers(1, 4)),
)
windows = st.builds(
    lambda row, at, block: lc.Window(**row, offsets=at, block=block),
    rows,
    offsets,
    st.sampled_from([None, None, 1, 3]),
)
KINDS = ["uniform", "geometric", "final", "current", "random"]
choices = st.fixed_dictionaries(
    {
        "max_steps": st.sampled_from([None, 1, 3]),
        "stride": st.integers(1, 3),
        "mix": st.none()
        | st.sets(st.sampled_from(KINDS), min_size=1).map(lambda s: dict.fromkeys(s, 1 / len(s))),
        "discount": st.just(0.6),
    }
)
ways = st.fixed_dictionaries(
    {"batch_size": st.sampled_from([1, 3, 64]), "reuse": st.booleans()},
    optional={"prefetch": st.just(2), "seed": st.integers(0, 9)},
).flatmap(lambda way: st.sampled_from([way, way | {"numpy": True}, way | {"resident": True}]))


@contextmanager
def random_cache(lengths, width, seed, shard_bytes):
    """Yields it with the arrays that went in. One action value in thirty is NaN."""
    rng = np.random.default_rng(seed)
    shape = sum(lengths), width
    latents, action = rng.normal(5, 2, (2, *shape)).astype(np.float32)
    latents[:, 0] = [1000 * e + t for e, length in enumerate(lengths) for t in range(length)]
    action[:, :2][rng.random((shape[0], 2)) < 1 / 30] = np.nan
    cuts = np.cumsum(lengths)[:-1]
    with tempfile.TemporaryDirectory() as scratch:
        files = builders.write_flat_npy(Path(scratch, "flat"), latents, action, np.array(lengths))
        with mock.patch.object(parts, "SHARD_BYTES", shard_bytes):
            lc.import_latents(files, Path(scratch, "cache"), format="flat-npy", progress=False)
        arrays = {"latents": np.split(latents, cuts), "action": np.split(action, cuts)}
        yield lc.open(Path(scratch, "cache")), arrays


class Plain:
    """What a field serves, worked out for one sample at a time."""

    def __init__(self, field, arrays, training):
        self.field = field
        self.keys = [field.key] if isinstance(field.key, str) else field.key
        self.views = [self._scaled(arrays[key], training) for key in self.keys]

    def _scaled(self, episodes, training):
        seen = np.concatenate([episodes[e] for e in training]).astype(float)
        low, high = np.nanmin(seen, 0), np.nanmax(seen, 0)
        centre, spread = {
            None: (0, 1),
            "zscore": (np.nanmean(seen, 0), np.nanstd(seen, 0)),
            "minmax": ((high + low) / 2, (high - low) / 2),
        }[self.field.normalize]
        return [(each - centre) / spread for each in episodes]

    def row(self, e, t):
        views = [view[e][min(max(t, 0), len(view[e]) - 1)] for view in self.views]
        return views[0] if isinstance(self.field.key, str) else np.stack(views)

    def spoils(self, e, frames):
        return self.field.nan == "drop" and any(np.isnan(self.row(e, t)).any() for t in frames)

    def window_frames(self, t):
        at = t + np.array(self.field.offsets)
        return at[..., None] + np.arange(self.field.block) if self.field.block else at

    def window(self, e, t):
        frames = self.window_frames(t)
        taken = np.array([self.row(e, each) for each in frames.ravel()])
        lead = np.shape(self.field.offsets)
        return (
            taken.reshape(*lead, -1) if self.field.block else taken.reshape(lead + taken[0].shape)
        )

    def check(self, name, sample, expected):
        if self.field.nan == "mask":
            np.testing.assert_array_equal(sample[f"{name}_is_nan"], np.isnan(expected), strict=True)
        fill = {"drop": np.inf, "mask": 0}.get(self.field.nan, self.field.nan)
        assert sample[name].shape == expected.shape
        np.testing.assert_allclose(sample[name], np.nan_to_num(expected, nan=fill), 1e-5, 1e-5)


def possible_goals(choice, t, length):
    """Steps and frames, by kind. A random goal may be anywhere, and is left out."""
    stride, most = choice["stride"], choice["max_steps"] or length
    steps = [k for k in range(1, most + 1) if k == 1 or t + k * stride < length]
    ahead = [(k, t + k * stride) for k in steps]
    final = [(-((t + 1 - length) // stride), length - 1)]
    kinds = dict(zip(KINDS, [ahead, ahead, final, [(0, t)], []], strict=True))
    return [goal for kind in choice["mix"] or ["uniform"] for goal in kinds[kind]]


@pytest.mark.heavy
@settings(max_examples=200)
@given(
    st.lists(st.integers(1, 14), min_size=1, max_size=5),
    st.sampled_from([2, 70]),
    st.integers(0, 99),
    st.booleans(),
    st.lists(windows, min_size=1, max_size=2),
    rows,
    choices,
    st.booleans(),
    st.booleans(),
    ways,
)
def test_samples_equal_a_plain_loop(
    lengths, width, seed, is_large, windows, row, choice, pad, is_val, way
):
    lengths = [20, *lengths, 18]
    fields = {f"window{at}": window for at, window in enumerate(windows)}
    fields |= {"where": lc.Goal("latents", **choice), "goal": lc.Goal(**row, **choice)}
    held_out = list(range(1, len(lengths), 2))
    with (
        random_cache(lengths, width, seed, 100 if is_large else 1 << 30) as (cache, arrays),
        # So these few rows go the way of wide ones.
        mock.patch.object(transform, "_CHUNK_BYTES", 2000 if is_large else 1 << 20),
    ):
        train, val = cache.split(val=held_out)
        side = val if is_val else train
        plain = {name: Plain(field, arrays, train.episodes) for name, field in fields.items()}
        expected, dropped = [], {"edges": 0, "nan": 0, "missing": 0}
        for e in side.episodes:
            for t in range(lengths[e]):
                taken = {name: plain[name].window_frames(t).ravel() for name in list(fields)[:-2]}
                taken["goal"] = [frame for _, frame in possible_goals(choice, t, lengths[e])]
                if not pad and not all(0 <= f < lengths[e] for fs in taken.values() for f in fs):
                    dropped["edges"] += 1
                elif any(plain[name].spoils(e, frames) for name, frames in taken.items()):
                    dropped["nan"] += 1
                else:
                    expected.append((e, t))
        if not expected:
            with pytest.raises(lc.UsageError, match="No episode can serve|NaN"):
                side.samples(fields, edges="pad" if pad else "drop")
            return

        samples = side.samples(fields, edges="pad" if pad else "drop")
        found = gather(samples, **way)

    frames = list(zip(found["episode"].tolist(), found["frame"].tolist(), strict=True))
    assert sorted(frames) == expected
    assert samples.dropped == dropped
    for at, (e, t) in enumerate(frames):
        sample = {name: column[at] for name, column in found.items()}
        for name in list(fields)[:-2]:
            plain[name].check(name, sample, plain[name].window(e, t))
            if pad:
                wanted = plain[name].window_frames(t)
                outside = (wanted < 0) | (wanted >= lengths[e])
                np.testing.assert_array_equal(sample[f"{name}_is_pad"], outside, strict=True)
        check_goal(sample, choice, lengths, side.episodes, plain["goal"])


def check_goal(sample, choice, lengths, episodes, plain):
    e, t, steps = sample["episode"], sample["frame"], sample["goal_offset"]
    goal = divmod(int(sample["where"][0]), 1000)
    plain.check("goal", sample, plain.row(*goal))
    assert goal[0] in episodes and steps == sample["where_offset"]
    is_pad = sample.get("goal_is_pad", False)
    if choice["mix"]:
        is_here = goal == (e, t)
        assert (sample["goal_reward"], sample["goal_mask"]) == ((0, 0) if is_here else (-1, 1))
        if "random" in choice["mix"] and steps == (0 if is_here else -1):
            assert not is_pad
            return
    last = lengths[e] - 1
    possible = [(k, (e, min(f, last)), f > last) for k, f in possible_goals(choice, t, last + 1)]
    assert (steps, goal, is_pad) in possible
