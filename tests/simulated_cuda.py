"""Simulated CUDA devices, on which code fails wherever it would fail or race on real ones.

Within `simulate()`, torch reports a GPU, and `device="cuda"` works in every thread. The tensors
are really on the CPU, and each one's storage records the device that it stands for. These raise:

- An operation on tensors of different devices, apart from the mixtures that CUDA allows.
- Converting a tensor on a GPU to NumPy.
- Using a tensor on one stream before that stream has waited for the one that writes it, or without
  `record_stream`.
- Reading the result of a non-blocking copy to the CPU before waiting for it.

The kernels are the CPU's, so this shows nothing about speed, rounding, or operations that CUDA
lacks. Child processes see no simulated device.
"""

import re
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partialmethod
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
_RANDOM = re.compile("rand|normal|uniform|bernoulli|multinomial")
_NO_DATA = {"__len__", "size", "dim", "numel", "stride", "is_floating_point", "is_contiguous"}
_NO_DATA |= {"__set__", "__hash__", "untyped_storage"}
_NO_DATA |= {"_parse_to", "_has_compatible_shallow_copy_type"}
_ONLY_FIRST = {"view_as", "expand_as", "reshape_as"}
"""These take only the shape of their second tensor."""


class Stream:
    """A queue of operations. `done` has how many of each stream's come before this one's next."""

    def __init__(self, machine, device=None):
        self.machine, self.device = machine, machine.open(device)
        self.done = {self: 0}

    def record_event(self):
        return Event(self.machine, dict(self.done))

    def wait_event(self, event):
        _merge(self.done, event.done)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.record_event().synchronize()


@dataclass
class Event:
    machine: "Machine"
    done: dict

    def synchronize(self):
        _merge(self.machine.done, self.done)


@dataclass
class Memory:
    """Where a storage is, and which operation of which stream made it."""

    device: torch.device = CPU
    stream: Stream | None = None
    operation: int = 0
    is_pinned: bool = False
    recorded: set = field(default_factory=set)


class _Generator(torch.Generator):
    """A generator that gives other numbers for a seed on a GPU than on the CPU, as CUDA's do."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._offset = torch.device(device).type == "cuda"

    def manual_seed(self, seed):
        return super().manual_seed(seed + self._offset)


class _ThreadState(threading.local):
    """Each thread starts on GPU 0, and on each GPU's default stream."""

    def __init__(self):
        self.index, self.streams = 0, {}


