"""Gemini's options: which exist, which go together, and the arguments that they stand for."""

from typing import Any

import torch

from harness.case import Case, Options, OptionValue
from harness.engines.colossalai_booster import scaler_arguments
from harness.engines.protocol import Job
from harness.engines.recipe import DTYPES, Recipe
from harness.workload.traits import ModelTraits

# These go to GeminiPlugin as they are.
PLUGIN_AXES: dict[str, tuple[OptionValue, ...]] = {
    "placement_policy": ("static", "auto"),
    "shard_param_frac": (1.0, 0.0),
    "offload_optim_frac": (0.0, 0.5, 1.0),
    "offload_param_frac": (0.0, 0.5, 1.0),
    "gpu_margin_mem_ratio": (0.0, 0.5),
    "master_weights": (True, False),
    "max_prefetch": (0, 2),
    "enable_async_reduce": (True, False),
    "pin_memory": (True, False),
    "extra_dp_size": (1, 2),
}
AXES = PLUGIN_AXES | {
    "enable_gradient_accumulation": ("auto", True),  # "auto": if the case accumulates
    "chunks": ("searched", "tiny", "gathered"),
    "tight_memory": (False, True),
}
DEFAULTS = {name: values[0] for name, values in AXES.items()}
ONLY_UNDER_POLICY = {
    "static": ("shard_param_frac", "offload_optim_frac", "offload_param_frac"),
    "auto": ("gpu_margin_mem_ratio", "tight_memory"),
}

MEGA = 2**20  # the unit of the chunk search's arguments
TINY_CHUNK_ELEMENTS = 16  # for each rank. A larger tensor gets a chunk to itself.
SEARCH_RANGE_ELEMENTS = 64
SEARCH_STEP_ELEMENTS = 8


def refusal(case: Case, traits: ModelTraits, options: Options) -> str | None:
    if case.precision == "fp32":
        return "Gemini has no fp32"
    if case.optimizer == "sgd":
        return "GeminiOptimizer takes only ColossalAI's own Adams"
    if case.no_sync:
        return "Gemini has no no_sync"
    if traits.unused:
        return "Gemini's chunks do not support unused parameters"
    if case.world_size % int(options["extra_dp_size"]):
        return "extra_dp_size must divide the world size"
    for policy, names in ONLY_UNDER_POLICY.items():
        for name in names:
            if options[name] != DEFAULTS[name] and options["placement_policy"] != policy:
                return f"{name} is only for {policy} placement"
    all_offloaded = options["shard_param_frac"] == options["offload_optim_frac"] == 1
    if options["offload_param_frac"] and not all_offloaded:
        return "offload_param_frac is ignored unless shard_param_frac and offload_optim_frac are 1"
    if options["gpu_margin_mem_ratio"] and not options["master_weights"]:
        return "gpu_margin_mem_ratio moves only master weights"
    if options["gpu_margin_mem_ratio"] and options["tight_memory"]:
        return "tight memory leaves no margin"
    if options["tight_memory"] and options["chunks"] == "gathered":
        return "a chunk that is kept gathered is never evicted"
    if options["enable_async_reduce"] and not options["pin_memory"]:
        return "enable_async_reduce turns pin_memory on"
    return None


def recipe(case: Case, options: Options) -> Recipe:
    half = DTYPES[case.precision]
    stepped = torch.float32 if options["master_weights"] else half
    return Recipe(
        compute=half,
        reduction=half,
        accumulation=half,
        buffers=half,
        masters=stepped,
        optimizer_state=stepped,
        skips_nonfinite=half == torch.float16,
    )


def plugin_arguments(job: Job, options: Options) -> dict[str, Any]:
    accumulates = options["enable_gradient_accumulation"]
    if accumulates == "auto":
        accumulates = job.case.accumulate > 1
    return {
        **{name: options[name] for name in PLUGIN_AXES},
        **_chunk_arguments(job, options),
        "enable_gradient_accumulation": accumulates,
        "precision": job.case.precision,
        "max_norm": job.case.clip or 0.0,
        **scaler_arguments(job.loss_scaling),
    }


def _chunk_arguments(job: Job, options: Options) -> dict[str, Any]:
    if options["chunks"] == "tiny":
        shards = job.env.world_size // int(options["extra_dp_size"])
        config = {"chunk_size": TINY_CHUNK_ELEMENTS * shards, "keep_gathered": False}
        return {"chunk_config_dict": {shards: config}}
    # A model below the least chunk size becomes one chunk that is never sharded.
    least = job.traits.elements + 1 if options["chunks"] == "gathered" else 1
    return {
        "min_chunk_size_m": least / MEGA,
        "search_range_m": SEARCH_RANGE_ELEMENTS / MEGA,
        "hidden_dim": SEARCH_STEP_ELEMENTS,
    }
