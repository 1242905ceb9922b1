"""Megatron's DDP or FSDP around each chunk, joined to its schedules as its training script does."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from harness.case import Options

_AS_MEGATRON_NAMES_THEM = (
    "overlap_grad_reduce", "overlap_param_gather",
    "grad_reduce_in_fp32", "average_in_collective",
)  # fmt: skip


def wrap(networks: Sequence[Any], options: Options) -> list[Any]:
    from megatron.core import distributed
    from megatron.core.transformer.module import Float16Module

    config, wrapper = networks[0].config, distributed.DistributedDataParallel
    settings = {name: options[name] for name in _AS_MEGATRON_NAMES_THEM}
    if options["fsdp"]:
        from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel

        wrapper, settings["use_megatron_fsdp"] = FullyShardedDataParallel, True
        settings["data_parallel_sharding_strategy"] = options["sharding_strategy"]
    if options["bucket_size"] != "default":
        settings["bucket_size"] = options["bucket_size"]
    ddp_config = distributed.DistributedDataParallelConfig(
        use_distributed_optimizer=options["distributed_optimizer"],
        num_distributed_optimizer_instances=options["optimizer_instances"],
        **settings,
    )
    if config.fp16 or config.bf16:
        networks = [Float16Module(config, network) for network in networks]
    chunks = [
        wrapper(config, ddp_config, network, disable_bucketing=index > 0)
        for index, network in enumerate(networks)
    ]
    config.finalize_model_grads_func = distributed.finalize_model_grads
    if ddp_config.overlap_grad_reduce:
        each = [chunk.no_sync for chunk in chunks]
        config.no_sync_func = each if len(each) > 1 else each[0]
    return chunks


@contextlib.contextmanager
def weights_gathered(chunks: Sequence[Any]) -> Iterator[None]:
    """Under `overlap_param_gather`, evaluating and saving belong in here."""
    overlapping = [chunk for chunk in chunks if getattr(chunk, "use_forward_hook", False)]
    for chunk in overlapping:
        chunk.disable_forward_pre_hook()
    yield
    for chunk in overlapping:
        chunk.enable_forward_pre_hook()
