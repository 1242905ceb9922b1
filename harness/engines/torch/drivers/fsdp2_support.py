"""What an older torch lacks for a case of FSDP2."""

import functools
import inspect
from collections.abc import Iterator

from torch import nn

from harness.case import Case, Options
from harness.engines.standins.gloo_support import why_no_average
from harness.engines.torch.declarations.fsdp2 import mesh_shape
from harness.engines.torch.drivers.distributed_checkpoint import torch_lacks
from harness.engines.torch.drivers.fsdp2_sharding import fsdp2_api, split_layers
from harness.engines.versions import mentions
from harness.workload.finding import find_model
from harness.workload.probing import traits_of


def _methods_called(case: Case, options: Options) -> Iterator[str]:
    is_helped = not case.unmended and traits_of(*case.model_key).routed
    if options["reduce_scatter_unused_params"] or is_helped:
        yield "set_reduce_scatter_unused_params"
    if options["gradient_division"] != "avg":
        yield "set_force_sum_reduction_for_comms"
    if options["gradient_division"] == "factor" or options["premul_sum"]:
        yield "set_gradient_divide_factor"


def _averages(case: Case, options: Options) -> bool:
    """Whether FSDP2 asks the backend for a mean over several ranks. In fp16 it asks for a sum."""
    shape = mesh_shape(options, case.most_ranks)
    in_fp16 = (
        case.precision == "fp16" and options["reduce_dtype"] != "fp32" and not options["autocast"]
    )
    data_ranks = shape["shard"] * shape.get("replicate", 1)
    return data_ranks > 1 and options["gradient_division"] == "avg" and not in_fp16


def _refuses_uneven_rows() -> bool:
    """By its source: the refusal itself comes only on ranks, from a mesh of two or more."""
    refusal = "FSDP+TP sharding does not support uneven sharding"
    return mentions("torch", "distributed/**/_fsdp_param.py", refusal)


@functools.cache
def _needs_a_micro_batch_for_each_stage() -> bool:
    """By its source too. Other releases ask that of 1F1B alone."""
    from torch.distributed.pipelining.schedules import PipelineScheduleSingle

    return "Number of microbatches" in inspect.getsource(PipelineScheduleSingle.__init__)


def why_no_tensor_parallelism(case: Case, style: str) -> str | None:
    """For weights whose rows both tensor parallelism and FSDP2 cut."""
    if not _refuses_uneven_rows():
        return None
    cut_by_rows = nn.Linear if style == "colwise" else nn.Embedding
    layers = split_layers(find_model(*case.model_key).build(seed=0))
    rows = [len(layer.weight) for layer in layers if isinstance(layer, cut_by_rows)]
    sizes = (case.world_size, case.resume_world_size or case.world_size)
    if any(count % size for count in rows for size in sizes):
        return torch_lacks("uneven shards under both tensor parallelism and FSDP2")
    return None


def unsupported(case: Case, options: Options) -> str | None:
    api = fsdp2_api()
    for method in _methods_called(case, options):
        if not hasattr(api.FSDPModule, method):
            return torch_lacks(f"FSDPModule.{method}")
    arguments = inspect.signature(api.fully_shard).parameters
    if options["shard_dim"] and "shard_placement_fn" not in arguments:
        return torch_lacks("shard_placement_fn in fully_shard")
    is_split = options["parallelism"] == "tp"
    if is_split and (reason := why_no_tensor_parallelism(case, str(options["tp_style"]))):
        return reason
    stages = mesh_shape(options, case.most_ranks).get("pp", 0)
    if case.accumulate < stages and _needs_a_micro_batch_for_each_stage():
        return torch_lacks("pipelines with fewer micro-batches than stages")
    return why_no_average("FSDP2") if _averages(case, options) else None
