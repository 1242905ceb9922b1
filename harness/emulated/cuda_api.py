"""Answers `torch.cuda`'s calls on devices, streams, events, generators and storages.

probes.py, memory_api.py, profilers.py and data_parallel.py answer the others.
"""

import ctypes
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from harness.emulated import memory_api, stand_ins
from harness.emulated.bindings import bind, bind_in_modules, nothing, refusal
from harness.emulated.library import native, ops
from harness.emulated.refusals import cannot_run
from harness.emulated.tracing import untraced

MOST_DEVICES = 127
CUDA = 1  # in torch's numbering of device types
# By their bindings, the calls that hand out CUDA's own objects or compile for it.
_REFUSED = {
    "_cuda_getCurrentBlasHandle": "cuBLAS",
    "_cuda_getCurrentSolverHandle": "cuSOLVER",
    "_cuda_jiterator_compile_and_launch_kernel": "torch.cuda.jiterator",
    "_gds_register_buffer": "torch.cuda.gds",
    "_gds_register_handle": "torch.cuda.gds",
}

_was_used = False
_sync_debug_mode = 0
_early_seeds = torch._utils._LazySeedTracker()


def _use() -> None:
    global _was_used
    _was_used = True


def _is_initialized() -> bool:
    """A device mesh picks each rank's device only while CUDA is still unused."""
    return _was_used or any(map(memory_api.was_used, range(native.count_devices())))


def _lazy_call(call: Callable[[], None], seed: bool = False, seed_all: bool = False) -> None:
    """Before CUDA's first use, torch queues the call. It runs the queued seeds after the others.

    Nothing tells us of that first use in time. So the call runs now, to the same effect.
    """
    global _was_used
    if _is_initialized():
        call()
        return
    if seed_all:
        _early_seeds.queue_seed_all(call, None)
    elif seed:
        _early_seeds.queue_seed(call, None)
    _was_used = True
    try:
        call()
        for seeding, _ in filter(None, _early_seeds.get_calls()):
            seeding()
    finally:
        _was_used = False


class _DefaultGenerators(Sequence[torch.Generator]):
    """One for each visible device. As CUDA's, each starts from a random seed in each process."""

    def __init__(self) -> None:
        self._all = [torch.ops.emulated.default_generator(i) for i in range(MOST_DEVICES)]
        self._random_seeds = [generator.seed() for generator in self._all]
        os.register_at_fork(after_in_child=self._draw_other_seeds)

    def _draw_other_seeds(self) -> None:
        """A seed that the parent set stays, as a queued one does on a GPU."""
        for index, generator in enumerate(self._all):
            if generator.initial_seed() == self._random_seeds[index]:
                self._random_seeds[index] = generator.seed()

    def __len__(self) -> int:
        return native.count_devices()

    def __getitem__(self, index: Any) -> Any:
        return self._all[: len(self)][index]


def _index(device: Any = None) -> int:
    return torch.cuda._utils._get_device_index(device, optional=True)


class Event(torch.Event):
    """Like the stream, it is torch's own for any device, which autograd's C++ uses too."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Event":
        return super().__new__(cls, device="cuda")

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self._is_timed, self._recorded = enable_timing, 0.0

    @untraced
    def record(self, stream: Any = None) -> None:
        super().record(stream or torch.cuda.current_stream())
        self._recorded = time.perf_counter()

    def elapsed_time(self, end: Any) -> float:
        """torch's own takes no subclass."""
        if not (self._is_timed and end._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self._recorded and end._recorded):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._recorded - self._recorded)

    @untraced
    def wait(self, stream: Any = None) -> None:
        super().wait(stream or torch.cuda.current_stream())

    @property
    def cuda_event(self) -> int:
        return self.event_id

    ipc_handle = from_ipc_handle = staticmethod(refusal("cudaIpcEventHandle"))


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **known: int) -> "Stream":
        new = known or {"stream_id": native.new_stream(), "device_index": _index(device)}
        return super().__new__(cls, **new | {"device_type": CUDA})

    def __init__(self, device: Any = None, priority: int = 0, **known: int) -> None:
        self.priority, self.cuda_stream = priority, self.stream_id

    @untraced
    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    @untraced
    def wait_event(self, event: Any) -> None:
        event.wait(self)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    @property
    def native_handle(self) -> int:
        return self.cuda_stream

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.cuda_stream)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream


class ExternalStream(Stream):
    def __new__(cls, stream_ptr: int, device: Any = None, **_: Any) -> Any:
        return super().__new__(cls, stream_id=_stream_id(stream_ptr), device_index=_index(device))

    def __init__(self, stream_ptr: int, device: Any = None, **_: Any) -> None:
        super().__init__(device)


def _stream_id(handle: int) -> int:
    """A stream's `cuda_stream` is its small id. An address comes from CUDA's own runtime."""
    if abs(handle) >= 2**16:
        raise cannot_run("cudaStreamCreate", "Make the stream with torch.cuda.Stream")
    return handle


def _set_sync_debug_mode(mode: int) -> None:
    """A test that sets "error" asserts that nothing synchronizes, and would pass unchecked."""
    global _sync_debug_mode
    if mode == 2:
        raise cannot_run('set_sync_debug_mode("error")', "Run this on a real GPU")
    if mode == 1:
        stand_ins.note("torch.cuda's warnings on synchronization, by none")
    _sync_debug_mode = mode


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    if index >= native.count_devices():
        raise RuntimeError("CUDA error: invalid device ordinal")
    _use()
    before = native.get_device()
    native.set_device(index)
    return before


