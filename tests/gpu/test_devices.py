"""Choosing a device and exact kernels, and running out of memory."""

import os

import pytest
import torch
from torch import backends
from torch.backends import cudnn

import builders
import latentcache as lc
from latentcache.encoders.devices import pick_device, without_tf32
from latentcache.pipeline.executors import pool
from support import AT_SCALE, blocks, encode, expected_stamps, stamps

CUDA = torch.device("cuda")
HAS_PRECISION_FLAGS = torch.__version__ >= "2.9"
HOLDERS = ["", ".cudnn", ".cudnn.conv", ".cudnn.rnn", ".cuda.matmul", ".mkldnn.matmul"]
OLDER_FLAGS = [
    "backends.cuda.matmul.allow_tf32",
    "backends.cudnn.allow_tf32",
    "torch.get_float32_matmul_precision()",
]
NEWER_FLAGS = [f"backends{holder}.fp32_precision" for holder in HOLDERS if HAS_PRECISION_FLAGS]
PROGRAMS = [
    "pass",
    "backends.cuda.matmul.allow_tf32 = True",  # LeRobot's trainer does this.
    "backends.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium')",
    *(f"{flag} = '{value}'" for flag in NEWER_FLAGS for value in ("tf32", "ieee")),
]
"""The ways in which a training program may have set the flags, which CPU builds have too."""


def read(flag):
    try:
        return eval(flag)
    except RuntimeError:
        return "inconsistent"


@pytest.fixture(params=PROGRAMS)
def program(request):
    exec(request.param)
    yield
    torch.set_float32_matmul_precision("highest")
    for flag in NEWER_FLAGS:
        exec(f"{flag} = 'none'")
    backends.cudnn.allow_tf32 = True


def test_every_tf32_flag_is_off_within_the_block_and_restored_after_it(program):
    flags = OLDER_FLAGS + NEWER_FLAGS
    before, off = list(map(read, flags)), [False, False, "highest"] + ["ieee"] * len(NEWER_FLAGS)

    with pytest.raises(KeyError), without_tf32(CUDA):
        assert list(map(read, flags)) == off
        with cudnn.flags(enabled=False), without_tf32(CUDA):
            assert list(map(read, flags)) == off
        assert list(map(read, flags)) == off
        raise KeyError

    assert list(map(read, flags)) == before


@pytest.mark.skipif(not HAS_PRECISION_FLAGS, reason="torch 2.9 added these flags")
def test_a_flag_goes_on_following_the_general_one():
    with backends.flags(fp32_precision="tf32"), without_tf32(CUDA):
        pass

    assert backends.cuda.matmul.fp32_precision == "none"


@pytest.mark.cuda
def test_a_recurrent_layer_is_exact_on_the_gpu():
    """With TF32, which torch allows in cuDNN by default, the error is about 1e-4."""
    torch.manual_seed(0)
    lstm, inputs = torch.nn.LSTM(256, 256), torch.randn(8, 64, 256)
    expected = lstm(inputs)[0]

    with without_tf32(CUDA):
        found = lstm.cuda()(inputs.cuda())[0]

    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=1e-5)


def failing_above(count, fail):
    return lambda pixels: fail() if len(pixels) > count else blocks(pixels)


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 17.9 GiB, max allowed: 18.1 GiB).",
        "Invalid buffer size: 24.00 GiB",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_a_plain_error_about_memory_halves_the_batch(message, dataset, cache):
    def fail():
        raise RuntimeError(message)

    with pytest.warns(lc.LatentCacheWarning, match="out of memory. Going on with batches of 8"):
        encode(dataset, cache, failing_above(8, fail), batch_size=16)

    assert stamps(cache) == expected_stamps(builders.episodes(5, 8, 6, 7))


def test_another_error_does_not_halve_the_batch(dataset, cache):
    with pytest.raises(lc.EncoderError, match="negative dimension"):
        encode(dataset, cache, failing_above(7, lambda: torch.empty(-1)), batch_size=16)


@pytest.mark.cuda
def test_a_failed_allocation_on_the_gpu_halves_the_batch(dataset, cache):
    model = failing_above(8, lambda: torch.empty(1 << 50, device="cuda"))

    with pytest.warns(lc.LatentCacheWarning, match="cuda ran out of memory"):
        encode(dataset, cache, model, batch_size=16)

    assert stamps(cache) == expected_stamps(builders.episodes(5, 8, 6, 7))


def test_gpus_that_torch_cannot_use_give_one_warning_and_no_workers(source, cache, monkeypatch):
    """With too old a driver, torch counts the GPUs, and says that CUDA is not available."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(pool, "PoolExecutor", lambda _: pytest.fail("Workers were started."))

    with pytest.warns(lc.LatentCacheWarning, match="the device is cpu. Its driver") as caught:
        encode(source, cache, AT_SCALE, episodes="0:1")
    encode(source, cache, AT_SCALE, episodes="0:2", device="cpu")

    assert len(caught) == 1


def test_an_unmarked_test_and_its_child_processes_see_no_gpu():
    assert pick_device("auto").type == "cpu" and os.environ["CUDA_VISIBLE_DEVICES"] == ""
