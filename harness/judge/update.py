"""Replays Adam or SGD on this rank's slices. Both step each element apart from the others."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.causes import Cause
from harness.causes.updates import (
    another_learning_rate,
    another_step,
    momentum_of_another_gradient,
    rounded_update,
    step_miscounted,
    weight_decay_lost,
    weights_did_not_move,
)
from harness.judge.merging import merged_by_tensor
from harness.judge.snapshot import Snapshot
from harness.judge.tensors import PIECE_ELEMENTS, Tensors, distance, fit, norm, smallest_step
from harness.judge.trace import Figure, Fit

UPDATE_ROUNDINGS = 4.0
MEAN = "momentum_buffer"


@dataclass(frozen=True)
class UpdateRule:
    """The plain torch optimizer that the engine must behave as, in one step."""

    optimizer: type[torch.optim.Optimizer]
    settings: Mapping[str, dict[str, Any]]  # by parameter
    masters: torch.dtype
    state: torch.dtype

    @property
    def is_sgd(self) -> bool:
        return self.optimizer is torch.optim.SGD

    def coupled_decay(self, name: str) -> float:
        return 0.0 if self.optimizer is torch.optim.AdamW else self.settings[name]["weight_decay"]

    def blend(self, name: str) -> tuple[float, float]:
        """The shares of the old first moment and of the gradient in the new one."""
        if self.is_sgd:
            return self.settings[name]["momentum"], 1.0
        return self.settings[name]["betas"][0], 1.0 - self.settings[name]["betas"][0]


def moment_keys(optimizer: type[torch.optim.Optimizer]) -> tuple[str, ...]:
    return ("momentum_buffer",) if optimizer is torch.optim.SGD else ("exp_avg", "exp_avg_sq")


class _State(NamedTuple):
    weights: Tensor
    moments: list[Tensor]  # the first, and Adam's second
    step: Tensor | None


class _Piece(NamedTuple):
    """A stretch of one slice, in float64."""

    name: str
    old: _State
    new: _State


def _pieces(name: str, before: Snapshot, after: Snapshot) -> Iterator[tuple[slice, _Piece]]:
    def cut(state: Snapshot, span: slice) -> _State:
        moments = [tensors[name][span].double() for tensors in state.moments.values()]
        return _State(state.masters[name][span].double(), moments, state.steps.get(name))

    for start in range(0, len(before.masters[name]), PIECE_ELEMENTS):
        span = slice(start, start + PIECE_ELEMENTS)
        yield span, _Piece(name, cut(before, span), cut(after, span))


def _rounding(piece: _Piece, rule: UpdateRule) -> Tensor:
    """How far the first moment's rounding leaves each element of the gradient open."""
    kept, share = rule.blend(piece.name)
    sizes = (piece.new.moments[0].abs() + kept * piece.old.moments[0].abs()) / share
    sizes += rule.coupled_decay(piece.name) * piece.old.weights.abs()
    return sizes * torch.finfo(rule.state).eps + smallest_step(rule.state) / share


def recover(name: str, before: Snapshot, after: Snapshot, rule: UpdateRule) -> tuple[Tensor, float]:
    """For an engine whose optimizer is never seen to get a gradient: the one that its first
    moment took in, and how far that may be off."""
    kept, share = rule.blend(name)
    gradient, roundings = torch.empty_like(before.masters[name], dtype=torch.float64), []
    for span, piece in _pieces(name, before, after):
        taken_in = (piece.new.moments[0] - kept * piece.old.moments[0]) / share
        gradient[span] = taken_in - rule.coupled_decay(name) * piece.old.weights
        roundings.append(norm(_rounding(piece, rule)))
    return gradient, math.hypot(*roundings)


def recover_from_mean(
    name: str, before: Snapshot, after: Snapshot, truth: Tensor, kept: float, dtype: torch.dtype
) -> tuple[Tensor, float]:
    """As `recover`, from a momentum that is a running mean of the gradients.

    Muon steps alike whatever their scale, so an engine may leave the loss scale on them.
    """
    new = after.moments[MEAN][name].double()
    old = kept * before.moments.get(MEAN, {}).get(name, torch.zeros(1)).double()
    shares = (1 - kept, (1 - kept) * before.loss_scale)
    share = min(shares, key=lambda share: distance((new - old) / share, truth))
    rounding = (new.abs() + old.abs()) * torch.finfo(dtype).eps + smallest_step(dtype)
    return (new - old) / share, norm(rounding) / share


def update_figures(
    gradients: Tensors, before: Snapshot, after: Snapshot, rule: UpdateRule
) -> list[Figure]:
    """Holds the new weights and state to what the plain optimizer makes of the same gradient."""
    figures: list[Figure] = []
    for batch in _batches(gradients, before, after):
        for (piece, gradient), wanted in zip(batch, _replay(batch, rule), strict=True):
            figures += _piece_figures(piece, gradient, wanted, rule)
    cause = step_miscounted()
    return merged_by_tensor(figures) + [
        Figure("step", name, distance(after.steps[name], before.steps[name] + 1), cause=cause)
        for name in gradients
        if not rule.is_sgd
    ]


