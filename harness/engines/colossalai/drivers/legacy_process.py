"""Lets ColossalAI's legacy ZeRO live in a process group, and take a model, that it did not make."""

import torch
import torch.distributed as dist
from torch import nn

from harness.engines.colossalai.standins import cpu_device, legacy_cuda


def join_legacy_context(device: torch.device) -> None:
    """Makes the live process group the data-parallel one, and stands in for CUDA on a CPU.

    `colossalai.legacy.launch` does this too, but insists on starting the group itself.
    """
    from colossalai.legacy.context import ParallelMode
    from colossalai.legacy.core import global_context

    cpu_device.install_accelerator(device)
    legacy_cuda.install(device)
    ranks = list(range(dist.get_world_size()))
    global_context._register_dist(
        dist.get_rank(), len(ranks), dist.group.WORLD, None, ranks, ParallelMode.DATA
    )
    global_context.num_processes_on_current_node = len(ranks)


class TensorsOf(nn.Module):
    """Holds a finished model's tensors, for ZeroInitContext, which converts only new modules."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        for number, parameter in enumerate(model.parameters()):
            self.register_parameter(f"parameter_{number}", parameter)
        for number, buffer in enumerate(model.buffers()):
            self.register_buffer(f"buffer_{number}", buffer)
