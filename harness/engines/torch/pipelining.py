"""Joins the stages that this rank runs under `torch.distributed.pipelining` into models.

A stage leaves no mark on its module, so `compare` lists each one as it is built. The parameters
keep the names that they have in their stages, which are the whole model's if the script has only
deleted the other layers, or if `pipeline()` has split it. Where a script numbers each stage's
layers from 0, the supervisor finds out afterwards which layers they are.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from harness.engines.layout_protocol import Chunks, ranks_in

known_stages: list[weakref.ref[Any]] = []  # the oldest first


def pipelines(modules: Sequence[nn.Module]) -> list[Chunks]:
    """A script may have several, as for a teacher and its student, and may build a stage anew."""
    stages = [stage for reference in known_stages if (stage := reference()) is not None]
    known_stages[:] = map(weakref.ref, stages)
    found: list[list[Any]] = []
    for stage in stages:
        if any(stage.submod is other.submod for pipeline in found for other in pipeline):
            continue
        with_room = [pipeline for pipeline in found if _has_room_for(stage, pipeline)]
        if with_room:
            with_room[0].append(stage)
        else:
            found.append([stage])
    return [_chunks_of(pipeline) for pipeline in found]


def _has_room_for(stage: Any, pipeline: Sequence[Any]) -> bool:
    return all(
        (other.group, other.num_stages) == (stage.group, stage.num_stages)
        and other.stage_index != stage.stage_index
        for other in pipeline
    )


def _chunks_of(stages: Sequence[Any]) -> Chunks:
    """A stage that uses an earlier one's names for other parameters gets a prefix, as `stage2.`."""
    chunks: list[nn.Module] = []
    prefixes: dict[int, str] = {}
    named: dict[str, nn.Parameter] = {}
    for stage in sorted(stages, key=lambda stage: stage.stage_index):
        parameters = dict(stage.submod.named_parameters(remove_duplicate=False))
        if any(named.get(name, tensor) is not tensor for name, tensor in parameters.items()):
            prefixes[len(chunks)] = f"stage{stage.stage_index}"
        named |= parameters
        chunks.append(stage.submod)
    # Under every schedule, the group's ranks get their first stages in their order.
    return Chunks(chunks, ranks_in(stages[0].group or dist.group.WORLD), prefixes)
