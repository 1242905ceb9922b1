"""DeepSpeed's own CPU optimizer kernels, compiled unchanged into our cache.

Its loader would have every rank wait for a slower build, behind a lock that a killed one leaves.
"""

import functools
import platform
import shutil
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from harness.building import (
    BuildError,
    built,
    compile_python_module,
    compiler,
    imported,
    package_folder,
)
from harness.emulated import races
from harness.engines.cuda_toolkit import cuda_tools
from harness.engines.standins import backend_of, stand_in

LOADER = "the loader of DeepSpeed's CPU optimizer kernels"
SOURCES = {
    "fused_adam": ("cpu/adam/fused_adam.cpp", "adam/cpu_adam_impl.cpp"),
    "cpu_adam": ("adam/cpu_adam.cpp", "adam/cpu_adam_impl.cpp"),
    "cpu_adagrad": ("adagrad/cpu_adagrad.cpp",),
    "cpu_lion": ("lion/cpu_lion.cpp", "lion/cpu_lion_impl.cpp"),
}
# The rest of this header would only slow the build.
HEADERS = {
    "torch/extension.h": (
        "#include <torch/csrc/utils/pybind.h>\n#include <torch/csrc/api/include/torch/types.h>\n"
    )
}
# Not -march=native, since machines may share a cache folder. No OpenMP: a rank has one thread.
_VECTORS = ("-D__AVX256__", "-mavx2", "-mfma", "-mf16c")
FLAGS = ("-O1", *(_VECTORS if platform.machine() == "x86_64" else ("-D__SCALAR__",)))


def build(name: str) -> Path:
    folder, title = package_folder("deepspeed") / "ops" / "csrc", f"DeepSpeed's {name} kernel"
    first, *others = sources = [folder / source for source in SOURCES[name]]
    if missing := [source for source in sources if not source.exists()]:
        raise BuildError(f"this release of DeepSpeed has no {missing[0]}")
    texts = [file.read_bytes() for file in (*sources, *sorted(folder.glob("includes/*.h")))]
    # As one unit, so that torch's headers are read once.
    flags = [*FLAGS, f"-I{folder / 'includes'}", *(f"-include{source}" for source in others)]

    def make(output: Path) -> None:
        compile_python_module(title, first, output, flags, HEADERS)

    inputs = texts, HEADERS, FLAGS, sysconfig.get_config_var("SOABI")
    return built(f"deepspeed_{name}", title, inputs, make)


@functools.cache
def kernel(name: str) -> ModuleType:
    return races.watch_kernels(imported(build(name)))


@stand_in(LOADER, on=["gloo", "nccl"])
def _install_loader() -> None:
    """On emulated GPUs, kernels.py does this for every script."""
    from deepspeed.ops.op_builder.builder import OpBuilder

    load = OpBuilder.load

    def load_from_our_cache(builder: Any, *args: Any, **kwargs: Any) -> Any:
        if builder.name in SOURCES and not any(s.endswith(".cu") for s in builder.sources()):
            return kernel(builder.name)
        return load(builder, *args, **kwargs)

    OpBuilder.load = load_from_our_cache


def lacking(name: str, backend: str) -> str | None:
    """What this machine lacks to build the kernel. On real GPUs, fused_adam is DeepSpeed's job."""
    if (name, backend) == ("fused_adam", "nccl"):
        if any((package_folder("deepspeed") / "ops" / "adam").glob("fused_adam_op*.so")):
            return None
        return "; ".join(f"{t.name} is {t.state}" for t in cuda_tools() if not t.is_usable) or None
    return None if shutil.which(compiler()) else f"{compiler()} is missing: apt install g++"


def prepare(name: str, backend: str) -> None:
    if reason := lacking(name, backend):
        raise BuildError(f"DeepSpeed's {name} kernel cannot be built: {reason}")
    if not _is_for_cuda(name, backend):
        build(name)


def install(name: str, device: torch.device) -> None:
    if not _is_for_cuda(name, backend_of(device)):
        _install_loader(device)


def _is_for_cuda(name: str, backend: str) -> bool:
    return name == "fused_adam" and backend != "gloo"
