"""What Gemini needs of its process before it is built, and what it leaves there afterwards."""

import contextlib
from typing import Any
from unittest import mock

import torch

from harness.case import Options
from harness.engines.standins import colossalai_accelerator, colossalai_gemini


def install_stand_ins(device: torch.device, options: Options) -> None:
    colossalai_accelerator.install(device)
    colossalai_gemini.install_device(device)
    if options["placement_policy"] == "auto":
        colossalai_gemini.install_memory_figures(device)


def release(plugin: Any) -> None:
    from colossalai.zero.gemini.gemini_mgr import GeminiManager
    from colossalai.zero.gemini.placement_policy import AutoPlacementPolicy

    # These unbounded caches would keep every chunk of every engine alive.
    GeminiManager._get_layout_info.cache_clear()
    AutoPlacementPolicy._sort_can_evict_chunks.cache_clear()
    if plugin.extra_dp_size > 1:  # now, on all ranks alike, and not whenever it is collected
        plugin.pg_mesh.destroy_mesh_process_groups()


def no_release_in_flight(model: Any) -> contextlib.AbstractContextManager[object]:
    """Raises where Gemini would have an all-gather write into memory that it has freed."""
    release = model.chunk_manager.release_chunk

    def release_if_arrived(chunk: Any) -> None:
        if chunk in model.gemini_manager.async_works:
            raise RuntimeError("Gemini releases a chunk that is still being gathered")
        release(chunk)

    return mock.patch.object(model.chunk_manager, "release_chunk", release_if_arrived)
