"""ColossalAI's HybridAdam, which steps each tensor with a kernel of the device that it is on."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from harness.engines.protocol import Job
from harness.engines.standins import colossalai_cpu_adam


def prepare_hybrid_adam(backend: str) -> None:
    """For `Engine.prepare`: builds the CPU kernel before any rank waits for it."""
    if backend == "gloo" and colossalai_cpu_adam.is_needed():
        colossalai_cpu_adam.build()


def hybrid_adam(job: Job, named_parameters: Iterable[tuple[str, Tensor]]) -> Optimizer:
    """The job's Adam or AdamW. An adapter that calls this refuses SGD."""
    from colossalai.nn.optimizer import HybridAdam

    plan = job.optimizer
    if plan.kind not in ("adam", "adamw"):
        raise ValueError(f"HybridAdam cannot stand for {plan.kind}")
    colossalai_cpu_adam.install(job.env.device)
    groups = plan.groups(named_parameters)
    return HybridAdam(groups, adamw_mode=plan.kind == "adamw", **plan.defaults)
