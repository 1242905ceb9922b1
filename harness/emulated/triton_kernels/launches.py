"""Triton's compiler, driver and autotuner, for kernels that are interpreted."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from triton._C.libtriton import ir
from triton.backends.nvidia import driver
from triton.runtime.autotuner import Autotuner

from harness.emulated import graphs, races, stand_ins
from harness.emulated.library import native, ops
from harness.emulated.refusals import cannot_run
from harness.emulated.tracing import untraced
from harness.emulated.triton_kernels.accesses import Accesses

OLDEST_TRITON = (3, 6)
LARGEST_GRID = (2**31 - 1, 65535, 65535)

# The interpreter changes Triton's modules while it runs, and each device has an autograd thread.
_lock = threading.RLock()


class InterpretedKernel:
    """What `triton.compile` returns. It reports no shared memory, and a few registers."""

    n_regs, n_spills, n_max_threads = 32, 0, 1024
    function = packed_metadata = None

    @untraced
    def __init__(self, src: Any, target: Any = None, options: Any = None, **_: Any) -> None:
        release = tuple(map(int, triton.__version__.split(".")[:2]))
        if release < OLDEST_TRITON:
            raise cannot_run(src.name, "Install Triton 3.6 or later, whose interpreter can run it")
        if not isinstance(src, triton.compiler.ASTSource) or src.fn.is_gluon():
            raise cannot_run("triton.compile", "Only `@triton.jit` kernels can be interpreted")
        target = target or triton.runtime.driver.active.get_current_target()
        backend = triton.compiler.make_backend(target)
        options = backend.parse_options(dict(options or {}))
        self.src, self.name = src, src.name
        self.metadata = SimpleNamespace(**vars(options), name=src.name, target=target, shared=0)

        # The front end refuses much that the interpreter would run.
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(options)
        with _lock:
            module = src.make_ir(target, options, functions, backend.get_module_map(), context)
        self.asm = {"ttir": str(module)}

    def _init_handles(self) -> None:
        pass

    def launch_metadata(self, *_: Any) -> None:
        pass

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return lambda *values, stream=None: self._launch(grid, stream, values)

    def run(self, x: int, y: int, z: int, stream: int, *others: Any) -> None:
        """The kernel's arguments come after five values that only the real launcher needs."""
        self._launch((x, y, z), stream, others[5:])

    @untraced
    def _launch(self, grid: Sequence[int], stream: int | None, values: Sequence[Any]) -> None:
        if not all(0 <= size <= most for size, most in zip(grid, LARGEST_GRID, strict=True)):
            raise RuntimeError("Triton Error [CUDA]: invalid argument")
        stand_ins.note("Triton's kernels, by its interpreter")
        device = torch.cuda.current_device()
        stream = native.get_stream(device) if stream is None else stream
        on_stream = torch.cuda.Stream(stream_id=stream, device_index=device)
        # A compiled kernel goes past torch's modes too.
        with on_stream, torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            tensors = _tensors_in(values)
            if not graphs.is_capturing():
                self._interpret(grid, values, tensors)
                return
            ops.note_kernel(self.name, [], [])  # only a run shows what it uses
            values, tensors = tree_map_only(Tensor, ops.on_host, (values, tensors))
            graphs.capture(partial(self._interpret, grid, values, tensors))

    def _interpret(self, grid: Sequence[int], values: Sequence[Any], tensors: list[Tensor]) -> None:
        from harness.emulated.triton_kernels import language

        accesses = Accesses(tensors)
        with races.unwatched():  # so this only waits for the collectives that still use them
            ops.note_kernel(self.name, [], accesses.allocations())
        with _lock:
            language.run(self.src, grid, values, accesses, self.metadata)
        ops.note_kernel(self.name, accesses.reads(), accesses.writes())


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    tensors = []
    for position, value in enumerate(values):
        for leaf in tree_leaves(value):
            # A tensor descriptor and the result of `triton.reinterpret` have a base.
            tensor = getattr(leaf, "base", leaf)
            if not isinstance(tensor, Tensor) or not tensor.data_ptr():
                continue
            if tensor.get_device() != torch.cuda.current_device() and not tensor.is_pinned():
                raise ValueError(
                    f"Pointer argument (at {position}) cannot be accessed from Triton "
                    f"(cpu tensor?): it is on {tensor.device}, and the current device is "
                    f"cuda:{torch.cuda.current_device()}"
                )
            tensors.append(tensor)
    return tensors


class _DriverUtilities:
    """The real ones are compiled against CUDA's driver."""

    def get_device_properties(self, device: int) -> dict[str, int]:
        properties: Any = torch.cuda.get_device_properties(device)
        return {
            "max_shared_mem": properties.shared_memory_per_block_optin,
            "max_num_regs": properties.regs_per_multiprocessor,
            "multiprocessor_count": properties.multi_processor_count,
            "warpSize": properties.warp_size,
            "sm_clock_rate": properties.clock_rate,
            "mem_clock_rate": properties.memory_clock_rate,
            "mem_bus_width": properties.memory_bus_width,
        }


def _run_once(launch: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    launch()
    return [0.0 for _ in quantiles]


class _TunedArguments(dict[str, Any]):
    """Marks the arguments of a call that has found its config. Each call has its own."""


def _choose_the_first_config() -> None:
    """Times would mean nothing here, so the first config that compiles wins.

    It gets one trial, so a kernel that lacks a `restore_value` spoils its input, as on a GPU.
    """
    bench = Autotuner._bench

    def bench_until_one_runs(tuner: Any, *args: Any, **kwargs: Any) -> list[float]:
        if isinstance(tuner.nargs, _TunedArguments):
            return [math.inf] * 3
        times: list[float] = bench(tuner, *args, **kwargs)
        if math.isfinite(times[0]):
            tuner.nargs = _TunedArguments(tuner.nargs)
        return times

    def skip_disk_cache(tuner: Any, key: Any, configs: Any, tune: Callable[[], None]) -> bool:
        """A real GPU would later take this choice for a measured one."""
        tune()
        return False

    Autotuner.do_bench = staticmethod(_run_once)
    Autotuner._bench = bench_until_one_runs
    Autotuner.check_disk_cache = skip_disk_cache


def install(module: Any) -> None:
    module.compile = module.compiler.compile = InterpretedKernel
    driver.CudaUtils = _DriverUtilities
    driver.CudaDriver.is_active = staticmethod(lambda: True)
    # The real one has 256 MB, and `do_bench` fills it before each launch.
    driver.CudaDriver.get_empty_cache_for_benchmark = lambda _: torch.empty(1, device="cuda")
    _choose_the_first_config()
