"""Lets torch's profilers and NVTX ranges run. A profile has the ops, but no GPU's times."""

import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._C._profiler import ProfilerActivity, ProfilerState

from harness.emulated import stand_ins
from harness.emulated.bindings import bind_in_modules, nothing

_STAND_IN = "a profile of CUDA's kernels, by one of the CPU's ops"


class _Nvtx(threading.local):
    """No tool listens. A push and its pop return the depth of their range, as torch documents."""

    _depth = 0
    _range_ids = itertools.count(1)

    def rangePushA(self, message: str) -> int:
        self._depth += 1
        return self._depth - 1

    def rangePop(self) -> int:
        if not self._depth:
            return -1
        self._depth -= 1
        return self._depth

    def rangeStartA(self, message: str) -> int:
        return next(self._range_ids)

    rangeEnd = markA = deviceRangeStart = deviceRangeEnd = staticmethod(nothing)


def _for_the_cpu(start: Callable[..., Any], if_no_others: set[Any]) -> Callable[..., Any]:
    """Wraps a binding whose second argument is a set of activities."""

    def start_without_cuda(config: Any, activities: set[Any], *args: Any, **kwargs: Any) -> Any:
        if ProfilerActivity.CUDA in activities:
            stand_ins.note(_STAND_IN)
        others = activities - {ProfilerActivity.CUDA}
        return start(config, others or if_no_others, *args, **kwargs)

    return start_without_cuda


def _without_cuda_events(make_config: Callable[..., Any]) -> Callable[..., Any]:
    """Without Kineto, a profile would time each op by events of CUDA's own runtime."""

    def config(profile: Any, *args: Any, **kwargs: Any) -> Any:
        if profile.profiler_kind == ProfilerState.KINETO_GPU_FALLBACK:
            stand_ins.note(_STAND_IN)
            profile.profiler_kind = ProfilerState.KINETO
        return make_config(profile, *args, **kwargs)

    return config


def install() -> None:
    profiler: Any = torch.autograd.profiler
    supported = profiler._supported_activities
    for module in (torch.autograd, profiler):
        vars(module).update(_supported_activities=lambda: supported() | {ProfilerActivity.CUDA})
    for name in ("_prepare_profiler", "_enable_profiler"):
        setattr(profiler, name, _for_the_cpu(getattr(profiler, name), {ProfilerActivity.CPU}))
    profiler._toggle_collection_dynamic = _for_the_cpu(profiler._toggle_collection_dynamic, set())
    profiler.profile.config = _without_cuda_events(profiler.profile.config)
    # This profiler only puts a range around each op.
    profiler.emit_nvtx.__enter__ = lambda self: self
    profiler.emit_nvtx.__exit__ = nothing
    bind_in_modules({"_nvtx": _Nvtx()})
