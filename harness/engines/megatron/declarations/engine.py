"""Megatron-Core's options, and what it refuses."""

from collections.abc import Sequence
from typing import Any

from harness.case import OWN, Case
from harness.engines.declarations import Declarations
from harness.engines.megatron.declarations.grid import Grid
from harness.engines.megatron.declarations.pinned import EXPERTS, PUBLIC_BUGS, RESHARDED
from harness.engines.recipe import CheckpointOffer
from harness.engines.rules import Rule, needs
from harness.workload.traits import ModelTraits

# The classes of transformers that a GPTModel can be configured to equal.
FAMILIES = {
    "transformers.models.gpt2.modeling_gpt2.GPT2LMHeadModel": "gpt2",
    "transformers.models.llama.modeling_llama.LlamaForCausalLM": "llama",
    "transformers.models.mistral.modeling_mistral.MistralForCausalLM": "llama",
    "transformers.models.mixtral.modeling_mixtral.MixtralForCausalLM": "mixtral",
}
# They are options only so that asking for one gives the reason.
NEED_TRANSFORMER_ENGINE = {"transformer_engine": (True,), "fp8": (True,), "cp": (2,)}
ZERO_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}

_RESUMED_SIZES = ("resume_tp", "resume_pp", "resume_ep")


class Megatron(Declarations):
    name = "megatron"
    library = "megatron.core"
    install_command = "pip install megatron-core einops"
    preload = ("harness.engines.megatron.drivers.preloaded",)
    axes = {
        "distributed_optimizer": (False, True),
        "fsdp": (False, True),
        "sharding_strategy": ("optim_grads_params", "optim_grads", "optim", "no_shard"),
        "tp": (1, 2),
        "sequence_parallel": (False, True),
        "pp": (1, 2),
        "interleaved": (False, True),
        "ep": (1, 2),
        "split_experts": (True, False),
        "token_dispatcher": ("allgather", "alltoall"),
        "overlap_grad_reduce": (False, True),
        "overlap_param_gather": (False, True),
        "bucket_size": ("default", 500),
        "grad_reduce_in_fp32": (False, True),
        "average_in_collective": (False, True),
        "optimizer_instances": (1, 2),
        "optimizer_format": ("dp_reshardable", "fully_reshardable"),
        "mend_checkpoints": (True, False),
        **dict.fromkeys(_RESUMED_SIZES, ("same",)),
        "transformer_engine": (False,),
        "fp8": (False,),
        "cp": (1,),
    }
    beyond_the_arrays = {
        **dict.fromkeys(("tp", "pp", "ep"), (4, 8)),
        **dict.fromkeys(_RESUMED_SIZES, (1, 2, 4, 8)),
        **NEED_TRANSFORMER_ENGINE,
    }
    mode_axes = ("distributed_optimizer", "fsdp")
    smoke_variants = (
        {"distributed_optimizer": True, "fsdp": False, "tp": 2, "sequence_parallel": True},
        {"distributed_optimizer": False, "fsdp": False, "pp": 2},
    )
    pinned = (*EXPERTS, *RESHARDED, *PUBLIC_BUGS)
    rules = (
        Rule(
            "it builds a network of its own, and is mapped only to transformers' GPT2LMHeadModel, "
            "LlamaForCausalLM, MistralForCausalLM and MixtralForCausalLM",
            {"family": None},
        ),
        Rule("its own network has no frozen parameters", {"frozen": True}),
        Rule("its network takes no padding mask or rotary positions", {"places_tokens": True}),
        Rule("its network returns logits, so the model needs a criterion", {"own_loss": True}),
        Rule("it builds its own optimizer: Adam, AdamW or SGD", {"optimizer": OWN}),
        Rule("its schedules decide when gradients are reduced", {"no_sync": True}),
        Rule(
            "the world size must be a multiple of tp x pp x optimizer_instances, and of ep times "
            "that",
            {"grid_fills_the_world": False},
        ),
        Rule(
            "the distributed optimizer asserts that it steps Adam",
            {"distributed_optimizer": True, "optimizer": "sgd"},
        ),
        Rule("Megatron-FSDP's mesh has no pipeline stages", {"fsdp": True, "pipelined": True}),
        Rule(
            "experts under tensor parallelism need sequence_parallel=true",
            {"family": "mixtral", "splits_tensors": True, "sequence_parallel": False},
        ),
        Rule(
            "the interleaved schedule needs the stages to divide the micro-batches",
            {"interleaved": True, "stages_divide_micro_batches": False},
        ),
        *needs("fsdp", "distributed_optimizer=true", {"distributed_optimizer": True}),
        *needs("sharding_strategy", "fsdp=true", {"fsdp": True}),
        *needs(("sequence_parallel", "split_experts"), "tp above 1", {"splits_tensors": True}),
        *needs("interleaved", "pp above 1", {"pipelined": True}),
        *needs(
            ("ep", "resume_ep", "token_dispatcher", "split_experts"),
            "a model with experts",
            {"family": "mixtral"},
        ),
        *needs(
            "overlap_param_gather",
            "distributed_optimizer=true and overlap_grad_reduce=true",
            {"distributed_optimizer": True, "overlap_grad_reduce": True},
        ),
        *needs(
            "bucket_size",
            "overlap_grad_reduce=true or fsdp=true",
            [{"overlap_grad_reduce": True}, {"fsdp": True}],
        ),
        *needs("grad_reduce_in_fp32", "fp16 or bf16", {"precision": ("fp16", "bf16")}),
        *needs(
            "optimizer_instances", "distributed_optimizer=true", {"distributed_optimizer": True}
        ),
        *needs(
            ("optimizer_format", "mend_checkpoints"),
            "the checkpoint check, and distributed_optimizer=true",
            {"check": "checkpoint", "distributed_optimizer": True},
        ),
        *needs("optimizer_format", "fsdp=false", {"fsdp": False}),
        *needs(_RESUMED_SIZES, "the checkpoint check", {"check": "checkpoint"}),
        *needs(
            _RESUMED_SIZES,
            "optimizer_format=fully_reshardable",
            [
                {"distributed_optimizer": False},
                {"fsdp": True},
                {"optimizer_format": "fully_reshardable"},
            ],
        ),
    )

    @classmethod
    def facts(cls, case: Case, traits: ModelTraits) -> dict[str, Any]:
        facts = super().facts(case, traits)
        grids = [(Grid.of(facts), case.world_size)]
        if case.resume_world_size:
            grids.append((Grid.of(facts, reshards=True), case.resume_world_size))
        return facts | {
            "family": FAMILIES.get(traits.class_name),
            "grid_fills_the_world": all(grid.fills(ranks) for grid, ranks in grids),
            "splits_tensors": any(grid.tp > 1 for grid, _ in grids),
            "pipelined": any(grid.pp > 1 for grid, _ in grids),
            "stages_divide_micro_batches": all(case.accumulate % g.pp == 0 for g, _ in grids),
        }

    @classmethod
    def help(cls, case: Case, traits: ModelTraits) -> Sequence[str]:
        options = cls.options_of(case)
        loads = case.check == "checkpoint" and options["distributed_optimizer"]
        if loads and options["mend_checkpoints"]:
            return ["its checkpoints were made to work with torch's Adam, and loaded under no_grad"]
        return ()

    @classmethod
    def zero_stage(cls, case: Case) -> int:
        options = cls.options_of(case)
        if options["fsdp"]:
            return ZERO_STAGES[str(options["sharding_strategy"])]
        return int(options["distributed_optimizer"])

    @classmethod
    def needs_gpu(cls, case: Case) -> bool:
        return True

    @classmethod
    def checkpoint_offer(cls, case: Case, traits: ModelTraits) -> CheckpointOffer:
        return CheckpointOffer(
            after_skip=case.precision == "fp16", weights_alone=True, other_world_size=True
        )
