"""With NO_SHARD, CPU offload and original parameters, FSDP goes back on loaded weights."""

from pathlib import Path

from verdict import conclude

import torch
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, ShardingStrategy

from torch_ranks import differs, run


def bug_shows(rank: int, folder: Path) -> bool:
    # On CPU ranks: pinning copies, as it does beside a GPU, and there is nothing to wait for.
    torch.Tensor.pin_memory = lambda self, device=None: self.clone()  # type: ignore[method-assign]
    torch.cpu.Stream.synchronize = lambda self: None  # type: ignore[attr-defined]
    model = FullyShardedDataParallel(
        torch.nn.Linear(1, 1, bias=False),
        sharding_strategy=ShardingStrategy.NO_SHARD,
        cpu_offload=CPUOffload(offload_params=True),
        use_orig_params=True,
        device_id=torch.device("cpu"),
    )
    model.load_state_dict({"weight": torch.full((1, 1), 5.0)})
    model(torch.ones(1, 1)).sum().backward()
    return differs("the weight after a pass", next(model.parameters()), torch.tensor([5.0]))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
