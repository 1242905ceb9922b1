"""Importing this has ColossalAI's loaders give stand-ins, or say that a kernel needs a real GPU."""

from typing import Any, NoReturn

import torch
from colossalai.kernel.extensions.cuda_extension import _CudaExtension
from colossalai.kernel.kernel_loader import CPUAdamLoader, FusedOptimizerLoader

from harness.emulated import NO_KERNEL
from harness.engines.colossalai.standins import fused_adam
from harness.engines.standins import colossalai_cpu_adam


def _stand_in_when_asked(loader: Any, stand_in: Any) -> None:
    def load(self: Any, ext_name: str | None = None) -> Any:
        del loader.load
        stand_in.install(torch.device("cuda"))
        return self.load(ext_name)

    loader.load = load


def _refuse(extension: Any) -> NoReturn:
    raise NotImplementedError(f"{extension.name} {NO_KERNEL}")


_stand_in_when_asked(CPUAdamLoader, colossalai_cpu_adam)
_stand_in_when_asked(FusedOptimizerLoader, fused_adam)
_CudaExtension.assert_compatible = _refuse
