"""ColossalAI's HybridAdam, which steps each tensor with a kernel of the device that it is on."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from harness.engines import colossalai_cuda_adam
from harness.engines.colossalai.standins import fused_kernels
from harness.engines.protocol import Job
from harness.engines.standins import backend_of, colossalai_cpu_adam


def prepare_hybrid_adam(backend: str) -> None:
    """For `Engine.prepare`: builds its kernels before any rank waits for them."""
    if backend == "nccl":
        colossalai_cuda_adam.build()
    if colossalai_cpu_adam.is_needed():
        colossalai_cpu_adam.build()


def install_kernels(device: torch.device) -> None:
    colossalai_cpu_adam.install(device)
    fused_kernels.install_optimizers(device)
    if backend_of(device) == "nccl":
        colossalai_cuda_adam.install()


def hybrid_adam(job: Job, named_parameters: Iterable[tuple[str, Tensor]]) -> Optimizer:
    """The job's Adam or AdamW. An adapter that calls this refuses SGD."""
    from colossalai.nn.optimizer import HybridAdam

    plan = job.optimizer
    if plan.kind not in ("adam", "adamw"):
        raise ValueError(f"HybridAdam cannot stand for {plan.kind}")
    install_kernels(job.env.device)
    groups = plan.groups(named_parameters)
    return HybridAdam(groups, adamw_mode=plan.kind == "adamw", **plan.defaults)
