"""Experts that are whole on each tensor-parallel rank are not reduced over those ranks."""

from pathlib import Path

from verdict import conclude

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import TransformerConfig

from megatron_training import EXPERTS, differs, run


def bug_shows(folder: Path) -> bool:
    parallel_state.initialize_model_parallel(2, expert_tensor_parallel_size=1)
    sizes = {"num_layers": 1, "hidden_size": 4, "num_attention_heads": 2}
    split = {"tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 1}
    config = TransformerConfig(**sizes, **split, **EXPERTS, use_cpu_initialization=True)
    expert = ColumnParallelLinear(
        4, 1, config=config, init_method=torch.nn.init.ones_, bias=False, is_expert=True
    )
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), expert.cuda())
    # Under sequence parallelism each rank has tokens of its own.
    tokens = torch.full((1, 1, 4), 1.0 + torch.distributed.get_rank()).cuda()
    model(tokens)[0].sum().backward()
    model.finish_grad_sync()
    return differs("1 + 2", expert.weight.main_grad[0, 0].item(), 3)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
