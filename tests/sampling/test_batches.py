"""How batches are delivered: to ranks, after a restart, ahead of time, and to a device."""

import json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import latentcache as lc
from support import gather, needs_cuda

FIELDS = {
    "z": lc.Window("latents", range(30)),
    "a": lc.Window("action", [0, 2], normalize="zscore"),
    "goal": lc.Goal("latents", max_steps=4),
}
TRAINER = """
import json, os, sys
from pathlib import Path
import torch.distributed as dist
import latentcache as lc

cache, out, steps = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo")
samples = lc.open(cache).samples({"goal": lc.Goal("latents", max_steps={0: 2, 0.5: 9})})
batches, seen = samples.batches(4, seed=7, epoch=0, prefetch=2), []
if (out / "state.json").exists():
    batches.load_state_dict(json.loads((out / "state.json").read_text()))
dist.barrier()
for batch in batches:
    seen.append([batch[name].tolist() for name in ("episode", "frame", "goal_offset")])
    (out / f"{dist.get_world_size()}-{dist.get_rank()}.json").write_text(json.dumps(seen))
    if dist.get_rank() == 0:
        (out / "state.json").write_text(json.dumps(batches.state_dict()))
    dist.barrier()
    if len(seen) == steps:
        os._exit(0)
"""


@pytest.mark.heavy
def test_a_torchrun_of_two_that_stops_mid_epoch_is_finished_by_one(flat_cache, tmp_path):
    cache = flat_cache(30, 20, 41)
    (tmp_path / "train.py").write_text(TRAINER)

    for processes, steps in ((2, 5), (1, 99)):
        launch = f"--nproc-per-node={processes} --local-addr=127.0.0.1 --rdzv-backend=c10d"
        launch += " --rdzv-endpoint=127.0.0.1:0 train.py"
        subprocess.run(
            [
                sys.executable,
                "-m",
                "torch.distributed.run",
                *launch.split(),
                cache.path,
                ".",
                str(steps),
            ],
            cwd=tmp_path,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            check=True,
            timeout=120,
        )

    zero, one, rest = (
        json.loads((tmp_path / f"{n}.json").read_text()) for n in ("2-0", "2-1", "1-0")
    )
    steps = [batch for pair in zip(zero, one, strict=True) for batch in pair] + rest
    whole = gather(cache.samples({"g": lc.Goal("latents", max_steps={0: 2, 0.5: 9})}), seed=7)
    seen = np.concatenate(steps, axis=1)
    assert len(zero) == 5 and seen.shape == (3, 88) == (3, len(set(zip(*seen[:2], strict=True))))
    np.testing.assert_array_equal(seen, [whole["episode"], whole["frame"], whole["g_offset"]])


def test_a_state_carries_on_across_epochs_batch_sizes_and_a_move(flat_cache, tmp_path):
    cache = flat_cache(40, 45)
    whole = gather(cache.samples(FIELDS), seed=3, epochs=3)["goal"]
    batches = cache.samples(FIELDS).batches(9, seed=3, epochs=3)
    for _ in range(3):
        next(batches)
    state = json.loads(json.dumps(batches.state_dict()))

    moved = (
        lc.open(shutil.move(cache.path, tmp_path / "moved")).samples(FIELDS).batches(5, epochs=3)
    )
    moved.load_state_dict(state)

    rest = [batch["goal"] for batch in moved]
    assert len(moved) == len(rest) == 12
    np.testing.assert_array_equal(torch.cat(rest), whole[27:])


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda make: make(40, 45).select([1]).samples(FIELDS), "the episodes"),
        (lambda make: make(40, 45, edit=lambda z, _: z[3].fill(9)).samples(FIELDS), "rows of lat"),
        (lambda make: make(40, 45).samples(FIELDS | {"goal": lc.Goal("latents")}), "field goal"),
        (
            lambda make: make(40, 45).samples(FIELDS | {"goal": lc.Goal(["latents"], max_steps=4)}),
            "field goal",
        ),
        (lambda make: make(40, 45).samples(FIELDS, edges="pad"), "edges"),
    ],
)
def test_a_state_refuses_other_samples(other, cause, flat_cache):
    state = flat_cache(40, 45).samples(FIELDS).batches(4).state_dict()
    batches = other(flat_cache).batches(4)

    with pytest.raises(lc.MismatchError, match=f"What differs: .*{cause}"):
        batches.load_state_dict(state)
    with pytest.raises(lc.UsageError, match="no state"):
        batches.load_state_dict({"model": state})


@pytest.mark.heavy
@pytest.mark.parametrize("size", [1, 2, 12, 13, 14, 23])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_an_unshuffled_pass_serves_every_sample_once_in_equal_batch_counts(
    size, batch_size, flat_cache
):
    samples = flat_cache(size).samples({"z": lc.Window("latents")})

    ranks = [samples.batches(batch_size, shuffle=False, rank=r, world_size=3) for r in range(3)]
    steps = list(zip(*ranks, strict=True))

    assert [t for step in steps for b in step for t in b["frame"].tolist()] == list(range(size))
    assert {len(rank) for rank in ranks} == {len(steps)}


@pytest.mark.parametrize("options", [{}, {"prefetch": 2}, {"resident": True}, {"numpy": True}])
def test_a_kept_batch_never_changes(options, flat_cache):
    samples = flat_cache(90).samples(FIELDS)
    expected, kept = gather(samples), []

    for at, batch in enumerate(samples.batches(5, **options)):
        kept += [batch] * (at % 2)
        for values in () if at % 2 else batch.values():
            values[:] = 0

    for name, values in expected.items():
        wanted = values[np.arange(61) // 5 % 2 == 1]
        np.testing.assert_array_equal(np.concatenate([batch[name] for batch in kept]), wanted)


def test_buffers_are_reused_on_request(flat_cache):
    batches = list(flat_cache(90).samples(FIELDS).batches(5, reuse=True))

    assert len({batch["z"].data_ptr() for batch in batches}) == 1


def test_a_dropped_iterator_stops_its_thread_and_an_error_reaches_the_loop(flat_cache):
    cache = flat_cache(90)
    batches = cache.samples(FIELDS).batches(5, prefetch=2)
    next(batches)
    del batches
    assert not [t for t in threading.enumerate() if t.name.startswith("latentcache-prefetch")]

    batches = cache.samples(FIELDS).batches(5, prefetch=2)
    shutil.rmtree(cache.path)
    with pytest.raises(lc.CacheError):
        next(batches)


@pytest.mark.heavy
def test_numpy_batches_import_no_torch(flat_cache):
    program = (
        "import sys, latentcache as lc\n"
        "samples = lc.open(sys.argv[1]).samples({'a': lc.Window('action', normalize='minmax')})\n"
        "print(next(samples.batches(3, numpy=True, shuffle=False))['a'][:, 0].tolist())\n"
        "print('torch' in sys.modules)"
    )

    printed = subprocess.check_output(
        [sys.executable, "-c", program, flat_cache(3).path], text=True
    )

    assert printed.splitlines() == ["[-1.0, 0.0, 1.0]", "False"]


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_a_device_gets_what_the_cpu_gets(device, resident, flat_cache):
    """The meta device has shapes and types, but no values."""
    samples = flat_cache(40, 45).samples(FIELDS | {"g": lc.Goal("action", mix="random")})

    pairs = zip(
        samples.batches(8, device=device, resident=resident), samples.batches(8), strict=True
    )

    for there, here in pairs:
        torch.testing.assert_close(there, {name: t.to(device) for name, t in here.items()})
