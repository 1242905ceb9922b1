"""Whether rounding the model's buffers, as the engine does, changes what it computes.

The references compute with the rounded ones, or a buffer that matters would hide every other fault.
This holds them to the truth with the model's own.
"""

import math

import torch

from harness.causes.gradients import rounded_buffer
from harness.judge import calibrated
from harness.judge.tensors import Tensors, identical
from harness.judge.trace import NOISE_MARGIN, Figure
from harness.reference.computing_ranks import ComputingRanks
from harness.reference.gradient_sums import distances, whole_norms
from harness.reference.replica import Start
from harness.reference.setup import Setup
from harness.reference.truth import Truth

# Buffers of one name in many layers are tried together, and each try costs a pass.
MOST_TRIED = 8


def rounded_buffers(setup: Setup) -> dict[str, torch.Tensor]:
    """Those of the model's own that the engine's dtype cannot hold."""
    return {
        name: buffer
        for name, buffer in setup.initial_buffers.items()
        if buffer.is_floating_point()
        and not identical(buffer.to(setup.recipe.buffers_of(name)), buffer)
    }


def cast_figures(
    setup: Setup,
    computing: ComputingRanks,
    start: Start,
    reference: calibrated.Reference,
    weight: float,
) -> list[Figure]:
    """For the first step. Every rank calls this, and rank 0 gets the figures."""
    own, start = rounded_buffers(setup), start._replace(buffers=setup.initial_buffers)

    def gradients(kept: Tensors) -> Tensors:
        model = Truth(setup, computing)  # a new one, as the model may keep state
        result = model.run(start._replace(unrounded_buffers=kept), 1)
        return {name: gradient.mul_(weight) for name, gradient in result.gradients.items()}

    def apart(ours: Tensors, theirs: Tensors) -> float:
        return math.hypot(*distances(ours, theirs).values())

    intended = gradients(own)
    error, noise = apart(reference.gradients, intended), calibrated.total_noise(reference)
    names = list(own)
    if not error <= NOISE_MARGIN * noise:
        kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in own))
        moves = {
            kind: apart(gradients({n: b for n, b in own.items() if not _is(kind, n)}), intended)
            for kind in (kinds if 1 < len(kinds) <= MOST_TRIED else ())
        }
        guilty = [kind for kind, move in moves.items() if not move <= error / 4]
        names = [name for name in own if any(_is(kind, name) for kind in guilty)] or names
    share = error / (math.hypot(*whole_norms(intended).values()) or math.nan)
    if setup.context.env.rank > 0:
        return []
    dtype = str(setup.recipe.buffers_of(names[0])).removeprefix("torch.")
    cause = rounded_buffer(names[0], dtype, share)
    return [Figure("cast buffers", name, error, noise=noise, cause=cause) for name in names]


def _is(kind: str, name: str) -> bool:
    return name.rpartition(".")[2] == kind
