"""`torch.cuda.CUDAGraph`. native/graphs.h keeps the kernels and the copies, and replays them.

A collective or a Triton kernel is launched from Python, so it is kept here as a function, which the
replay calls in its turn. A graph keeps the memory of all its tensors, and shares none with the
other graphs of its pool.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from harness.emulated import stand_ins
from harness.emulated.bindings import bind, bind_in_modules, nothing, refusal
from harness.emulated.library import native, ops
from harness.emulated.tracing import untraced

_ids = itertools.count(1)
_functions: dict[int, list[Callable[[], object]]] = {}  # by the graph's id
_in_capture: "CUDAGraph | None" = None
_library = torch.library.Library("emulated", "IMPL")


def is_capturing() -> bool:
    """Whether the current stream is."""
    return _in_capture is not None and bool(native.is_current_stream_capturing())


def capture(function: Callable[[], object]) -> None:
    """Each replay calls it, on the stream that the graph is launched on."""
    assert _in_capture is not None
    functions = _functions[_in_capture._id]
    ops.capture_python(_in_capture._id, len(functions))
    functions.append(function)


def _forget(graph_id: int) -> None:
    _functions.pop(graph_id, None)
    native.forget_graph(graph_id)


def _new_pool() -> tuple[int, int]:
    return 0, next(_ids)


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self._id = next(_ids)
        self._is_captured = False
        weakref.finalize(self, _forget, self._id).atexit = False

    @untraced
    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global", **_: Any) -> None:
        global _in_capture
        if self._is_captured:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode: {capture_error_mode}")
        ops.begin_capture(self._id)
        self._pool = pool or (self._id, 0)
        self._device = torch.cuda.current_device()
        _functions[self._id] = []
        _in_capture = self
        stand_ins.note("CUDA graphs, by running their kernels again")

    @untraced
    def capture_end(self) -> None:
        global _in_capture
        if _in_capture is not self:
            raise RuntimeError("Called CUDAGraph::capture_end without capture_begin.")
        _in_capture = None
        ops.end_capture()
        self._is_captured = True

    def _require_capture(self, method: str) -> None:
        if not self._is_captured:
            raise RuntimeError(
                f"Called CUDAGraph::{method} without a preceding successful capture."
            )

    @untraced
    def replay(self) -> None:
        self._require_capture("replay")
        with (
            torch.cuda.device(self._device),
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
        ):
            ops.replay(self._id)

    def instantiate(self) -> None:
        self._require_capture("instantiate")

    def pool(self) -> tuple[int, int]:
        self._require_capture("pool")
        return self._pool

    def reset(self) -> None:
        _forget(self._id)
        self._is_captured = False

    # A capture here finds the generators by itself.
    register_generator_state = enable_debug_mode = debug_dump = nothing
    raw_cuda_graph = raw_cuda_graph_exec = get_graph_data = refusal("cudaGraph_t")
    get_currently_capturing_graph = refusal("cudaGraphConditionalHandleCreate")


class _AcceleratorGraph(CUDAGraph):
    """`torch.accelerator.Graph`, which takes the capture's settings as it is made."""

    def __init__(self, keep_graph: bool = False, **settings: Any) -> None:
        super().__init__(keep_graph)
        self._settings = settings
        if settings.get("capture_error_mode") == "default":
            del settings["capture_error_mode"]

    def capture_begin(self) -> None:  # type: ignore[override]
        super().capture_begin(**self._settings)

    __enter__ = capture_begin

    def __exit__(self, *error: object) -> None:
        self.capture_end()


@untraced
def _replay_python(graph_id: int, index: int) -> None:
    _functions[graph_id][index]()


def install() -> None:
    _library.impl("replay_python", _replay_python, "CPU")
    bind({"_cuda_isCurrentStreamCapturing": is_capturing, "_graph_pool_handle": _new_pool})
    bind_in_modules(
        {
            "CUDAGraph": CUDAGraph,
            "_cuda_isCurrentStreamCapturing": torch._C._cuda_isCurrentStreamCapturing,
            "_graph_pool_handle": _new_pool,
        }
    )
    if hasattr(torch.accelerator, "Graph"):
        for module in (torch.accelerator, torch.accelerator.graphs):
            vars(module).update(Graph=_AcceleratorGraph)
