"""ColossalAI's own CPU Adam kernel, built without the CUDA toolkit that its loader insists on.

The installed source is compiled unchanged, once for each release. Run this module to build ahead.
"""

import platform
import sysconfig
from pathlib import Path

from harness.building import BuildError, built, compile_python_module, imported, package_folder
from harness.emulated import races
from harness.engines.standins import stand_in

TITLE = "ColossalAI's CPU Adam kernel"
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
FLAGS = ("-O2", "-mavx2", "-mfma", "-mf16c")


def build() -> Path:
    source = package_folder("colossalai") / SOURCE_IN_PACKAGE
    if not source.exists():
        raise BuildError(f"this release of ColossalAI has no {SOURCE_IN_PACKAGE}")
    texts = source.read_bytes(), source.with_suffix(".h").read_bytes()
    inputs = texts, HEADERS, FLAGS, sysconfig.get_config_var("SOABI")

    def make(output: Path) -> None:
        compile_python_module(TITLE, source, output, FLAGS, HEADERS)

    return built(MODULE_NAME, TITLE, inputs, make)


def is_needed() -> bool:
    """On ARM the stock loader builds its kernel without CUDA."""
    return platform.machine() == "x86_64"


@stand_in(f"the loader of {TITLE}", needed=is_needed, on=["gloo", "emulated", "nccl"])
def install() -> None:
    from colossalai.kernel.kernel_loader import CPUAdamLoader

    kernel = races.watch_kernels(imported(build()))
    CPUAdamLoader.load = lambda self, ext_name=None: kernel


if __name__ == "__main__":
    print(build())
