"""Builds the plugin that a job asks for."""

import functools
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from harness.case import Options
from harness.engines.colossalai.declarations.hybrid import Grid, pipeline_runs
from harness.engines.colossalai.drivers.booster import scaler_arguments
from harness.engines.protocol import Job

# Both hold a few small tensors, and less than a large one.
TINY_ZERO_BUCKET_IN_M = 2**-11
TINY_DDP_BUCKET_MB = 2**-9

PASSED_AS_THEY_ARE = (
    "make_vocab_size_divisible_by",
    "parallel_output",
    "enable_flash_attention",
    "dp_outside",
    "gradient_as_bucket_view",
    "overlap_communication",
    "overlap_allgather",
    "cpu_offload",
    "enable_metadata_cache",
    "overlap_p2p",
    "pp_style",
)


def build_plugin(job: Job, options: Options) -> Any:
    from colossalai.booster.plugin import hybrid_parallel_plugin

    grid = Grid.of(options)
    micro_batches = job.case.accumulate // pipeline_runs(job.case)
    is_zero_bubble = options["pp_style"] == "zbv"
    mesh = functools.partial(_lasting_mesh, dist.group.WORLD)
    with mock.patch.object(hybrid_parallel_plugin, "ProcessGroupMesh", mesh):
        return hybrid_parallel_plugin.HybridParallelPlugin(
            tp_size=grid.tp,
            pp_size=grid.pp,
            sp_size=grid.sp,
            enable_sequence_parallelism=grid.sequence_mode is not None,
            sequence_parallelism_mode=grid.sequence_mode,
            precision=job.case.precision,
            max_norm=job.case.clip or 0.0,
            zero_stage=options["zero_stage"] if options["zero"] else 0,
            zero_bucket_size_in_m=TINY_ZERO_BUCKET_IN_M,
            communication_dtype=torch.float32 if options["communication_dtype"] == "fp32" else None,
            ddp_bucket_cap_mb=TINY_DDP_BUCKET_MB,
            find_unused_parameters=job.traits.unused,
            num_microbatches=micro_batches,
            num_model_chunks=1 if options["pp_style"] == "1f1b" else 2,
            scheduler_nodes=_v_schedule(grid.pp, micro_batches) if is_zero_bubble else None,
            **{name: options[name] for name in PASSED_AS_THEY_ARE},
            **scaler_arguments(job.loss_scaling),
        )


@functools.cache
def _lasting_mesh(world: Any, *shape: int) -> Any:
    """The engine's own mesh, kept for the next plugin of this shape in this world.

    A plugin would otherwise connect new groups, and destroy them whenever it is collected.
    """
    from colossalai.cluster import ProcessGroupMesh

    mesh = ProcessGroupMesh(*shape)
    mesh.destroy_mesh_process_groups = lambda: None
    return mesh


def _v_schedule(stages: int, micro_batches: int) -> Any:
    """The zero-bubble order for passes that all cost the same."""
    from colossalai.pipeline.schedule.v_schedule import PipelineGraph

    costs = {"f_cost": 1, "b_cost": 1, "w_cost": 1, "c_cost": 1}
    # What a forward pass takes, the two halves of the backward pass give back.
    memory = {"f_mem": 2, "b_mem": -1, "w_mem": -1}
    return PipelineGraph(stages, micro_batches, **costs, **memory).get_v_schedule()
