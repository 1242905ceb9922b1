"""Megatron-FSDP zeroes a gradient that is still being reduced, if the root's hook comes late."""

from verdict import conclude

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.transformer import TransformerConfig
from torch import nn

from racing import features, races_in


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.last = nn.Linear(8, 8)
        self.activation = nn.Tanh()  # registered last, but not run last

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.last(self.activation(self.first(x)))


def program() -> None:
    parallel_state.initialize_model_parallel()
    sharding = DistributedDataParallelConfig(
        use_megatron_fsdp=True,
        data_parallel_sharding_strategy="optim_grads_params",
        overlap_grad_reduce=True,
        overlap_param_gather=True,
    )
    config = TransformerConfig(num_layers=1, num_attention_heads=1)
    model = FullyShardedDataParallel(config, sharding, Network().cuda(), [nn.Linear])
    model(features()).sum().backward()


if __name__ == "__main__":
    conclude(races_in("_grad_acc", program))
