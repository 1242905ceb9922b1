"""Whether a model computes the same thing twice. No engine can be held to one that does not."""

import copy
import math
import pickle
import random
from typing import NamedTuple

import numpy
import torch
from torch import Tensor, nn

from harness.case import UsageError
from harness.workload.model import Model

# Above what threads that sum in another order can do to a gradient.
GRADIENT_TOLERANCE = 1e-6
# A random branch may be a rare one, so a model that draws gets many passes, fewer if it is large.
MOST_PASSES, FEWEST_PASSES, ELEMENTS_PASSED = 256, 8, 2**20


class Repeating(NamedTuple):
    alike: bool
    draws: bool  # from the global generators


def try_repeating(model: Model) -> Repeating:
    twins = [model.build(seed=0) for _ in range(2)]
    if set(twins[0].parameters()) & set(twins[1].parameters()):
        raise UsageError("the model's builder must make a new model, with new weights, each time")
    objective = model.objective(torch.device("cpu"))

    def losses(position: int) -> list[Tensor]:
        return [objective(twin, copy.deepcopy(model.batches([position])[0])) for twin in twins]

    first_batch = model.batches([0])  # reading the loader draws too
    before = _generators()
    first, second = (objective(twin, copy.deepcopy(first_batch[0])) for twin in twins)
    first.backward()
    second.backward()
    draws = _generators() != before
    alike = _same_loss(first, second) and _same_gradients(*twins)
    if alike and draws:
        elements = sum(parameter.numel() for parameter in twins[0].parameters())
        passes = min(max(ELEMENTS_PASSED // elements, FEWEST_PASSES), MOST_PASSES)
        alike = all(_same_loss(*losses(number % FEWEST_PASSES)) for number in range(passes))
    return Repeating(alike, draws)


def _generators() -> bytes:
    return pickle.dumps(
        (torch.get_rng_state().numpy(), random.getstate(), numpy.random.get_state())
    )


def _same_loss(first: Tensor, second: Tensor) -> bool:
    return bool(first == second) or not first.isfinite()


def _same_gradients(first: nn.Module, second: nn.Module) -> bool:
    sizes, differences = [], []
    for ours, theirs in zip(first.parameters(), second.parameters(), strict=True):
        if (ours.grad is None) != (theirs.grad is None):
            return False
        if ours.grad is not None and theirs.grad is not None:
            sizes.append(ours.grad.norm().item())
            differences.append((ours.grad - theirs.grad).norm().item())
    return not math.hypot(*differences) > GRADIENT_TOLERANCE * math.hypot(*sizes)
