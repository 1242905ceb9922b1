"""ColossalAI's own CPU Adam kernel, built without the CUDA toolkit that its loader insists on.

The installed source is compiled unchanged, once for each release. Run this module to build ahead.
"""

import functools
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock

from harness.cache import cache_folder
from harness.engines.standins import stand_in

MODULE_NAME = "cpu_adam_x86"
SOURCE_IN_PACKAGE = "kernel/extensions/csrc/kernel/x86/cpu_adam.cpp"

# The kernel takes nothing from CUDA but the half type, and nothing from torch but the tensor.
# The rest of torch/extension.h would only slow the build.
HEADERS = {
    "cublas_v2.h": "",
    "cuda.h": "",
    "cuda_runtime_api.h": "",
    "cuda_fp16.h": "#include <c10/util/Half.h>\nusing __half = c10::Half;\n",
    "torch/extension.h": (
        "#include <torch/csrc/utils/pybind.h>\nnamespace torch { using at::Tensor; }\n"
    ),
}
# Not -march=native, since machines may share a cache folder. No OpenMP: a rank has one thread.
FLAGS = ("-O2", "-std=c++20", "-shared", "-fPIC", "-w", "-mavx2", "-mfma", "-mf16c")


class BuildError(RuntimeError):
    """The kernel cannot be built on this machine."""


def _source() -> Path:
    package = importlib.util.find_spec("colossalai")  # found, not imported: that takes seconds
    if package is None or package.origin is None:
        raise BuildError("colossalai is not installed")
    source = Path(package.origin).parent / SOURCE_IN_PACKAGE
    if not source.exists():
        raise BuildError(f"this release of ColossalAI has no {SOURCE_IN_PACKAGE}")
    return source


def _cache_folder(source: Path) -> Path:
    inputs = (
        source.read_bytes(),
        source.with_suffix(".h").read_bytes(),
        HEADERS,
        FLAGS,
        torch.__version__,
        torch.version.git_version,
        sysconfig.get_config_var("SOABI"),
    )
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    return cache_folder() / f"cpu_adam-{key}"


def _compile(source: Path, folder: Path, output: Path) -> None:
    compiler = os.environ.get("CXX", "g++")
    if shutil.which(compiler) is None:
        raise BuildError(
            f"HybridAdam needs a C++ compiler to build its CPU kernel, and {compiler!r} was not "
            "found: install g++, or name another in CXX"
        )
    for name, text in HEADERS.items():
        header = folder / "include" / name
        header.parent.mkdir(parents=True, exist_ok=True)
        header.write_text(text)
    torch_folder = Path(torch.__file__).parent
    includes = (folder / "include", torch_folder / "include", sysconfig.get_path("include"))
    # Modules share pybind11's type registry with torch only if these agree, in older releases.
    pybind_abi = {
        name: getattr(torch._C, f"_PYBIND11_{name}", None)
        for name in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI")
    }
    command = [
        compiler,
        *FLAGS,
        f"-DTORCH_EXTENSION_NAME={MODULE_NAME}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f'-DPYBIND11_{name}="{value}"' for name, value in pybind_abi.items() if value),
        *(f"-I{include}" for include in includes),
        str(source),
        f"-L{torch_folder / 'lib'}",
        *("-lc10", "-ltorch_cpu", "-ltorch_python"),
        *("-o", str(output)),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise BuildError(f"{compiler} could not build {source}:\n{result.stderr[-4000:]}")


def build() -> Path:
    """The built kernel. Any number of processes may ask at once, and any may be killed."""
    source = _source()
    folder = _cache_folder(source)
    library = folder / f"{MODULE_NAME}.so"
    if library.exists():
        return library
    print(
        "shardcheck: building ColossalAI's CPU Adam kernel, which takes up to a minute, once. "
        f"If that runs into a timeout, build it ahead with `python -m {__spec__.name}`.",
        file=sys.stderr,
        flush=True,
    )
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):  # the system releases it when its holder dies
        if not library.exists():
            # A name of its own, since the compiler of a killed process may still be writing.
            unfinished = folder / f"unfinished-{os.getpid()}.so"
            _compile(source, folder, unfinished)
            unfinished.replace(library)
    return library


@functools.cache
def _kernel() -> ModuleType:
    spec = importlib.util.spec_from_file_location(MODULE_NAME, build())
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def is_needed() -> bool:
    """On ARM the stock loader builds its kernel without CUDA."""
    return platform.machine() == "x86_64"


@stand_in("the loader of ColossalAI's CPU Adam kernel")
def install() -> None:
    from colossalai.kernel.kernel_loader import CPUAdamLoader

    if is_needed():
        kernel = _kernel()
        CPUAdamLoader.load = lambda self, ext_name=None: kernel


if __name__ == "__main__":
    print(build())
