"""Runs a trained policy on cached samples, to check it and to score it before it is exported."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
from torch import nn

from latentcache._util import text
from latentcache._util.types import Array, Json
from latentcache.bundle import module_state
from latentcache.bundle.policy import PolicyCaller, seeded
from latentcache.encoders.compare import RowError
from latentcache.errors import BundleError
from latentcache.sampling.backend import Batch
from latentcache.sampling.samples import Samples

_BATCH_SIZE, _MOST_COMPARED, _MOST_SCORED = 32, 256, 4096  # These count samples.
_TOLERANCE = 1e-4


def check_stateless(policy: PolicyCaller, samples: Samples, ignore: Collection[str]) -> None:
    """Call the policy twice on one sample, and raise if it remembers the first call.

    If the policy fails on float32 inputs, this changes `policy.contract` to give it inputs with
    the dtype of its weights.
    """
    batch = next(_batches(samples, 1))
    try:
        first = policy.act_seeded(batch)
    except BundleError:
        if policy.weights_dtype == policy.contract.input_dtype:
            raise
        policy.contract = replace(policy.contract, input_dtype=policy.weights_dtype)
        first = policy.act_seeded(batch)
    before = module_state.counters(policy.module, ignore)
    if RowError(first).add(policy.act_seeded(batch)).relative > _TOLERANCE:
        cause = "it answers one input in two ways, even with torch's seed fixed"
    elif changed := dict(module_state.counters(policy.module, ignore).items() - before.items()):
        cause = f"{text.listing(changed)} changes with each (add it to `ignore` if it only counts)"
    else:
        return
    raise BundleError(
        f"The policy keeps state between calls, which no replay can check: {cause}. Give it "
        "its history as an input, and draw any noise from torch's own generator."
    )


def require_same_actions(trained: PolicyCaller, rebuilt: nn.Module, samples: Samples) -> None:
    """Raise if a rebuilt module acts differently from the trained one.

    The recording's two samples are too few for this. They would miss a difference that seldom
    matters, such as a limit to which actions are clipped.
    """
    copy = replace(trained, module=rebuilt)
    for batch in _batches(samples, _MOST_COMPARED):
        error = RowError(trained.act_seeded(batch)).add(copy.act_seeded(batch)).relative
        if error > _TOLERANCE:
            raise BundleError(
                f"The exported policy's actions differ from the trained one's, by a relative error "
                f"of {error:.2g}. They depend on something that `build` does not give, such as a "
                "global variable or an ignored attribute. Make that an argument or an attribute."
            )


def score(policy: PolicyCaller, samples: Samples, mean: Array) -> Json:
    """Return the root mean square error of the first predicted action, in the dataset's units.

    The baseline beside it always predicts `mean`, the flattened mean action of training. The mean
    of the held-out episodes would be unfair, as no policy can know it.
    """
    predictions, targets = [], []
    with seeded(policy.device):
        for batch in _batches(samples, _MOST_SCORED):
            predictions.append(policy.act(batch)[:, 0])
            targets.append(policy.target_actions(batch)[:, 0])
    target = np.concatenate(targets).astype(float)
    query = samples._query
    return {
        "episodes": text.spans(query.spec.snapshot.numbers[query.episodes].tolist()),
        "columns": policy.contract.actions,
        "samples": len(target),
        "error": _root_mean_square(np.concatenate(predictions) - target),
        "error_of_the_mean": _root_mean_square(target.reshape(len(target), -1) - mean),
    }


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.square(values).mean()))


def _batches(samples: Samples, most: int) -> Iterator[Batch]:
    """Yield batches of up to `most` samples in all, however many ranks the training has."""
    size = min(_BATCH_SIZE, most)
    return itertools.islice(samples.batches(size, world_size=1), most // size)
