"""DeepSpeed, as one engine whose modes are its stages."""

from collections.abc import Mapping, Sequence
from typing import Any

from harness.case import Case, Options
from harness.engines.declarations import Declarations
from harness.engines.deepspeed.declarations.options import (
    AXES,
    BUILT_FROM_CONFIG,
    casts_weights,
    skips_nonfinite,
    uses_bf16_optimizer,
    with_cast_buffers,
)
from harness.engines.deepspeed.declarations.pinned import PINNED
from harness.engines.deepspeed.declarations.rules import RULES
from harness.engines.deepspeed.declarations.users_config.reading import (
    read_config,
    read_config_for_bugs,
)
from harness.engines.recipe import CheckpointOffer
from harness.engines.rules import Rule
from harness.workload.traits import ModelTraits


class DeepSpeed(Declarations):
    name = "deepspeed"
    library = "deepspeed"
    install_command = "DS_BUILD_OPS=0 pip install deepspeed"
    preload = (
        "deepspeed",
        "deepspeed.runtime.zero.stage3",
        "deepspeed.utils.zero_to_fp32",
        "harness.engines.deepspeed.drivers.preloaded",
    )
    axes = AXES
    mode_axes = ("stage", "pipeline")
    loop_axes = ("boundary", "backward", "tells_accumulation", "forwards_first", "forward")
    rules = (*RULES, Rule("zero.Init is for stage 3", unless=[{"init": "plain"}, {"stage": 3}]))
    tried_singly = tuple(BUILT_FROM_CONFIG)
    pinned = PINNED
    tries_any_reentrance = True
    inits = ("lazy", "lazy_loaded")
    compiles = ("model", "blocks")
    takes_dropout = True

    @classmethod
    def read_config(
        cls, path: str, flags: Mapping[str, Any], options: Options, elements: int
    ) -> dict[str, Any]:
        return read_config(path, flags, options, elements)

    @classmethod
    def read_config_for_bugs(
        cls, path: str, flags: Mapping[str, Any], options: Options
    ) -> dict[str, Any]:
        return read_config_for_bugs(path, flags, options)

    @classmethod
    def keeps_masters(cls, case: Case) -> bool:
        return not cls.options_of(case)["bf16_optimizer_states"]

    @classmethod
    def facts(cls, case: Case, traits: ModelTraits) -> dict[str, Any]:
        facts = super().facts(case, traits)
        stage, stages = facts["stage"], facts["num_stages"]
        facts["casts_weights"] = casts_weights(case, facts)
        facts["uses_bf16_optimizer"] = uses_bf16_optimizer(case, facts)
        facts["reduces_in_hooks"] = stage == 2 or (stage == 1 and facts["overlap_comm"])
        facts["stages_divide_the_world"] = case.world_size % stages == 0
        facts["hpz_divides_the_world"] = case.world_size % facts["zero_hpz_partition_size"] == 0
        facts["blocks_fill_stages"] = traits.blocks >= stages
        facts["micro_batches_fill_stages_twice"] = case.accumulate >= 2 * stages
        return facts

    @classmethod
    def checkpoint_offer(cls, case: Case, traits: ModelTraits) -> CheckpointOffer:
        """The other forms hold the weights alone, so training resumes from DeepSpeed's own."""
        options = cls.options_of(case)
        forms = ("full", "sharded_safetensors") if options["stage"] else ("full",)
        # ZeRO does so through a universal checkpoint, which holds Adam's two moments.
        is_adam = options["optimizer_type"] not in ("Adagrad", "Muon")
        reshards = options["stage"] == 0 or (is_adam and case.optimizer in ("adamw", "adam"))
        return CheckpointOffer(
            forms=() if options["pipeline"] else forms,
            after_skip=skips_nonfinite(case, options),
            weights_alone=True,
            other_world_size=reshards and not options["pipeline"],
        )

    @classmethod
    def help(cls, case: Case, traits: ModelTraits) -> Sequence[str]:
        own = cls.options_of(case)
        casts = casts_weights(case, own) and own["buffer_dtype"] == "weights"
        if casts and traits.running_stats and not case.unmended:
            return ["data_types.buffer_dtype is the weights', as batch norm needs"]
        return []

    @classmethod
    def fitted(cls, case: Case, traits: ModelTraits) -> Case:
        is_cast = casts_weights(case, cls.options_of(case))
        return with_cast_buffers(case) if traits.running_stats and is_cast else case
