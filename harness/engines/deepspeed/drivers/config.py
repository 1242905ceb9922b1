"""A case as a DeepSpeed config.

Releases reject or ignore keys that are newer than they are, so such a key is written only when
the case asks for it. bf16's `check_grad_overflow` is never written: its default is under test.
"""

import math
from typing import Any

from harness.case import Case, Options
from harness.engines.deepspeed.declarations.options import SHARES_OF_MODEL, casts_weights
from harness.engines.deepspeed.declarations.users_config.file import set_nested
from harness.engines.deepspeed.drivers.loop import configured_accumulation
from harness.engines.protocol import LossScaling

Config = dict[str, Any]

SCALED_OPTIONS = (
    "reduce_bucket_size",
    "sub_group_size",
    "prefetch_bucket_size",
    "max_reuse_distance",
)


def build_config(case: Case, options: Options, scaling: LossScaling, elements: int) -> Config:
    """`elements` is the size of the model."""
    shares = {name: SHARES_OF_MODEL[str(options[name])] for name in SCALED_OPTIONS}
    sizes = {name: math.ceil(share * elements) for name, share in shares.items()}
    options = {**options, **sizes}
    config: Config = {
        "train_micro_batch_size_per_gpu": 1,  # only counts samples: the harness brings batches
        "gradient_accumulation_steps": configured_accumulation(case, options),
        "gradient_clipping": case.clip or 0.0,  # the default clips
        "prescale_gradients": options["prescale_gradients"],
        "gradient_predivide_factor": options["gradient_predivide_factor"],
        "zero_optimization": _zero_section(options),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **_precision_sections(case, options, scaling),
    }
    if case.engine_config:
        set_nested(case.engine_config.kept, into=config)
    if case.checkpoint_form == "full" and options["stage"] == 3:
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    if options["gradient_allreduce_op"] != "mean":
        config["gradient_allreduce_op"] = options["gradient_allreduce_op"]
    if options["boundary"] == "unmanaged":
        config["managed_gradient_accumulation"] = False
    if options["stage_recompute"] != "off":
        config["pipeline"] = {
            "activation_checkpoint_interval": 1,
            "use_reentrant": options["stage_recompute"] == "reentrant",
        }
    return config


def _switched_on(options: Options, *names: str) -> Config:
    return {name: True for name in names if options[name]}


def _precision_sections(case: Case, options: Options, scaling: LossScaling) -> Config:
    if options["torch_autocast"]:
        return {"torch_autocast": {"enabled": True, "dtype": case.precision}}
    if not casts_weights(case, options):
        return {}

    section = {"enabled": True} | _switched_on(options, "immediate_grad_update")
    if options["bf16_optimizer_states"]:
        section |= {"bf16_optimizer_states": True, "bf16_master_weights_and_grads": True}
    if case.precision == "fp16":
        section |= {
            "initial_scale_power": round(math.log2(scaling.initial)),
            "loss_scale_window": scaling.growth_interval,
            "hysteresis": 1,
        }
    sections: Config = {case.precision: section, "data_types": {}}
    if options["grad_accum_dtype"] != "default":
        sections["data_types"]["grad_accum_dtype"] = options["grad_accum_dtype"]
    if options["buffer_dtype"] == "weights":
        sections["data_types"]["buffer_dtype"] = case.precision
    if options["communication_data_type"] != "default":
        sections["communication_data_type"] = options["communication_data_type"]
    return sections


def _zero_section(options: Options) -> Config:
    section: Config = {"stage": options["stage"]}
    if options["stage"] == 0:
        return section
    for name in ("reduce_bucket_size", "reduce_scatter", "contiguous_gradients", "overlap_comm"):
        section[name] = options[name]
    for name in _switched_on(options, "offload_optimizer", "offload_param"):
        section[name] = {"device": "cpu"}
    return section | (_stage_3(options) if options["stage"] == 3 else _stages_1_and_2(options))


def _stages_1_and_2(options: Options) -> Config:
    return {
        "use_multi_rank_bucket_allreduce": options["use_multi_rank_bucket_allreduce"],
        "round_robin_gradients": options["round_robin_gradients"],
        **_switched_on(options, "parameter_alignment", "retain_gpu_grad_partition_until_step"),
    }


def _stage_3(options: Options) -> Config:
    plain = ("zero_hpz_partition_size", "sub_group_size", "memory_efficient_linear")
    prefixed = ("param_persistence_threshold", "prefetch_bucket_size", "max_reuse_distance")
    section: Config = {name: options[name] for name in plain}
    section |= {f"stage3_{name}": options[name] for name in prefixed}
    if options["fetch"] == "sequential":
        section["stage3_allgather_sequential"] = True
    if options["fetch"] == "all_reduce":
        section["stage3_use_all_reduce_for_fetch_params"] = True
    return section
