"""The CPU as the device of ColossalAI's FSDP plugin."""

from typing import Any

import torch

from harness.engines.standins import stand_in


@stand_in("the device of ColossalAI's FSDP plugin")
def install() -> None:
    from colossalai.booster.plugin import torch_fsdp_plugin
    from torch.distributed.fsdp import FullStateDictConfig

    def already_on_the_cpu(**settings: Any) -> FullStateDictConfig:
        """FSDP frees the source of an offload, which from the CPU to itself is also the copy."""
        return FullStateDictConfig(**settings | {"offload_to_cpu": False})

    torch_fsdp_plugin.FullStateDictConfig = already_on_the_cpu
    vars(torch.cuda).update(current_device=lambda: torch.device("cpu"))
