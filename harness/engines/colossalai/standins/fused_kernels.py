"""ColossalAI's CUDA kernels for optimizers and norms, on emulated GPUs.

It has them from Apex, and so the arithmetic is shared. One module serves HybridAdam, FusedAdam,
FusedSGD, FusedLAMB and the legacy gradient clipping, and another serves MixedFusedLayerNorm.
"""

import itertools
from functools import partial
from types import SimpleNamespace

import torch

from harness.engines.standins import multi_tensor, stand_in
from harness.engines.standins.apex import norms

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


def _optimizer_kernels() -> SimpleNamespace:
    """Each takes the dtypes that ColossalAI compiles it for. Only Adam takes bf16."""
    adam_dtypes = [
        (gradient, weight, weight, weight)
        for gradient, weight in itertools.product([FP32, FP16, BF16], repeat=2)
        if {gradient, weight} != {FP16, BF16}
    ]
    sgd_dtypes = [(FP32, FP32, FP32), (FP16, FP16, FP16), (FP16, FP32, FP32)]
    scale_dtypes = list(itertools.product([FP32, FP16], repeat=2))
    return SimpleNamespace(
        multi_tensor_adam=partial(multi_tensor.adam, dtypes=adam_dtypes),
        multi_tensor_sgd=partial(multi_tensor.sgd, dtypes=sgd_dtypes),
        multi_tensor_lamb=partial(multi_tensor.lamb, dtypes=[(FP32,) * 4, (FP16,) * 4]),
        multi_tensor_l2norm=partial(multi_tensor.l2norm, dtypes=[(FP32,), (FP16,)]),
        multi_tensor_scale=partial(multi_tensor.scale, dtypes=scale_dtypes),
    )


@stand_in("ColossalAI's fused optimizer kernels, by torch's ops", on=["emulated"])
def install_optimizers() -> None:
    from colossalai.kernel.kernel_loader import FusedOptimizerLoader

    kernels = _optimizer_kernels()
    FusedOptimizerLoader.load = lambda self, ext_name=None: kernels


@stand_in("ColossalAI's fused layer norm, by torch's ops", on=["emulated"])
def install_layer_norm() -> None:
    from colossalai.kernel.kernel_loader import LayerNormLoader

    kernels = SimpleNamespace(
        forward_affine=norms.mixed_layer_norm, backward_affine=norms.affine_layer_norm_backward
    )
    LayerNormLoader.load = lambda self, ext_name=None: kernels
