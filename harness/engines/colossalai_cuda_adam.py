"""ColossalAI's fused optimizer kernels for real GPUs, built by its own recipe, but ahead.

Left to itself it builds on every rank, inside the case's time, behind a lock file that outlives a
killed build. Run this module to build ahead.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

from harness.building import BuildError, built, imported, package_folder
from harness.engines.cuda_toolkit import cuda_tools, search_path
from harness.ranks.gpus import find_gpus

MODULE_NAME = "fused_optim_cuda"
TITLE = "ColossalAI's CUDA Adam kernel"
_BUILD = """
import sys
from colossalai.kernel.extensions.base_extension import _Extension
from colossalai.kernel.extensions.pybind.optimizer import FusedOptimizerCudaExtension
_Extension.get_jit_extension_folder_path = staticmethod(lambda: sys.argv[1])
FusedOptimizerCudaExtension().build_jit()
"""


def _is_prebuilt() -> bool:
    return any((package_folder("colossalai") / "_C").glob(f"{MODULE_NAME}*.so"))


def _compile(output: Path) -> None:
    if lacking := [f"{tool.name} is {tool.state}" for tool in cuda_tools() if not tool.is_usable]:
        raise BuildError(f"{TITLE} cannot be built: {'; '.join(lacking)}")
    done = subprocess.run(
        [sys.executable, "-c", _BUILD, str(output.parent)],
        env=os.environ | {"PATH": search_path()},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line.lower()]
        raise BuildError(
            f"{TITLE} does not compile against this torch and toolkit; ColossalAI 0.5.0 was "
            "made for torch 2.5.1: pip install 'shardcheck[colossalai]'. The compiler said:\n"
            + "\n".join(line[:300] for line in errors[-8:])
        )


def build() -> Path | None:
    """None where ColossalAI was installed with it."""
    if _is_prebuilt():
        return None
    files = (package_folder("colossalai") / "kernel" / "extensions").rglob("multi_tensor*")
    sources = [file.read_bytes() for file in sorted(files)]
    # Its recipe compiles for the cards that it sees.
    cards = sorted(set(find_gpus().usable.values())), os.environ.get("TORCH_CUDA_ARCH_LIST")
    return built(MODULE_NAME, TITLE, (sources, cards, sys.implementation.cache_tag), _compile)


@functools.cache
def install() -> None:
    from colossalai.kernel.kernel_loader import FusedOptimizerLoader

    if library := build():
        kernels = imported(library)
        FusedOptimizerLoader.load = lambda self, ext_name=None: kernels


if __name__ == "__main__":
    print(build() or "it is installed with ColossalAI")
