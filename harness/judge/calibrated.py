"""Measures one step against the float64 truth, with DDP's own error as the unit."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from harness.judge.causes import Evidence, gradient_cause
from harness.judge.decide import NOISE_MARGIN
from harness.judge.tensors import PIECE_ELEMENTS, Tensors, distance, fit, norm, total_norm
from harness.judge.trace import Figure, Fit
from harness.judge.update import Recovered

CLIP_EPSILON = 1e-6  # torch adds it to the norm; an engine may or may not
# A cause is looked for in the first wrong tensors, up to this many elements in all.
EVIDENCE_ELEMENTS = 4 * PIECE_ELEMENTS


@dataclass(frozen=True)
class Pass:
    """One step's forward and backward passes, outside the engine."""

    gradients: dict[str, Tensor]  # unscaled, the mean over micro-batches and ranks
    loss: float  # this rank's, as are the buffers
    buffers: dict[str, Tensor]


@dataclass(frozen=True)
class Reference:
    truth: Pass
    baseline: Pass
    magnitudes: dict[str, float]  # the norm of the mean absolute micro-batch gradient
    # The baseline's gradients before DDP touched them, averaged in float64; or, to save their
    # memory, how far they are from the truth.
    unreduced: Mapping[str, Tensor | float]
    eps: float  # of the coarsest dtype that a gradient passes through
    underflow: float  # what one element can lose to the dtypes' smallest step
    clip: float | None
    shares: Callable[[str], Tensor] | None = None  # by tensor, as in `Evidence`
    # How far the baseline moves when its weights are rounded otherwise; the loss's is under "".
    jitter: Mapping[str, float] = field(default_factory=dict)

    def floor(self, name: str) -> float:
        """The least noise. Without it, a gradient whose terms cancel raises a false alarm."""
        elements = self.truth.gradients[name].numel()
        rounding = self.eps / 2 * self.magnitudes[name] + self.underflow * math.sqrt(elements)
        return max(rounding, self.jitter.get(name, 0.0))

    def unreduced_error(self, name: str) -> float:
        own = self.unreduced[name]
        return distance(own, self.truth.gradients[name]) if isinstance(own, Tensor) else own


def clip_factor(gradients: Tensors, clip: float | None) -> float:
    if clip is None:
        return 1.0
    return min(1.0, clip / (total_norm(gradients.values()) + CLIP_EPSILON))


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor.to(torch.float64, copy=True).mul_(factor)


def gradient_figures(
    used: Mapping[str, Recovered],
    reference: Reference,
    previous_truth: Tensors,
    decay: Callable[[str], Tensor] | None = None,
) -> list[Figure]:
    """`previous_truth` and `decay`, a tensor's coupled weight decay, serve to name a cause."""
    truth, baseline = reference.truth.gradients, reference.baseline.gradients
    factor = clip_factor(truth, reference.clip)
    baseline_factor = clip_factor(baseline, reference.clip)
    # The factor itself is rounded, and unlike other rounding that moves every element one way.
    factor_error = 0.0
    if factor < 1:
        factor_error = 2 * reference.eps + CLIP_EPSILON / total_norm(truth.values())
    size = factor * math.hypot(*reference.magnitudes.values())

    figures = []
    for name, (gradient, rounding) in used.items():
        expected = _scaled(truth[name], factor)
        noise = distance(_scaled(baseline[name], baseline_factor), expected)
        error, true_norm = distance(gradient, expected), norm(expected)
        allowance = norm(rounding) + factor_error * true_norm
        noise = max(noise, factor * reference.floor(name))
        is_right = error <= allowance + NOISE_MARGIN * noise  # the run's bound is no less
        fitted = Fit(true_norm, 1.0) if is_right else fit(gradient, expected)
        figures.append(Figure("gradient", name, error, allowance, noise, size, fit=fitted))
    bounds = {figure.tensor: figure.allowance + NOISE_MARGIN * figure.noise for figure in figures}
    wrong, room = [], EVIDENCE_ELEMENTS
    for figure in figures:
        if not figure.error <= bounds[figure.tensor] and truth[figure.tensor].numel() <= room:
            wrong.append(figure.tensor)
            room -= truth[figure.tensor].numel()
    if not wrong:
        return figures
    cause = gradient_cause(
        Evidence(
            used={name: used[name].gradient for name in wrong},
            bounds=bounds,
            truth=truth,
            clip_factor=factor,
            previous_truth=previous_truth,
            decay={} if decay is None else {name: decay(name) for name in wrong},
            shares={} if reference.shares is None else {n: reference.shares(n) for n in wrong},
            magnitudes=reference.magnitudes,
            eps=reference.eps,
        )
    )
    return [figure._replace(cause=cause) for figure in figures]


def reported_norm_figure(reported: float, reference: Reference) -> Figure:
    truth, baseline = reference.truth.gradients, reference.baseline.gradients
    size = total_norm(truth.values())
    noise = math.hypot(
        *(max(distance(baseline[name], truth[name]), reference.floor(name)) for name in truth)
    )
    cause = f"the engine reports {reported:.4g} for a norm of {size:.4g}"
    allowance = 2 * reference.eps * size
    fitted = Fit.of_numbers(reported, size)
    return Figure("gradient norm", "", abs(reported - size), allowance, noise, size, cause, fitted)


def loss_figure(loss: float, reference: Reference, eps: float) -> Figure:
    truth = reference.truth.loss
    # One number has no others to average its rounding with, hence a whole eps as the floor.
    noise = max(abs(reference.baseline.loss - truth), eps * abs(truth), reference.jitter.get("", 0))
    cause = f"the forward pass gave {loss:.6g}, not {truth:.6g}"
    fitted = Fit.of_numbers(loss, truth)
    return Figure("loss", "", abs(loss - truth), noise=noise, cause=cause, fit=fitted)


def buffer_figures(buffers: Tensors, reference: Reference, eps: float) -> list[Figure]:
    """Of the buffers that this rank holds: under a pipeline that is not all of them."""
    figures = []
    for name, truth in reference.truth.buffers.items():
        if name not in buffers:
            continue
        # A mask may hold infinities; they have no distance, but they must stay where they are.
        actual, baseline, truth = (
            tensor.double().nan_to_num(math.nan, 0.0, 0.0)
            for tensor in (buffers[name], reference.baseline.buffers[name], truth)
        )
        noise = 0.0
        if buffers[name].is_floating_point():
            noise = max(distance(baseline, truth), eps / 2 * norm(truth))
        error = distance(actual, truth)
        fitted = fit(actual, truth) if not error <= noise else None
        figures.append(Figure("buffers", name, error, noise=noise, fit=fitted))
    return figures


def baseline_figures(reference: Reference) -> list[Figure]:
    """Holds DDP to the truth by bounds that DDP has no part in, so it cannot widen the noise."""
    truth, baseline = reference.truth.gradients, reference.baseline.gradients
    size = math.hypot(*reference.magnitudes.values())
    return [
        Figure(
            "DDP's gradient",
            name,
            error=distance(baseline[name], truth[name]),
            noise=max(reference.unreduced_error(name), reference.floor(name)),
            size=size,
            cause="the DDP baseline is further from the truth than rounding explains",
        )
        for name in truth
    ]


def sharpness_premise(baseline: list[Figure], reference: Reference) -> Figure:
    noise = math.hypot(*(figure.noise for figure in baseline))
    bound = total_norm(reference.truth.gradients.values()) / NOISE_MARGIN
    cause = "the model is so noisy at this precision that a missing gradient would pass"
    return Figure("noise", "", noise, allowance=bound, cause=cause)
