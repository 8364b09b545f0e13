"""The simulated GPU refuses what CUDA refuses. The tests marked `cuda` hold on a real one too."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from simulated_cuda import simulate

MIXTURES = {
    "sum": lambda gpu, cpu: gpu + cpu,
    "in place": lambda gpu, cpu: cpu.add_(gpu),
    "list": lambda gpu, cpu: torch.cat([gpu[:2], cpu]),
    "out": lambda gpu, cpu: torch.exp(gpu, out=cpu),
    "weights": lambda gpu, cpu: nn.Linear(3, 1)(gpu),
    "input": lambda gpu, cpu: nn.Linear(3, 1).cuda()(cpu),
    "index": lambda gpu, cpu: cpu[gpu.long()],
    "masked values": lambda gpu, cpu: gpu.__setitem__(gpu > 0, cpu),
}
ON_THE_GPU = {
    "single number": lambda gpu, cpu: gpu * cpu[0],
    "index": lambda gpu, cpu: gpu[cpu.long()],
    "NumPy index": lambda gpu, cpu: gpu[np.array([0, 1, 2])],
    "copy": lambda gpu, cpu: torch.empty_like(gpu).copy_(cpu),
    "to a tensor": lambda gpu, cpu: cpu.to(gpu),
    "as_tensor": lambda gpu, cpu: torch.as_tensor(cpu, device=gpu.device),
    "new_tensor": lambda gpu, cpu: gpu.new_tensor(cpu.numpy()),
    "view": lambda gpu, cpu: gpu.view(torch.uint8).view(torch.float32),
    "deep copy": lambda gpu, cpu: copy.deepcopy(gpu),
    "other thread": lambda gpu, cpu: ThreadPoolExecutor(1).submit(cpu.cuda).result(),
}


@pytest.mark.cuda
@pytest.mark.parametrize("name", MIXTURES)
def test_mixing_devices_fails(name):
    with pytest.raises(RuntimeError, match="device"):
        MIXTURES[name](torch.ones(3, device="cuda"), torch.ones(3))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ON_THE_GPU)
def test_what_cuda_allows_gives_a_tensor_on_the_gpu(name):
    cpu = torch.ones(3)

    result = ON_THE_GPU[name](torch.ones(3, device="cuda"), cpu)

    assert (str(result.device), str(cpu.device)) == ("cuda:0", "cpu")
    assert result.cpu().numpy().tolist() == [1, 1, 1]


@pytest.mark.cuda
@pytest.mark.parametrize("convert", [torch.Tensor.numpy, np.asarray, lambda t: np.ones(3) * t])
def test_numpy_cannot_read_the_gpu(convert):
    with pytest.raises(TypeError):
        convert(torch.ones(6).to("cuda")[:3])


@pytest.mark.cuda
def test_the_gpu_has_its_own_autocast_and_generator():
    torch.manual_seed(0)
    before, gpu, cpu = torch.get_rng_state(), torch.randn(2, 2, device="cuda"), torch.ones(2, 2)

    with torch.autocast("cuda", torch.bfloat16):
        assert ((gpu @ gpu).dtype, (cpu @ cpu).dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(gpu.cpu(), torch.randn(2, 2))


def test_a_stream_must_wait_for_another_and_record_its_use():
    with simulate():
        with torch.cuda.stream(side := torch.cuda.Stream()):
            too_early = side.record_event()
            made = torch.ones(3, device="cuda")
        own = torch.cuda.current_stream()

        own.wait_event(too_early)
        with pytest.raises(RuntimeError, match="before it waited"):
            made.sum()
        own.wait_event(side.record_event())
        with pytest.raises(RuntimeError, match="without record_stream"):
            made.sum()
        made.record_stream(own)
        assert made.sum().item() == 3


def test_a_non_blocking_copy_must_be_waited_for():
    with simulate():
        copied = torch.ones(3, device="cuda").to("cpu", non_blocking=True)

        with pytest.raises(RuntimeError, match="non-blocking copy"):
            copied.numpy()
        torch.cuda.current_stream().record_event().synchronize()
        assert copied.numpy().sum() == 3


def test_gpus_are_apart_and_end_with_the_block():
    with simulate(gpus=2) as machine:
        second = torch.ones(3, device="cuda:1")
        assert machine.contexts == {1}
        with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
            second + torch.ones(3, device="cuda")
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            second.to("cuda:2")

    assert not torch.cuda.is_available()