class Machine(TorchFunctionMode):
    """The state of the simulated GPUs. It sees each torch call of the threads that enter it."""

    def __init__(self, gpus):
        super().__init__()
        self.gpus, self.thread = gpus, _ThreadState()
        self.contexts = set()
        """The GPUs that the process has used, on each of which CUDA would keep memory."""
        self.done = {}
        """How many of each stream's operations the CPU has waited for."""
        self._default_streams, self._generator = {}, _Generator("cuda")

    def find(self, device):
        """Return a device with its number, where None means this thread's current GPU."""
        device = torch.device("cuda", device) if isinstance(device, int) else device
        device = torch.device(device or "cuda")
        if device.type != "cuda":
            return device
        if (index := self.thread.index if device.index is None else device.index) >= self.gpus:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device("cuda", index)

    def open(self, device):
        device = self.find(device)
        self.contexts.add(device.index)
        return device

    def set_device(self, device):
        self.thread.index = self.open(device).index

    def _exchange_device(self, index):
        """`torch.cuda.device` calls this on entering its block."""
        return self._maybe_exchange_device(self.open(index).index)

    def _maybe_exchange_device(self, index):
        """`torch.cuda.device` calls this on leaving its block. It opens no context."""
        previous, self.thread.index = self.thread.index, index
        return previous

    def default_stream(self, device=None):
        device = self.find(device)
        return self._default_streams.setdefault(device, Stream(self, device))

    def current_stream(self, device=None):
        return self.thread.streams.get(self.find(device)) or self.default_stream(device)

    def set_stream(self, stream):
        self.set_device(stream.device)
        self.thread.streams[stream.device] = stream

    def replacements(self):
        """Return what takes the place of each function of `torch.cuda`."""
        own = ["set_device", "_exchange_device", "_maybe_exchange_device"]
        own += ["default_stream", "current_stream", "set_stream"]
        return {name: getattr(self, name) for name in own} | {
            "is_available": lambda: True,
            "is_initialized": lambda: bool(self.contexts),
            "empty_cache": lambda: None,
            "is_bf16_supported": lambda **_: True,
            "is_current_stream_capturing": lambda: False,
            "device_count": lambda: self.gpus,
            "current_device": lambda: self.thread.index,
            "Stream": type("Stream", (Stream,), {"__init__": partialmethod(Stream.__init__, self)}),
            "synchronize": lambda device=None: self.current_stream(device).synchronize(),
            "manual_seed_all": self._generator.manual_seed,
            "get_rng_state": lambda device=None: self._generator.get_state(),
            "set_rng_state": lambda state, device=None: self._generator.set_state(state),
        }

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in _NO_DATA:
            return func(*args, **kwargs)
        if name == "__get__":
            return self._attribute(func, args[0])
        tensors = list(_tensors([args, kwargs]))
        first = _memory(tensors[0]) if tensors else Memory()
        if name == "is_pinned":
            return first.is_pinned
        for tensor in tensors:
            self._require_ready(_memory(tensor))
        if name in ("numpy", "__array__", "pin_memory") and first.device != CPU:
            if not kwargs.get("force"):
                raise TypeError(f"Cannot call {name} on a {first.device} tensor. Use cpu() first.")
        elif name == "pin_memory":
            return args[0] if first.is_pinned else _mark(args[0].clone(), Memory(is_pinned=True))
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, args[0], args[1:], kwargs)
        return self._compute(func, name, args, kwargs, tensors)

    def _attribute(self, getter, tensor):
        name, memory = getattr(getter.__self__, "__name__", ""), _memory(tensor)
        if memory.device == CPU:
            return getter(tensor)
        own = {"device": memory.device, "is_cuda": True, "is_cpu": False}
        value = own[name] if name in own else getter(tensor)
        # Gradients are computed out of this mode's sight.
        return _mark(value, memory) if name == "grad" and value is not None else value

    def _require_ready(self, memory):
        if memory.stream is None:
            return
        waited = self.done.get(memory.stream, 0)
        if memory.device == CPU:
            if waited < memory.operation:
                raise RuntimeError("A non-blocking copy is read before anything waited for it.")
        elif (stream := self.current_stream(memory.device)) is not memory.stream:
            if max(waited, stream.done.get(memory.stream, 0)) < memory.operation:
                raise RuntimeError("A stream uses a tensor before it waited for the other stream.")
            is_default = memory.stream is self.default_stream(memory.device)
            if not is_default and stream not in memory.recorded:
                raise RuntimeError("A stream uses another stream's tensor without record_stream.")

    def _launch(self, device):
        """Queue an operation on a GPU, and return the `Memory` of its result."""
        stream = self.current_stream(device)
        stream.done[stream] += 1
        return Memory(device, stream, stream.done[stream])

    def _move(self, name, tensor, args, kwargs):
        source, copy = _device(tensor), kwargs.pop("copy", False)
        if name in ("cpu", "cuda"):
            args = [CPU if name == "cpu" else self.find(args[0] if args else None)]
        elif args and isinstance(args[0], Tensor):
            args = [_device(args[0]), args[0].dtype, *args[1:]]
        target, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        target = source if target is None else self.find(target)
        options = {"copy": copy or target != source, "memory_format": layout}
        moved = tensor.to(CPU if target.type == "cuda" else target, dtype, **options)
        if moved is tensor or "cuda" not in (source.type, target.type):
            return moved
        memory = self._launch(target if target.type == "cuda" else source)
        if target != source and not non_blocking:
            memory.stream.synchronize()
        if target.type != "cuda":
            memory = Memory(CPU, memory.stream, memory.operation, is_pinned=non_blocking)
        return _mark(moved, memory)

    def _compute(self, func, name, args, kwargs, tensors):
        is_pinned, wanted = kwargs.pop("pin_memory", False), kwargs.get("device")
        if name == "copy_" or (name == "__setitem__" and not any(True for _ in _tensors(args[1]))):
            func(*args, **kwargs)
            devices = {_device(tensor) for tensor in tensors}
            for device in devices - {CPU} if len(devices) > 1 else ():
                self.current_stream(device).synchronize()
            return args[0]
        device = _common_device(name, args, tensors) if wanted is None else self.find(wanted)
        if name in ("as_tensor", "asarray") and wanted is not None:
            data = func(*args, **kwargs | {"device": None})
            return self._move("to", data, [device], {})
        if device.type != "cuda":
            result = func(*args, **kwargs)
            return _mark(result, Memory(is_pinned=True)) if is_pinned else result
        with self._random(name), _autocast():
            try:
                result = func(*args, **kwargs | ({} if wanted is None else {"device": CPU}))
            except RuntimeError as error:
                if "DefaultCPUAllocator" in str(error):
                    raise torch.OutOfMemoryError("CUDA out of memory.") from None
                raise
        memory = self._launch(device)
        for tensor in _tensors(result):
            if not any(tensor is given for given in tensors) and _memory(tensor).device == CPU:
                _mark(tensor, memory)
        return result

    @contextmanager
    def _random(self, name):
        """Let a random operation draw from the GPU's generator, and leave the CPU's as it is."""
        if not _RANDOM.search(name):
            yield
            return
        with torch.random.fork_rng([]):
            torch.set_rng_state(self._generator.get_state())
            yield
            self._generator.set_state(torch.get_rng_state())


