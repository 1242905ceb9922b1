"""With ring sequence parallelism, the parallel linears ignore `seq_parallel_dim`.

shardformer/layer/_operation.py does not pass `dim` on to `_ring_as_gather` or
`_ring_as_reducescatter`, so both work along their default, dimension 1.
"""

from verdict import conclude

import torch
import torch.distributed as dist

from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    from colossalai.accelerator import get_accelerator
    from colossalai.shardformer.layer import Linear1D_Col, Linear1D_Row

    accelerator = get_accelerator()
    device = accelerator.get_current_device()
    if device.type == "cpu":  # the layers save the device's generator when they are built
        accelerator.get_rng_state, accelerator.set_rng_state = (
            torch.get_rng_state,
            torch.set_rng_state,
        )
        accelerator.manual_seed = torch.manual_seed
    wrong = False
    # The whole input and output are (sequence 4, batch 6, features 2).
    for parallel, input_shape, expected in (
        (Linear1D_Col, (2, 6, 2), (4, 6, 1)),
        (Linear1D_Row, (4, 6, 1), (2, 6, 2)),
    ):
        layer = parallel.from_native_module(
            torch.nn.Linear(2, 2, device=device),
            dist.group.WORLD,
            seq_parallel_mode="ring",
            seq_parallel_dim=0,
        )
        actual = tuple(layer(torch.ones(input_shape, device=device)).shape)
        print(f"rank {rank}: {parallel.__name__} output expected {expected}, got {actual}")
        wrong |= actual != expected
    return wrong


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
