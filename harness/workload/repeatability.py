"""Whether a model computes the same thing twice. No engine can be held to one that does not."""

import math
import pickle
import random

import numpy
import torch
from torch import Tensor

from harness.workload.specimen import FirstPass, Specimen

# Above what threads that sum in another order can do to a gradient.
GRADIENT_TOLERANCE = 1e-6
# A random branch may be a rare one, so a model that draws gets many passes.
MOST_PASSES, FEWEST_PASSES, ELEMENTS_PASSED = 256, 8, 2**20


def generators(device: torch.device) -> bytes:
    """The state of the global ones."""
    on_gpu = torch.cuda.get_rng_state(device).numpy() if device.type == "cuda" else None
    on_cpu = torch.get_rng_state().numpy(), random.getstate(), numpy.random.get_state()
    return pickle.dumps((on_gpu, on_cpu))


def start_alike(first: FirstPass, second: FirstPass) -> bool:
    if not _same_loss(first.loss, second.loss) or first.gradients.keys() != second.gradients.keys():
        return False
    pairs = [(ours, second.gradients[name]) for name, ours in first.gradients.items()]
    size = math.hypot(*(ours.norm().item() for ours, _ in pairs))
    difference = math.hypot(*((ours - theirs).norm().item() for ours, theirs in pairs))
    return not difference > GRADIENT_TOLERANCE * size


def go_on_alike(first: Specimen, second: Specimen) -> bool:
    """Of two that have made the same passes so far."""
    passes = first.passes_within(ELEMENTS_PASSED, FEWEST_PASSES, MOST_PASSES)
    positions = (number % FEWEST_PASSES for number in range(passes))
    return all(_same_loss(*(s.loss(p, afresh=False) for s in (first, second))) for p in positions)


def _same_loss(first: Tensor, second: Tensor) -> bool:
    return bool(first == second) or not first.isfinite()