@contextmanager
def simulate(gpus=1):
    """Give this thread, and those that start within the block, some GPUs. Yields the `Machine`."""
    machine, run = Machine(gpus), threading.Thread.run

    def run_in_machine(thread):
        with machine:
            run(thread)

    with (
        mock.patch.multiple(torch.cuda, **machine.replacements()),
        mock.patch.object(torch, "Generator", _Generator),
        mock.patch.object(Tensor, "record_stream", _record_stream),
        mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda _: False),
        mock.patch.object(threading.Thread, "run", run_in_machine),
        machine,
    ):
        yield machine


def _record_stream(tensor, stream):
    if (memory := _memory(tensor)).device == CPU:
        raise NotImplementedError("record_stream needs a tensor on a GPU.")
    memory.recorded.add(stream)


def _common_device(name, args, tensors):
    """Return the device that an operation runs on, or raise if CUDA would refuse the mixture."""
    if name in _ONLY_FIRST or name.startswith("new_"):
        return _device(tensors[0])
    if name in ("__getitem__", "__setitem__") and _device(args[0]) != CPU:
        indices = [index for index in _tensors(args[1]) if _device(index) != CPU]
        tensors = [args[0], *indices, *_tensors(args[2:])]
    # A single number on the CPU goes with any device.
    devices = {_device(each) for each in tensors if each.ndim or _device(each) != CPU}
    if len(devices) > 1 and any(device.type == "cuda" for device in devices):
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device in {name}: {found}.")
    return devices.pop() if devices else CPU


def _autocast():
    """Return a context in which the CPU's kernels follow CUDA's autocast setting."""
    is_enabled = torch.is_autocast_enabled("cuda")
    if not is_enabled and not torch.is_autocast_enabled("cpu"):
        return nullcontext()
    return torch.autocast("cpu", torch.get_autocast_dtype("cuda"), enabled=is_enabled)


def _tensors(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)


def _memory(tensor):
    is_plain = tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor)
    return getattr(tensor.untyped_storage(), "simulated", Memory()) if is_plain else Memory()


def _device(tensor):
    device = _memory(tensor).device
    return tensor.device if device == CPU else device


def _mark(tensor, memory):
    if tensor.layout == torch.strided:
        tensor.untyped_storage().simulated = memory
    return tensor


def _merge(counts, others):
    for stream, count in others.items():
        counts[stream] = max(count, counts.get(stream, 0))
