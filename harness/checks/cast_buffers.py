"""Whether rounding the model's buffers, as the engine does, changes what it computes.

The references compute with the rounded ones, or a buffer that matters would hide every other fault.
This holds them to the truth with the model's own.
"""

import math

import torch

from harness.checks.reference import Truth
from harness.checks.team import Team
from harness.checks.training import Training
from harness.judge import calibrated
from harness.judge.decide import NOISE_MARGIN
from harness.judge.tensors import Tensors, distance, identical, total_norm
from harness.judge.trace import Figure

# Buffers of one name in many layers are tried together, and each try costs a pass.
MOST_TRIED = 8


def rounded_buffers(run: Training) -> dict[str, torch.Tensor]:
    """Those of the model's own that the engine's dtype cannot hold."""
    return {
        name: buffer
        for name, buffer in run.initial_buffers.items()
        if buffer.is_floating_point()
        and not identical(buffer.to(run.recipe.buffers_of(name)), buffer)
    }


def cast_figures(
    run: Training, team: Team, masters: Tensors, reference: calibrated.Reference, weight: float
) -> list[Figure]:
    """For the first step. Every rank calls this, and rank 0 gets the figures."""
    own, truth = rounded_buffers(run), reference.truth.gradients

    def gradients(kept: Tensors) -> Tensors:
        model = Truth(run.bench, run.recipe, team)  # a new one, as the model may keep state
        model.load(masters, run.initial_buffers, kept=kept)
        return {name: weight * g for name, g in model.run(run.batches(1)).result.gradients.items()}

    def apart(ours: Tensors, theirs: Tensors) -> float:
        return math.hypot(*(distance(ours[name], theirs[name]) for name in truth))

    intended = gradients(own)
    error = apart(truth, intended)
    noise = math.hypot(*(figure.noise for figure in calibrated.baseline_figures(reference)))
    names = list(own)
    if run.on_any_rank(not error <= NOISE_MARGIN * noise):
        kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in own))
        moves = {
            kind: apart(gradients({n: b for n, b in own.items() if not _is(kind, n)}), intended)
            for kind in (kinds if 1 < len(kinds) <= MOST_TRIED else ())
        }
        guilty = [kind for kind, move in moves.items() if not move <= error / 4]
        names = [name for name in own if any(_is(kind, name) for kind in guilty)] or names
    if not truth:
        return []
    share = error / (total_norm(intended.values()) or math.nan)
    dtype = str(run.recipe.buffers).removeprefix("torch.")
    cause = f"the engine rounds {names[0]} to {dtype}, which moves the gradient by {share:.0%}"
    return [Figure("cast buffers", name, error, noise=noise, cause=cause) for name in names]


def _is(kind: str, name: str) -> bool:
    return name.rpartition(".")[2] == kind
