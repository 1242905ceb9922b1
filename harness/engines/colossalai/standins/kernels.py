"""Importing this has ColossalAI's loaders give stand-ins, or say that a kernel needs a real GPU."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from colossalai.kernel.extensions.cuda_extension import _CudaExtension
from colossalai.kernel.kernel_loader import CPUAdamLoader, FusedOptimizerLoader, LayerNormLoader

from harness.emulated.refusals import cannot_run
from harness.engines.colossalai.standins import fused_kernels
from harness.engines.standins import colossalai_cpu_adam


def _stand_in_when_asked(loader: Any, install: Callable[[torch.device], None]) -> None:
    def load(self: Any, ext_name: str | None = None) -> Any:
        del loader.load
        install(torch.device("cuda"))
        return self.load(ext_name)

    loader.load = load


def _refuse(extension: Any) -> NoReturn:
    raise cannot_run(extension.name)


_stand_in_when_asked(CPUAdamLoader, colossalai_cpu_adam.install)
_stand_in_when_asked(FusedOptimizerLoader, fused_kernels.install_optimizers)
_stand_in_when_asked(LayerNormLoader, fused_kernels.install_layer_norm)
_CudaExtension.assert_compatible = _refuse