def _batches(
    gradients: Tensors, before: Snapshot, after: Snapshot
) -> Iterator[list[tuple[_Piece, Tensor]]]:
    """Small tensors share a replay, since building an optimizer costs more than their step."""
    batch, elements = [], 0
    for name, gradient in gradients.items():
        for span, piece in _pieces(name, before, after):
            batch.append((piece, gradient[span].double()))
            if (elements := elements + len(piece.old.weights)) >= PIECE_ELEMENTS:
                yield batch
                batch, elements = [], 0
    if batch:
        yield batch


def _replay(batch: list[tuple[_Piece, Tensor]], rule: UpdateRule) -> list[_State]:
    keys, weights = moment_keys(rule.optimizer), [piece.old.weights.clone() for piece, _ in batch]
    settings = [rule.settings[piece.name] for piece, _ in batch]
    groups = [{"params": [weight], **own} for weight, own in zip(weights, settings, strict=True)]
    optimizer = rule.optimizer(groups, **settings[0])
    for weight, (piece, gradient) in zip(weights, batch, strict=True):
        weight.grad = gradient
        optimizer.state[weight].update(zip(keys, map(Tensor.clone, piece.old.moments), strict=True))
        if piece.old.step is not None:
            optimizer.state[weight]["step"] = piece.old.step.clone()
    optimizer.step()
    return [_State(w, [optimizer.state[w][key] for key in keys], None) for w in weights]


def _piece_figures(
    piece: _Piece, gradient: Tensor, wanted: _State, rule: UpdateRule
) -> Iterator[Figure]:
    name, old, new = piece
    move = wanted.weights - old.weights
    allowance = update_allowance(old.weights, move, rule.masters)
    error = distance(new.weights, wanted.weights)
    if error > allowance / 2:  # rare, and further replays are dear
        allowance += 2 * _blur_of_the_step(piece, gradient, wanted, rule)
    figure = Figure("update", name, error, allowance, fit=Fit(norm(move), 1.0), replica=0)
    if not error <= allowance:
        settings = rule.settings[name]
        cause: Cause | None = update_cause(
            old.weights, new.weights, wanted.weights, settings["lr"] * settings["weight_decay"]
        )
        figure = figure._replace(cause=cause, fit=fit(new.weights - old.weights, move))
    yield figure

    (kept, share), eps = rule.blend(name), torch.finfo(rule.state).eps
    decay = rule.coupled_decay(name)
    terms = kept * norm(old.moments[0]) + share * norm(gradient)
    terms += share * decay * norm(old.weights) if decay else 0.0
    allowance = UPDATE_ROUNDINGS * (eps * terms + smallest_step(rule.state) * len(move) ** 0.5)
    error, cause = distance(new.moments[0], wanted.moments[0]), None
    if not error <= allowance:
        cause = momentum_of_another_gradient()
        without_decay = wanted.moments[0] - share * decay * old.weights
        if distance(new.moments[0], without_decay) < error / 10:
            cause = weight_decay_lost()
    yield Figure("first moment", name, error, allowance, cause=cause, replica=0)

    if not rule.is_sgd:
        allowance = UPDATE_ROUNDINGS * eps * norm(wanted.moments[1])
        error = distance(new.moments[1], wanted.moments[1])
        if error > allowance / 2:
            allowance += norm(_blur(piece, gradient, rule))
        yield Figure("second moment", name, error, allowance, replica=0)


def update_allowance(old: Tensor, move: Tensor, dtype: torch.dtype) -> float:
    sizes = old.abs().add_(move.abs()).mul_(torch.finfo(dtype).eps).add_(smallest_step(dtype))
    return UPDATE_ROUNDINGS * norm(sizes)


def _blur(piece: _Piece, gradient: Tensor, rule: UpdateRule) -> Tensor:
    """How far the gradient's rounding, and underflow, can move the second moment."""
    rounding = _rounding(piece, rule)
    size = (gradient + rule.coupled_decay(piece.name) * piece.old.weights).abs()
    share = 1.0 - rule.settings[piece.name]["betas"][1]
    return share * rounding * (2 * size + rounding) + 2 * smallest_step(rule.state)


def _blur_of_the_step(piece: _Piece, gradient: Tensor, wanted: _State, rule: UpdateRule) -> float:
    """How far the rounding of either moment can move the new weights."""
    variants = [(piece, gradient + _rounding(piece, rule))]
    if not rule.is_sgd:
        first, second = piece.old.moments
        blurred = piece.old._replace(moments=[first, second + _blur(piece, gradient, rule)])
        variants.append((piece._replace(old=blurred), gradient))
    return sum(distance(other.weights, wanted.weights) for other in _replay(variants, rule))


def update_cause(old: Tensor, new: Tensor, expected: Tensor, decay: float) -> Cause:
    """`decay` is the share of a weight that the step is to take off."""
    move, wanted = new - old, expected - old
    factor = ((move * wanted).sum() / wanted.square().sum()).item()
    candidates = {
        weights_did_not_move(): old,
        weight_decay_lost(): expected + decay * old,
        another_learning_rate(factor): old + factor * wanted,
        rounded_update("bf16"): expected.bfloat16(),
        rounded_update("fp16"): expected.half(),
    }
    error = distance(new, expected)
    fits = (cause for cause, value in candidates.items() if distance(new, value) < error / 10)
    return next(fits, another_step())
