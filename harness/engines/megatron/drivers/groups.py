"""Megatron's process groups, which are global and take longer to make than a tiny case to run."""

from typing import Any

import torch.distributed as dist

from harness.engines.megatron.declarations.grid import Grid

_arranged_as: tuple[Any, Grid] | None = None
_made: list[dist.ProcessGroup] = []


def arrange(grid: Grid) -> None:
    """Keeps the last engine's groups if they are the same."""
    from megatron.core import parallel_state

    global _arranged_as
    if _arranged_as == (dist.group.WORLD, grid):
        return
    living = dist.distributed_c10d._world.pg_map
    parallel_state.destroy_model_parallel()  # which forgets most of them, and leaves them open
    for group in filter(living.__contains__, _made):
        dist.destroy_process_group(group)
    _forget_meshes()
    before = set(living)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=grid.tp,
        pipeline_model_parallel_size=grid.pp,
        virtual_pipeline_model_parallel_size=grid.chunks if grid.chunks > 1 else None,
        expert_model_parallel_size=grid.ep,
        expert_tensor_parallel_size=grid.expert_tp,
        num_distributed_optimizer_instances=grid.optimizer_instances,
    )
    _made[:] = [group for group in living if group not in before]
    _arranged_as = dist.group.WORLD, grid


def _forget_meshes() -> None:
    """DTensor would give Megatron-FSDP's tensors an equal mesh from its cache, of closed groups."""
    from torch.distributed.tensor import debug

    if clear := getattr(debug, "_clear_sharding_prop_cache", None):
        clear()
