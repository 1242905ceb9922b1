"""On emulated GPUs, ColossalAI's CPU Adam kernel steps what its CUDA one would."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from harness.emulated import NO_KERNEL, races
from harness.engines.standins import stand_in


class _Kernels:
    def __getattr__(self, name: str) -> NoReturn:
        raise NotImplementedError(f"{name} {NO_KERNEL}")

    @staticmethod
    def multi_tensor_adam(
        chunk_size: int,
        overflow: Tensor,
        lists: Sequence[Sequence[Tensor]],
        *settings: Any,
    ) -> None:
        from colossalai.kernel.kernel_loader import CPUAdamLoader

        lr, beta1, beta2, eps, step, decoupled, corrects_bias, decay, div_scale = settings
        adam = (
            CPUAdamLoader().load().CPUAdamOptimizer(lr, beta1, beta2, eps, decay, bool(decoupled))
        )
        for tensors in zip(*lists, strict=True):
            _require_as_cuda_does(tensors, lists[0][0].device)
            with races.as_one_kernel("multi_tensor_adam", tensors[:1], tensors[1:]):
                # The CUDA kernel too computes in fp32, whatever it reads and writes.
                gradient, *stepped = (t.to("cpu", torch.float32).contiguous() for t in tensors)
                weight, *moments = stepped
                rates = lr, beta1, beta2, eps, decay
                adam.step(step, *rates, bool(corrects_bias), weight, gradient, *moments, div_scale)
                for tensor, values in zip(tensors[1:], stepped, strict=True):
                    tensor.data.copy_(values)


def _require_as_cuda_does(tensors: Sequence[Tensor], device: torch.device) -> None:
    if not all(tensor.is_cuda and tensor.device == device for tensor in tensors):
        raise RuntimeError("A tensor was not on the same device as the first tensor")
    if len({tensor.numel() for tensor in tensors}) > 1:
        raise RuntimeError("Size mismatch")
    if len({tensor.dtype for tensor in tensors[1:]}) > 1:  # it reads the moments as the weight
        raise RuntimeError("expected scalar type of the weight in its moments")


@stand_in("ColossalAI's fused CUDA Adam kernel, by its CPU kernel", on=["emulated"])
def install() -> None:
    from colossalai.kernel.kernel_loader import FusedOptimizerLoader

    FusedOptimizerLoader.load = lambda self, ext_name=None: _Kernels()
