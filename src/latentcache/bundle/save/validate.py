"""Running a trained policy on cached samples, before it is exported."""

import itertools
from collections.abc import Collection, Iterator

import numpy as np
from torch import nn

from latentcache._util import text
from latentcache._util.types import Array, Json
from latentcache.bundle import module_state
from latentcache.bundle.policy import Policy, seeded
from latentcache.encoders.compare import RowError
from latentcache.errors import BundleError
from latentcache.sampling.backend import Batch
from latentcache.sampling.samples import Samples

_BATCH_SIZE, _MOST_COMPARED, _MOST_SCORED = 32, 256, 4096
_TOLERANCE = 1e-4


def check_stateless(policy: Policy, samples: Samples, ignore: Collection[str]) -> Policy:
    """Returns it with the type of input that it takes. Raises if it remembers its calls."""
    batch = next(_batches(samples, 1))
    try:
        first = policy.act_seeded(batch)
    except BundleError:
        if policy.weights_dtype == policy.contract.input_dtype:
            raise
        policy = policy.like(policy.module, input_dtype=policy.weights_dtype)
        first = policy.act_seeded(batch)
    before = module_state.counters(policy.module, ignore)
    is_steady = RowError(first).add(policy.act_seeded(batch)).relative <= _TOLERANCE
    moved = dict(module_state.counters(policy.module, ignore).items() - before.items())
    if moved or not is_steady:
        cause = "it answers one input in two ways, even with torch's seed fixed"
        if is_steady:
            cause = (
                f"{text.listing(moved)} changes with each (add it to `ignore` if it only counts)"
            )
        raise BundleError(
            f"The policy keeps state between calls, which no replay can check: {cause}. Give it "
            "its history as an input, and draw any noise from torch's own generator."
        )
    return policy


def require_same_actions(trained: Policy, other: nn.Module, samples: Samples) -> None:
    """A limit that is seldom reached would not show in the two recorded samples."""
    copy = trained.like(other)
    for batch in _batches(samples, _MOST_COMPARED):
        error = RowError(trained.act_seeded(batch)).add(copy.act_seeded(batch)).relative
        if error > _TOLERANCE:
            raise BundleError(
                f"The exported policy's actions differ from the trained one's, by a relative error "
                f"of {error:.2g}. They depend on something that `build` does not give, such as a "
                "global variable or an ignored attribute. Make that an argument or an attribute."
            )


def score(policy: Policy, samples: Samples, mean: Array) -> Json:
    """Root mean squared errors of the first action, in the dataset's units.

    `mean` is training's, flat. The held-out episodes' own would know what no policy can.
    """
    predicted, recorded = [], []
    with seeded(policy.device):
        for batch in _batches(samples, _MOST_SCORED):
            predicted.append(policy.act(batch)[:, 0])
            recorded.append(policy.recorded_actions(batch)[:, 0])
    ours, theirs = (np.concatenate(each).astype(float) for each in (predicted, recorded))
    bound = samples._bound
    return {
        "episodes": text.spans(bound.spec.snapshot.numbers[bound.episodes].tolist()),
        "columns": policy.contract.actions,
        "samples": len(ours),
        "error": float(np.sqrt(np.square(ours - theirs).mean())),
        "error_of_the_mean": float(
            np.sqrt(np.square(theirs.reshape(len(theirs), -1) - mean).mean())
        ),
    }


def _batches(samples: Samples, most: int) -> Iterator[Batch]:
    size = min(_BATCH_SIZE, most)
    return itertools.islice(samples.batches(size, world_size=1), most // size)
