"""For each engine, the files that hold its waits and the cases that are to reach them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness.case import Case
from harness.run.api import make_case

_SETTINGS = {field.name for field in dataclasses.fields(Case)}


class Study(NamedTuple):
    engine: str
    model: str  # unless a case names another
    files: tuple[str, ...]  # as `sites_under` takes them
    #: Each holds a case's settings and the engine's options. Cheap and revealing ones come first.
    first_try: Sequence[dict[str, Any]]
    #: Those that were written for a site that the first try left uncaught or unreached.
    added: Sequence[dict[str, Any]] = ()

    def cases(self) -> list[Case]:
        return [self._case(words) for words in (*self.first_try, *self.added)]

    def _case(self, words: dict[str, Any]) -> Case:
        settings = {name: value for name, value in words.items() if name in _SETTINGS}
        options = {name: value for name, value in words.items() if name not in _SETTINGS}
        model = settings.pop("model", self.model)
        return make_case(model, self.engine, options, mend=True, **settings)

    def owns(self, file: str) -> bool:
        return file in self.files or f"{file.rpartition('/')[0]}/" in self.files


BF16: dict[str, Any] = {"precision": "bf16"}
FP16: dict[str, Any] = {"precision": "fp16"}
TWICE, FOUR_RANKS = {"accumulate": 2}, {"world_size": 4}
CHECKPOINT = {"check": "checkpoint"}
TWO_STEPS: dict[str, Any] = {"steps": 2}

FSDP = Study(
    "fsdp",
    "simple_net",
    ("torch/distributed/fsdp/",),
    [
        BF16 | TWICE | {"forward_prefetch": True, "reduce_dtype": "fp32"},
        {"backward_prefetch": "none", "limit_all_gathers": False, "clip": 1.0},
        FP16 | {"cpu_offload": True},
        BF16 | TWICE | {"replicate_only": True, "no_sync": True},
        BF16 | FOUR_RANKS | {"sharding_strategy": "hybrid_shard"},
        CHECKPOINT | {"checkpoint_form": "full"},
    ],
    added=[
        # Under mixed precision, a second record_stream protects each of these tensors.
        {"cpu_offload": True},
        TWICE | FOUR_RANKS | {"sharding_strategy": "hybrid_shard"},
    ],
)
FSDP2 = Study(
    "fsdp2",
    "simple_net",
    ("torch/distributed/fsdp/_fully_shard/", "torch/distributed/pipelining/"),
    [
        BF16 | TWICE | {"prefetch": True, "set_is_last_backward": True},
        {"model": "nested_model", "wrap": "layers", "clip": 1.0},
        BF16 | {"offload": True},
        TWICE | {"parallelism": "pp", "pp_schedule": "InterleavedZeroBubble"},
        BF16 | TWICE | FOUR_RANKS | {"parallelism": "hsdp"},
        FOUR_RANKS | {"reshard_after_forward": 2},
    ],
    added=[
        # No reduce-scatter then follows a mistargeted prefetch on its communicator.
        TWICE | {"no_sync": True},
        BF16 | TWICE | FOUR_RANKS | {"parallelism": "hsdp", "set_is_last_backward": True},
    ],
)

_OVERLAP, _OFFLOAD = {"overlap_comm": True}, {"offload_optimizer": True}
_PERSISTENT = {"param_persistence_threshold": 12}
DEEPSPEED = Study(
    "deepspeed",
    "simple_net",
    (
        *("deepspeed/runtime/", "deepspeed/runtime/zero/", "deepspeed/runtime/pipe/"),
        "deepspeed/utils/timer.py",
    ),
    [
        {"stage": 2} | _OVERLAP | BF16 | TWICE,
        {"stage": 2} | _OVERLAP | _OFFLOAD | BF16 | TWICE,
        {"stage": 2, "contiguous_gradients": False} | _OVERLAP,
        {"stage": 1, "reduce_scatter": False, "communication_data_type": "fp32"} | _OVERLAP | FP16,
        {"stage": 3} | _OVERLAP | BF16 | TWICE,
        {"stage": 3, "offload_param": True} | _OVERLAP | _OFFLOAD | BF16 | TWICE,
        {"stage": 3, "fetch": "sequential", "contiguous_gradients": False} | _OVERLAP,
        {"stage": 3, "param_persistence_threshold": 12, "leaf_module": True} | _OVERLAP | FP16,
        {"stage": 3, "zero_hpz_partition_size": 2} | _OVERLAP,
        {"stage": 1, "pipeline": True, "dualpipev": True, "accumulate": 4},
    ],
    added=[
        {"stage": 2} | _OFFLOAD | BF16 | TWICE,
        # In simple_net, the next bucket's wait comes before any tensor could reuse a gradient.
        {"stage": 2, "model": "nested_model", "reduce_scatter": False} | _OVERLAP,
        {"stage": 2, "model": "nested_model", "contiguous_gradients": False} | _OVERLAP | _OFFLOAD,
        {"stage": 2, "contiguous_gradients": False} | _OVERLAP | BF16 | TWICE,
        {"stage": 2, "boundary": "coalesced"} | _OVERLAP | TWICE,
        {"stage": 3, "model": "hanging_param_model", "fetch": "all_reduce"} | _OVERLAP,
        # Without accumulation, the check of its first trace and then its timer make the CPU wait
        # between every step and the next forward pass.
        {"stage": 3} | _OVERLAP | _OFFLOAD | BF16 | TWICE,
        {"stage": 3, "model": "awkward_shapes"} | _PERSISTENT | _OVERLAP | TWICE,
        {"engine_config": Path(__file__).with_name("one_persistent_parameter.json")},
        # When its trace proves wrong, the default stream takes over the prefetches in flight.
        {"stage": 3, "model": "alternating_branches"} | _OVERLAP | TWICE,
        {"stage": 3, "world_size": 1, "offload_param": True} | _OVERLAP | _OFFLOAD,
    ],
)

COLOSSALAI_ZERO = Study(
    "colossalai-zero",
    "simple_net",
    ("colossalai/zero/low_level/",),
    [
        {"stage": 2, "overlap_allgather": True} | BF16 | TWICE,
        {"stage": 1, "cpu_offload": True} | FP16,
    ],
)
COLOSSALAI_GEMINI = Study(
    "colossalai-gemini",
    "simple_net",
    tuple(f"colossalai/zero/gemini/{folder}" for folder in ("", "chunk/", "memory_tracer/")),
    [
        {"chunks": "tiny", "max_prefetch": 2, "enable_async_reduce": False} | BF16,
        {"chunks": "tiny"} | BF16 | TWICE,
        {"chunks": "tiny", "placement_policy": "auto", "enable_async_reduce": False} | FP16,
    ],
)
COLOSSALAI_LEGACY = Study(
    "colossalai-legacy",
    "simple_net",
    ("colossalai/legacy/zero/sharded_model/",),
    [BF16 | TWICE, FP16 | {"tensor_placement_policy": "auto", "reduce_scatter_bucket_size_mb": 0}],
)
_FOUR_LAYERS = {"model": "llama", "model_config": {"num_hidden_layers": 4}}
COLOSSALAI_HYBRID = Study(
    "colossalai-hybrid",
    "gpt2",
    ("colossalai/pipeline/", "colossalai/pipeline/schedule/", "colossalai/shardformer/layer/"),
    [
        TWO_STEPS | {"parallel": "tp"},
        TWO_STEPS | {"parallel": "sp", "sequence_parallelism_mode": "split_gather"},
        TWO_STEPS | {"parallel": "sp", "sequence_parallelism_mode": "ring"},
        TWO_STEPS | TWICE | {"parallel": "pp"},
        TWO_STEPS | TWICE | {"parallel": "pp", "pp_style": "interleaved"},
        TWO_STEPS | _FOUR_LAYERS | {"parallel": "pp", "pp_style": "zbv", "accumulate": 4},
    ],
    added=[TWO_STEPS | {"model": "llama", "parallel": "sp", "sequence_parallelism_mode": "ring"}],
)

_SHARDED = TWO_STEPS | {"distributed_optimizer": True}
_OVERLAPPED = _SHARDED | {"overlap_grad_reduce": True, "overlap_param_gather": True}
_INSTANCES = FOUR_RANKS | {"optimizer_instances": 2}
MEGATRON = Study(
    "megatron",
    "gpt2",
    (
        "megatron/core/distributed/",
        "megatron/core/distributed/fsdp/src/megatron_fsdp/",
        "megatron/core/pipeline_parallel/p2p_communication.py",
        "megatron/core/pipeline_parallel/schedules.py",
        "megatron/core/tensor_parallel/",
        "megatron/core/transformer/moe/",
    ),
    [
        _OVERLAPPED | BF16 | {"bucket_size": 500},
        _OVERLAPPED | TWICE | {"fsdp": True},
        TWO_STEPS | {"tp": 2},
        TWO_STEPS | {"tp": 2, "sequence_parallel": True},
        TWO_STEPS | TWICE | {"pp": 2, "interleaved": True},
        TWO_STEPS | {"model": "mixtral", "ep": 2, "token_dispatcher": "alltoall"},
        _OVERLAPPED | _INSTANCES,
        _OVERLAPPED | _INSTANCES | {"fsdp": True},
    ],
    added=[
        TWO_STEPS | TWICE | {"pp": 2},
        TWO_STEPS | {"pp": 2, "interleaved": True, "accumulate": 4},
        _SHARDED | {"fsdp": True, "sharding_strategy": "optim"},
    ],
)

STUDIES = {
    study.engine: study
    for study in (
        *(FSDP, FSDP2, DEEPSPEED),
        *(COLOSSALAI_ZERO, COLOSSALAI_GEMINI, COLOSSALAI_HYBRID, COLOSSALAI_LEGACY, MEGATRON),
    )
}
