"""What a model's passes change besides its buffers. The judge would blame that on the engine."""

import copy
from typing import NamedTuple

import torch

from harness.judge.tensors import identical
from harness.workload.buffers import load_buffers
from harness.workload.model import Model

MOST_PASSES, FEWEST_PASSES, ELEMENTS_PASSED = 32, 3, 2**22
# As a step would move them: a teacher that follows its student starts as its copy.
NUDGE = 1e-3


class SideEffects(NamedTuple):
    rewrites: tuple[str, ...] = ()  # the parameters that a pass changes
    remembers: bool = False  # the same weights, buffers and batch give another loss later


def try_side_effects(model: Model, evaluates: bool) -> SideEffects:
    module, batch = model.build(seed=0), model.batches([0])[0]
    objective = model.objective(torch.device("cpu"))
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data + NUDGE
    weights = {name: weight.detach().clone() for name, weight in module.named_parameters()}
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}

    def loss(training: bool = True) -> float:
        load_buffers(module, buffers)
        with torch.set_grad_enabled(training):
            return objective(module.train(training), copy.deepcopy(batch)).item()

    elements = sum(weight.numel() for weight in weights.values())
    losses = [loss()]
    if evaluates:
        loss(training=False)
    passes = min(max(ELEMENTS_PASSED // max(elements, 1), FEWEST_PASSES), MOST_PASSES)
    losses += [loss() for _ in range(passes)]
    rewrites = tuple(
        name
        for name, weight in module.named_parameters()
        if name in weights and not identical(weight.detach(), weights[name])
    )
    return SideEffects(rewrites, remembers=len(set(map(repr, losses))) > 1)
