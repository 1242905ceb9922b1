"""A tensor is sharded over the process group of an earlier call, not the group that is passed.

`LayoutConverter.layout_converting` caches its steps, process groups included, under the specs and
shapes alone. `clear_layout_converter()` between the calls avoids it.
"""

from verdict import conclude

import torch
import torch.distributed as dist

from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    from colossalai.accelerator import get_accelerator
    from colossalai.tensor.d_tensor import shard_rowwise

    rows, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    columns, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    whole = torch.tensor([0.0, 1.0], device=get_accelerator().get_current_device())
    shard_rowwise(whole, rows)
    expected, actual = dist.get_rank(columns), shard_rowwise(whole, columns).item()
    print(f"rank {rank}: expected element {expected}, got {actual:g}")
    return actual != expected


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=4))
