"""`Linear1D_Col` with ring sequence parallelism computes a wrong weight gradient.

`_ring_as_gather` in shardformer/layer/_operation.py saves the gathered input for the backward
pass. For the last piece it saves `send_tensors` where it multiplied `recv_tensors`, and on more
than two ranks it saves buffers that later steps overwrite.
"""

from verdict import conclude

import torch
import torch.distributed as dist

from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    from colossalai.accelerator import get_accelerator
    from colossalai.shardformer.layer import Linear1D_Col

    accelerator = get_accelerator()
    device = accelerator.get_current_device()
    if device.type == "cpu":  # the layers save the device's generator when they are built
        accelerator.get_rng_state, accelerator.set_rng_state = (
            torch.get_rng_state,
            torch.set_rng_state,
        )
        accelerator.manual_seed = torch.manual_seed
    whole = torch.nn.Linear(1, world_size, bias=False, device=device)
    layer = Linear1D_Col.from_native_module(whole, dist.group.WORLD, seq_parallel_mode="ring")
    # The sequence is 1, 10, with one token on each rank. The gradient of each weight is its sum.
    layer(torch.full((1, 1, 1), 10.0**rank, device=device)).sum().backward()
    actual = layer.weight.grad.item()
    print(f"rank {rank}: weight gradient expected 11, got {actual:g}")
    return actual != 11


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
