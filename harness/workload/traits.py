"""What a model is like, found by running it. Adapters refuse by trait, never by model name."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from harness.workload.model import Model, find_model
from harness.workload.objective import Batch

# Enough for a model that routes by its data to take more than one route.
BATCHES_PROBED = 8


@dataclass(frozen=True)
class ModelTraits:
    class_name: str  # with its module: "transformers.models.gpt2.modeling_gpt2.GPT2LMHeadModel"
    elements: int
    blocks: int  # the length of an nn.Sequential, which a pipeline can cut; else 0
    frozen: bool  # some parameter needs no gradient
    tied: bool  # some parameter has two names
    scalar: bool  # some parameter has no dimensions
    unused: bool  # some trainable parameter gets no gradient from some batch
    routed: bool  # which parameters get a gradient depends on the batch
    reused: bool  # some module with parameters of its own is called twice in a pass
    running_stats: bool  # a forward pass changes some buffer, as batch norm does
    can_recompute: bool  # its builder takes `checkpoint`
    repeatable: bool  # two passes over one batch give the same loss
    alternating: bool = False  # which parameters get a gradient changes from pass to pass
    reentrant: bool = False  # it recomputes with use_reentrant=True

    @property
    def varies(self) -> bool:
        """Not every pass uses the same parameters."""
        return self.routed or self.alternating


@functools.cache
def traits_of(model_name: str) -> ModelTraits:
    model = find_model(model_name)
    module = model.build(seed=0)
    parameters = dict(module.named_parameters())
    trainable = {name for name, parameter in parameters.items() if parameter.requires_grad}
    first_buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    calls: list[nn.Module] = []
    for layer in module.modules():
        if list(layer.parameters(recurse=False)):
            layer.register_forward_pre_hook(lambda called, _: calls.append(called))

    objective = model.objective(torch.device("cpu"))
    reused = False

    def used_by(batch: Batch) -> frozenset[str]:
        nonlocal reused
        calls.clear()
        module.zero_grad()
        loss = objective(module, copy.deepcopy(batch))
        reused |= len(calls) > len(set(calls))
        loss.backward()
        return frozenset(name for name in trainable if parameters[name].grad is not None)

    batches, used_sets = model.batches(range(BATCHES_PROBED)), set()
    for batch in batches:
        for name, buffer in module.named_buffers():  # so that only the batch differs
            if name in first_buffers and first_buffers[name].shape == buffer.shape:
                buffer.copy_(first_buffers[name])
        used_sets.add(used_by(batch))
    alternating = used_by(batches[-1]) not in used_sets

    twins = [copy.deepcopy(model.batches([0])[0]) for _ in range(2)]
    first, second = (objective(model.build(seed=0), batch) for batch in twins)
    return ModelTraits(
        class_name=f"{type(module).__module__}.{type(module).__name__}",
        elements=sum(parameter.numel() for parameter in parameters.values()),
        blocks=len(module) if isinstance(module, nn.Sequential) else 0,
        frozen=len(trainable) < len(parameters),
        tied=len(list(module.named_parameters(remove_duplicate=False))) > len(parameters),
        scalar=any(parameter.ndim == 0 for parameter in parameters.values()),
        unused=alternating or used_sets != {frozenset(trainable)},
        routed=len(used_sets) > 1,
        reused=reused,
        can_recompute=model.can_recompute,
        repeatable=bool(first == second) or not first.isfinite(),
        running_stats=any(
            not torch.equal(buffer, first_buffers[name])
            for name, buffer in module.named_buffers()
            if name in first_buffers
        ),
        alternating=alternating,
        reentrant=model.can_recompute and _recomputes_reentrantly(model),
    )


def _recomputes_reentrantly(model: Model) -> bool:
    module, batch = model.build(seed=0, recompute=True), copy.deepcopy(model.batches([0])[0])
    nodes: list[Any] = [model.objective(torch.device("cpu"))(module, batch).grad_fn]
    seen = set(nodes)
    for node in nodes:  # which grows on the way
        further = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= further
        nodes += further
    return any(node.name() == "CheckpointFunctionBackward" for node in nodes)
