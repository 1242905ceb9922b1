"""GeminiPlugin for a job: its arguments, what it needs of the process, and what it leaves."""

import contextlib
from typing import Any
from unittest import mock

import torch

from harness.case import Case, Options
from harness.engines.colossalai.declarations.gemini import PLUGIN_AXES
from harness.engines.colossalai.drivers.booster import scaler_arguments
from harness.engines.colossalai.standins import cpu_device, gemini
from harness.engines.protocol import Job
from harness.engines.recipe import Recipe
from harness.workload.objective import DTYPES

MEGA = 2**20  # the unit of the chunk search's arguments
TINY_CHUNK_ELEMENTS = 16  # for each rank. A larger tensor gets a chunk to itself.
SEARCH_RANGE_ELEMENTS = 64
SEARCH_STEP_ELEMENTS = 8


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
        shards = job.env.world_size // int(options["extra_dp_size"]) // int(options["tp_size"])
        config = {"chunk_size": TINY_CHUNK_ELEMENTS * shards, "keep_gathered": False}
        return {"chunk_config_dict": {shards: config}}
    # A model below the least chunk size becomes one chunk that is never sharded.
    least = job.traits.elements + 1 if options["chunks"] == "gathered" else 1
    return {
        "min_chunk_size_m": least / MEGA,
        "search_range_m": SEARCH_RANGE_ELEMENTS / MEGA,
        "hidden_dim": SEARCH_STEP_ELEMENTS,
    }


def install_stand_ins(device: torch.device, options: Options) -> None:
    cpu_device.install_accelerator(device)
    gemini.install_device(device)
    if options["placement_policy"] == "auto":
        gemini.install_memory_figures(device)


def release(plugin: Any) -> None:
    from colossalai.zero.gemini.gemini_mgr import GeminiManager
    from colossalai.zero.gemini.placement_policy import AutoPlacementPolicy

    # These unbounded caches would keep every chunk of every engine alive.
    GeminiManager._get_layout_info.cache_clear()
    AutoPlacementPolicy._sort_can_evict_chunks.cache_clear()
    # Now, on all ranks alike, and not whenever it is collected.
    if plugin.extra_dp_size * plugin.tp_size > 1:
        plugin.pg_mesh.destroy_mesh_process_groups()


def no_release_in_flight(model: Any) -> contextlib.AbstractContextManager[object]:
    """Raises where Gemini would have an all-gather write into memory that it has freed."""
    release = model.chunk_manager.release_chunk

    def release_if_arrived(chunk: Any) -> None:
        if chunk in model.gemini_manager.async_works:
            raise RuntimeError("Gemini releases a chunk that is still being gathered")
        release(chunk)

    return mock.patch.object(model.chunk_manager, "release_chunk", release_if_arrived)
