"""An iterator of batches after Ctrl-C, and in a forked child."""

import os
import signal
import warnings

import pytest

import latentcache as lc
from latentcache.sampling.backend import Backend

FIELDS = {"z": lc.Window("latents", range(30)), "goal": lc.Goal("latents", max_steps=4)}


def listed(batch):
    return {name: values.tolist() for name, values in batch.items()}


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_go_on_where_they_were_interrupted(flat_cache, monkeypatch, prefetch):
    samples = flat_cache(50, 41).samples(FIELDS)
    options = {"epochs": 2, "numpy": True, "rank": 1, "world_size": 2}
    expected = list(map(listed, samples.batches(3, **options)))
    cast, calls = Backend.cast, iter(range(1000))

    def interrupted_cast(*arguments):
        if next(calls) in (0, 1, 4, 9):
            raise KeyboardInterrupt
        return cast(*arguments)

    monkeypatch.setattr(Backend, "cast", interrupted_cast)
    batches, seen, interruptions = samples.batches(3, prefetch=prefetch, **options), [], 0
    while True:
        state = batches.state_dict()
        try:
            seen.append(listed(next(batches)))
        except KeyboardInterrupt:
            interruptions += 1
            assert batches.state_dict() == state
        except StopIteration:
            break

    assert seen == expected
    assert interruptions == 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_prefetched_batches_raise_in_a_forked_child_and_go_on_in_the_parent(flat_cache):
    samples = flat_cache(50, 41).samples(FIELDS)
    expected = list(map(listed, samples.batches(3, numpy=True)))
    batches = samples.batches(3, numpy=True, prefetch=2)
    next(batches)

    with warnings.catch_warnings(action="ignore"):  # Python warns of forking beside a thread.
        child = os.fork()
    if not child:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            with pytest.raises(lc.UsageError, match="forked child"):
                list(batches)
            batches.load_state_dict(batches.state_dict())
            status = int(list(map(listed, batches)) != expected[1:])
        finally:
            os._exit(status)

    assert os.waitpid(child, 0)[1] == 0
    assert list(map(listed, batches)) == expected[1:]
