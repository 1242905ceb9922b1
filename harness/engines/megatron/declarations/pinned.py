"""What the arrays do not reach: experts, checkpoints that change their layout, and known bugs."""

from typing import Any

from harness.case import Case, Options

_WHOLE: Options = {"distributed_optimizer": False, "fsdp": False}
_SHARDED: Options = {"distributed_optimizer": True, "fsdp": False}
_FSDP: Options = {"distributed_optimizer": True, "fsdp": True}
_RESHARDABLE: Options = {**_SHARDED, "optimizer_format": "fully_reshardable"}
_SPLIT: Options = {"tp": 2, "sequence_parallel": True}
_OVERLAPPED: Options = {"overlap_grad_reduce": True, "overlap_param_gather": True}
_RESHARDS = {"check": "checkpoint", "world_size": 4, "resume_world_size": 2, "precision": "bf16"}


def _case(model: str, mode: Options, options: Options, **fields: Any) -> Case:
    return Case(model=model, engine="megatron", options={**mode, **options}, **fields)


def _experts(mode: Options, options: Options, **fields: Any) -> Case:
    return _case("mixtral", mode, {"ep": 2, **options}, **fields)


EXPERTS = (
    *(_experts(mode, {}, clip=1.0) for mode in (_WHOLE, _SHARDED)),
    *(_experts(mode, {}, check="overflow", precision="bf16") for mode in (_WHOLE, _SHARDED)),
    _experts(_WHOLE, {}, check="overflow", precision="fp16"),
    _experts(_WHOLE, {}, check="checkpoint", precision="fp16"),
    _experts(_SHARDED, {}, check="checkpoint", precision="bf16", two_groups=True, schedule=True),
    _experts(_SHARDED, {"token_dispatcher": "alltoall"}, accumulate=2, recompute=True),
    _experts(_WHOLE, {**_SPLIT, "split_experts": False}, clip=1.0),
    _case("mixtral", _WHOLE, {**_SPLIT, "split_experts": False}),
    _case("mixtral", _SHARDED, _SPLIT, clip=1.0),
    _experts(_WHOLE, {**_SPLIT, "token_dispatcher": "alltoall"}, world_size=4),
    _experts(_WHOLE, {"pp": 2}, world_size=4, accumulate=2),
    _experts(_SHARDED, {"optimizer_instances": 2}, world_size=4),
    _experts(_SHARDED, {**_OVERLAPPED, "average_in_collective": True}, world_size=4),
    _experts(_FSDP, {}),
    _experts(_FSDP, {}, check="checkpoint", precision="bf16", world_size=4),
    _experts(_FSDP, {"average_in_collective": True}, world_size=4),
)
RESHARDED = (
    _case("gpt2", _WHOLE, {"tp": 2, "resume_tp": 1, "resume_pp": 2}, **_RESHARDS),
    _case("llama", _RESHARDABLE, {"pp": 2, "resume_tp": 2, "resume_pp": 1}, **_RESHARDS),
    _case("llama", _FSDP, {"tp": 2, "resume_tp": 1}, **_RESHARDS),
    _experts(
        _RESHARDABLE, {"resume_ep": 4}, **_RESHARDS | {"world_size": 2, "resume_world_size": 4}
    ),
    _experts(_WHOLE, {"resume_ep": 1}, **_RESHARDS),
)
# The plainest case of each public bug that the others do not show.
PUBLIC_BUGS = (
    _case("gpt2", _RESHARDABLE, {"pp": 2}, check="checkpoint", precision="bf16"),
    _case("gpt2", _FSDP, {"sharding_strategy": "no_shard", **_OVERLAPPED}, clip=1.0),
    _case("gpt2", _FSDP, {}, precision="bf16"),
)