def _synchronize() -> None:
    ops.synchronize(native.get_device())


def _bindings() -> dict[str, Any]:
    """Those of `torch._C` that only a CUDA build has, or that would reach past the device."""
    idle = ["init", "sleep", "ipc_collect", "clearCublasWorkspaces"]
    return {
        **{f"_cuda_{name}": nothing for name in idle},
        "_cuda_getDeviceCount": native.count_devices,
        "_cuda_getDevice": native.get_device,
        "_cuda_setDevice": _exchange_device,
        "_cuda_exchangeDevice": _exchange_device,
        "_cuda_maybeExchangeDevice": _exchange_device,
        "_cuda_synchronize": _synchronize,
        "_cuda_emptyCache": _synchronize,  # as CUDA does when it frees memory
        "_cuda_getCurrentStream": lambda index: (native.get_stream(index), index, CUDA),
        "_cuda_getDefaultStream": lambda index: (0, index, CUDA),
        "_cuda_getCurrentRawStream": native.get_stream,
        "_cuda_getStreamFromExternal": lambda handle, index: (_stream_id(handle), index, CUDA),
        "_cuda_setStream": _set_stream,
        "_cuda_hasPrimaryContext": lambda index: _is_initialized() and index == native.get_device(),
        "_cuda_set_sync_debug_mode": _set_sync_debug_mode,
        "_cuda_get_sync_debug_mode": lambda: _sync_debug_mode,
        "_accelerator_synchronizeDevice": ops.synchronize,
        "_accelerator_emptyCache": _synchronize,
        **{name: refusal(what) for name, what in _REFUSED.items()},
    }


def _set_stream(stream_id: int, device_index: int, device_type: int) -> None:
    _exchange_device(device_index)
    native.set_stream(device_index, stream_id)


def _names_of_cuda() -> dict[str, Any]:
    """Those that `torch.cuda` and its modules bound as they were imported."""
    return {
        "_initialized": True,
        "is_initialized": _is_initialized,
        "_lazy_init": _use,
        "_lazy_call": _lazy_call,
        "_is_in_bad_fork": lambda: False,
        "_exchange_device": _exchange_device,
        # torch.compile refuses one function under both names.
        "_maybe_exchange_device": lambda index: _exchange_device(index),
        "device_count": lambda: native.count_devices(),
        "Stream": Stream,
        "ExternalStream": ExternalStream,
        "_compile_kernel": refusal("NVRTC"),
        "Event": Event,
    }


def _serve_storages() -> None:
    """Their bindings call CUDA's allocator directly."""
    new, resize = torch.UntypedStorage.__new__, torch.UntypedStorage.resize_

    @untraced
    def new_anywhere(cls: Any, *content: Any, device: Any = None, **others: Any) -> Any:
        if device is None or torch.device(device).type != "cuda":
            return new(cls, *content, **others, **({} if device is None else {"device": device}))
        host = new(cls, *content)
        with torch._C.DisableTorchFunction():
            storage = torch.empty(host.nbytes(), dtype=torch.uint8, device=device).untyped_storage()
        return storage.copy_(host) if content and not isinstance(content[0], int) else storage

    @untraced
    def resize_anywhere(storage: Any, size: int) -> Any:
        if storage.device.type != "cuda":
            return resize(storage, size)
        ops.resize_storage(storage._cdata, size)
        return storage

    torch.UntypedStorage.__new__ = staticmethod(new_anywhere)  # type: ignore[method-assign]
    torch.UntypedStorage.resize_ = resize_anywhere  # type: ignore[assignment]


class _TensorType(type):
    """Of `torch.cuda.FloatTensor` and its like, which a CPU build refuses to call."""

    on_cpu: Any

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return cls.on_cpu(*args).cuda(device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return torch.is_tensor(instance) and instance.type() == cls.__name__


def _tensor_types() -> dict[str, type]:
    kinds = ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
    on_cpu = {f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in kinds}
    return {
        name: _TensorType(f"torch.cuda.{name}", (), {"on_cpu": twin, "dtype": twin.dtype})
        for name, twin in on_cpu.items()
    }


def _serve_default_tensor_type(types: dict[str, Any]) -> None:
    """To make one of these the default is to make CUDA the default device, and set a dtype."""
    set_type = torch.set_default_tensor_type
    by_name = {tensor_type.__name__: tensor_type for tensor_type in types.values()}
    is_on_cuda = False

    def set_default_tensor_type(tensor_type: Any, /) -> None:
        nonlocal is_on_cuda
        tensor_type = by_name.get(tensor_type, tensor_type)
        was_on_cuda, is_on_cuda = is_on_cuda, isinstance(tensor_type, _TensorType)
        set_type(tensor_type.on_cpu if is_on_cuda else tensor_type)
        if is_on_cuda or was_on_cuda:
            torch.set_default_device("cuda" if is_on_cuda else None)

    torch.set_default_tensor_type = set_default_tensor_type


def install() -> None:
    cuda: Any = torch.cuda
    bind(_bindings())
    bind_in_modules(_names_of_cuda())
    tensor_types = _tensor_types()
    vars(cuda).update(tensor_types)
    _serve_default_tensor_type(tensor_types)
    if hasattr(cuda, "GreenContext"):
        cuda.GreenContext.create = staticmethod(refusal("torch.cuda.GreenContext"))
    cuda.default_generators = _DefaultGenerators()
    _serve_storages()
