"""Measures one step against the float64 truth, with DDP's own error as the unit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from harness.causes.gradients import other_loss, other_norm_reported
from harness.causes.premises import inaccurate_baseline, noisy_model
from harness.judge.tensors import Gap, Tensors, all_finite, distance, fit, norm
from harness.judge.trace import NOISE_MARGIN, Bias, Figure, Fit

CLIP_EPSILON = 1e-6  # torch adds it to the norm; an engine may or may not
# In roundings. An engine's 1/ranks and 1/micro-batches may be in 16 bits, where DDP's are not.
CONSTANTS_ROUNDING = 0.75


class Forward(NamedTuple):
    """Of one step's passes outside the engine, for this rank."""

    loss: float
    buffers: dict[str, Tensor]


class Noise(NamedTuple):
    """Of one tensor's gradient, over all of its slices."""

    magnitude: float  # the norm of the mean absolute micro-batch gradient
    baseline: Gap
    # The least noise. Without it, a gradient whose terms cancel raises a false alarm.
    floor: float
    # How far the baseline's gradients are from the truth before DDP has touched them.
    unreduced: float


@dataclass(frozen=True, kw_only=True)
class Reference:
    # The truth's, of the slices that this rank judges: unscaled, and averaged over all batches.
    gradients: dict[str, Tensor]
    noise: Mapping[str, Noise]
    truth: Forward
    baseline: Forward
    eps: float  # of the coarsest dtype that a gradient passes through
    clip: float | None
    loss_jitter: float = 0.0  # how far the baseline's moves when its weights are rounded otherwise

    @property
    def true_norm(self) -> float:
        return math.sqrt(sum(noise.baseline.truth for noise in self.noise.values()))

    @property
    def baseline_norm(self) -> float:
        return math.hypot(*(noise.baseline.distance(1, 0) for noise in self.noise.values()))

    @property
    def magnitude(self) -> float:
        return math.hypot(*(noise.magnitude for noise in self.noise.values()))


def clip_factor(gradient_norm: float, clip: float | None) -> float:
    return 1.0 if clip is None else min(1.0, clip / (gradient_norm + CLIP_EPSILON))


def gradient_figures(
    used: Tensors, rounding: Mapping[str, float], reference: Reference
) -> list[Figure]:
    """Of this rank's slices. `rounding` is how far reading one may have moved it."""
    factor = clip_factor(reference.true_norm, reference.clip)
    baseline_factor = clip_factor(reference.baseline_norm, reference.clip)
    # The factor itself is rounded, and unlike other rounding that moves every element one way.
    factor_error = 2 * reference.eps + CLIP_EPSILON / reference.true_norm if factor < 1 else 0.0
    size = factor * reference.magnitude

    figures = []
    for name, gradient in used.items():
        truth, own = reference.gradients[name], reference.noise[name]
        noise = max(own.baseline.distance(baseline_factor, factor), factor * own.floor)
        gap = Gap.of(gradient, truth, factor)
        error, fitted = math.sqrt(gap.squared), gap.fit()
        allowance = rounding.get(name, 0.0) + factor_error * fitted.truth
        bias = Bias(
            drift=gap.drift(own.baseline.elements),
            rounding=own.baseline.drift(),
            allowed=CONSTANTS_ROUNDING * reference.eps + factor_error,
            eps=reference.eps,
        )
        figures.append(
            Figure(
                "gradient", name, error, allowance, noise, size, fit=fitted, replica=0, bias=bias
            )
        )
    return figures


def reported_norm_figure(reported: float, reference: Reference) -> Figure:
    size = reference.true_norm
    noise = math.hypot(*(max(n.baseline.distance(), n.floor) for n in reference.noise.values()))
    cause = other_norm_reported(reported, truth=size)
    allowance = 2 * reference.eps * size
    fitted = Fit.of_numbers(reported, size)
    return Figure("gradient norm", "", abs(reported - size), allowance, noise, size, cause, fitted)


def loss_figure(loss: float, reference: Reference, eps: float) -> Figure:
    truth = reference.truth.loss
    # One number has no others to average its rounding with, hence a whole eps as the floor.
    noise = max(abs(reference.baseline.loss - truth), eps * abs(truth), reference.loss_jitter)
    cause = other_loss(loss, truth)
    fitted = Fit.of_numbers(loss, truth)
    return Figure("loss", "", abs(loss - truth), noise=noise, cause=cause, fit=fitted)


def buffer_figures(buffers: Tensors, reference: Reference, eps: float) -> list[Figure]:
    """Of the buffers that this rank holds: under a pipeline that is not all of them."""
    figures = []
    for name, truth in reference.truth.buffers.items():
        if name not in buffers:
            continue
        actual, baseline = buffers[name].double(), reference.baseline.buffers[name].double()
        truth = truth.double()
        if not all_finite([truth]) and actual.shape == truth.shape:
            # A mask's infinities have no distance, but they must stay as they are.
            kept = ~truth.isfinite() & ((actual == truth) | (actual.isnan() & truth.isnan()))
            actual, baseline, truth = (t.masked_fill(kept, 0) for t in (actual, baseline, truth))
        noise = 0.0
        if buffers[name].is_floating_point():
            noise = max(distance(baseline, truth), eps / 2 * norm(truth))
        error = distance(actual, truth)
        fitted = fit(actual, truth) if not error <= noise else None
        figures.append(Figure("buffers", name, error, noise=noise, fit=fitted))
    return figures


def baseline_figures(reference: Reference) -> list[Figure]:
    """Holds DDP to the truth by bounds that DDP has no part in, so it cannot widen the noise."""
    size = reference.magnitude
    return [
        Figure(
            "DDP's gradient",
            name,
            error=noise.baseline.distance(),
            noise=max(noise.unreduced, noise.floor),
            size=size,
            cause=inaccurate_baseline(),
        )
        for name, noise in reference.noise.items()
    ]


def total_noise(reference: Reference) -> float:
    return math.hypot(*(max(noise.unreduced, noise.floor) for noise in reference.noise.values()))


def sharpness_premise(reference: Reference) -> Figure:
    bound = reference.true_norm / NOISE_MARGIN
    return Figure("noise", "", total_noise(reference), allowance=bound, cause=noisy_model())
