"""Serves Apex's compiled modules, such as `amp_C`, wherever Apex's own Python is installed.

Without CUDA, Apex installs only its Python, which imports these modules by their top-level names.
Libraries take a successful import to mean that Apex is there. So without Apex none is served, and
they take their plain path as on any GPU machine that lacks it.
"""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.emulated import stand_ins
from harness.emulated.refusals import cannot_run
from harness.emulated.tracing import untraced

_STAND_INS = "harness.engines.standins.apex"
#: For each module, the file of `_STAND_INS` that has its functions, and what results call them.
_MODULES = {
    "amp_C": ("optimizers", "fused optimizers and gradient norms"),
    "fused_layer_norm_cuda": ("norms", "fused layer and RMS norms"),
    "fast_layer_norm": ("norms", "fused layer and RMS norms"),
    "scaled_softmax_cuda": ("layers", "fused softmax"),
    "scaled_masked_softmax_cuda": ("layers", "fused softmax"),
    "scaled_upper_triang_masked_softmax_cuda": ("layers", "fused softmax"),
    "generic_scaled_masked_softmax_cuda": ("layers", "fused softmax"),
    "fused_weight_gradient_mlp_cuda": ("layers", "fused gradient accumulation"),
    "apex_C": ("layers", "flattening of tensors"),
}


def _has_apex() -> bool:
    """PyPI has an unrelated package of the same name."""
    try:
        spec = importlib.util.find_spec("apex")
    except ValueError:  # someone has put a module without a spec in its place
        return False
    folders = spec.submodule_search_locations if spec else None
    return any(Path(folder, "multi_tensor_apply").is_dir() for folder in folders or ())


def _served(name: str, function: Callable[..., Any] | None, title: str) -> Callable[..., Any]:
    @untraced  # torch.compile cannot look into a compiled module either
    def call(*arguments: Any) -> Any:
        if function is None:
            raise cannot_run(name)
        stand_ins.note(f"Apex's {title}, by torch's ops")
        return function(*arguments)

    return call


class _CompiledModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name in _MODULES and _has_apex():
            return importlib.machinery.ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        file, title = _MODULES[module.__name__]
        functions = getattr(importlib.import_module(f"{_STAND_INS}.{file}"), module.__name__)
        for name, function in functions.items():
            setattr(module, name, _served(f"{module.__name__}.{name}", function, title))


def install() -> None:
    """It comes first, since modules that were compiled for CUDA could not run here."""
    sys.meta_path.insert(0, _CompiledModules())
