"""Reads the gradient that an engine really used out of its optimizer state, and replays it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.judge.snapshot import Snapshot
from harness.judge.tensors import PIECE_ELEMENTS, distance, fit, norm, smallest_step
from harness.judge.trace import Figure

UPDATE_ROUNDINGS = 4.0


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


class Recovered(NamedTuple):
    gradient: Tensor
    rounding: Tensor  # how far each element may be from what the engine had


def moment_keys(optimizer: type[torch.optim.Optimizer]) -> tuple[str, ...]:
    return ("momentum_buffer",) if optimizer is torch.optim.SGD else ("exp_avg", "exp_avg_sq")


def recover(name: str, before: Snapshot, after: Snapshot, rule: UpdateRule) -> Recovered:
    settings = rule.settings[name]
    kept = settings["momentum"] if rule.is_sgd else settings["betas"][0]
    share = 1.0 if rule.is_sgd else 1.0 - kept
    key = moment_keys(rule.optimizer)[0]
    old, new = kept * before.moments[key][name].double(), after.moments[key][name].double()
    decay = rule.coupled_decay(name) * before.masters[name].double()
    rounding = (new.abs() + old.abs()) / share + decay.abs()
    return Recovered(
        gradient=(new - old) / share - decay,
        rounding=rounding * torch.finfo(rule.state).eps + smallest_step(rule.state) / share,
    )


class _RecoveredOnDemand(Mapping[str, Recovered]):
    """One tensor's gradient at a time, with the norm of its rounding in place of the elements."""

    def __init__(
        self, names: Collection[str], before: Snapshot, after: Snapshot, rule: UpdateRule
    ) -> None:
        self._names, self._before, self._after, self._rule = names, before, after, rule

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, name: str) -> Recovered:
        gradient = torch.empty(self._before.masters[name].shape, dtype=torch.float64)
        roundings = []
        for span in _spans(gradient.numel()):
            before, after = self._before.cut({name: span}), self._after.cut({name: span})
            gradient.view(-1)[span], rounding = recover(name, before, after, self._rule)
            roundings.append(norm(rounding))
        return Recovered(gradient, torch.tensor(roundings, dtype=torch.float64))


def _spans(elements: int) -> Iterator[slice]:
    starts = range(0, max(elements, 1), PIECE_ELEMENTS)
    return (slice(start, start + PIECE_ELEMENTS) for start in starts)


def examine_update(
    names: Collection[str], before: Snapshot, after: Snapshot, rule: UpdateRule
) -> tuple[Mapping[str, Recovered], list[Figure]]:
    """The gradients used, and `update_figures` of them. A large model is replayed in pieces."""
    if sum(before.masters[name].numel() for name in names) <= PIECE_ELEMENTS:
        used = {name: recover(name, before, after, rule) for name in names}
        return used, update_figures(used, before, after, rule)
    figures = []
    for name in names:
        for span in _spans(before.masters[name].numel()):
            old, new = before.cut({name: span}), after.cut({name: span})
            figures += update_figures({name: recover(name, old, new, rule)}, old, new, rule)
    return _RecoveredOnDemand(names, before, after, rule), figures


def update_figures(
    used: Mapping[str, Recovered], before: Snapshot, after: Snapshot, rule: UpdateRule
) -> list[Figure]:
    """Holds the new weights and state to what the plain optimizer makes of the same gradient."""
    weights, state = _replay(used, before, rule, {})
    blur = {} if rule.is_sgd else {name: _blur(name, used[name], before, rule) for name in used}

    figures = []
    for name in used:
        old = before.masters[name].double()
        sizes = old.abs() + (weights[name] - old).abs()
        rounding = sizes * torch.finfo(rule.masters).eps + smallest_step(rule.masters)
        allowance = UPDATE_ROUNDINGS * norm(rounding)
        error = distance(after.masters[name], weights[name])
        if error > allowance:  # rare, and a second replay is dear
            blurred = _replay({name: used[name]}, before, rule, blur)[0][name]
            allowance += 2 * distance(blurred, weights[name])
        figures.append(Figure("update", name, error, allowance))
        if not error <= allowance:
            cause = _explain(name, before, after, weights[name], rule)
            fitted = fit(after.masters[name].double() - old, weights[name] - old)
            figures[-1] = figures[-1]._replace(cause=cause, fit=fitted)
        if not rule.is_sgd:
            square = state[name]["exp_avg_sq"]
            allowance = UPDATE_ROUNDINGS * torch.finfo(rule.state).eps * norm(square)
            error = distance(after.moments["exp_avg_sq"][name], square)
            figures.append(Figure("second moment", name, error, allowance + norm(blur[name])))
            error = distance(after.steps[name], state[name]["step"])
            figures.append(Figure("step", name, error, cause="the step count did not rise by one"))
    return figures


def _blur(name: str, used: Recovered, before: Snapshot, rule: UpdateRule) -> Tensor:
    """How far the recovery's rounding, and underflow, can move the second moment."""
    size = (used.gradient + rule.coupled_decay(name) * before.masters[name].double()).abs()
    share = 1.0 - rule.settings[name]["betas"][1]
    return share * used.rounding * (2 * size + used.rounding) + 2 * smallest_step(rule.state)


def _replay(
    used: Mapping[str, Recovered], before: Snapshot, rule: UpdateRule, blur: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
    if not used:
        return {}, {}
    weights = {name: before.masters[name].to(torch.float64, copy=True) for name in used}
    groups = [{"params": [weights[name]], **rule.settings[name]} for name in used]
    optimizer = rule.optimizer(groups, **rule.settings[next(iter(used))])
    for name, weight in weights.items():
        weight.grad = used[name].gradient
        state = optimizer.state[weight]
        for key, moments in before.moments.items():
            state[key] = moments[name].to(torch.float64, copy=True)
        if not rule.is_sgd:
            state["step"] = before.steps[name].clone()
            state["exp_avg_sq"] += blur.get(name, 0.0)
    optimizer.step()
    return weights, {name: optimizer.state[weight] for name, weight in weights.items()}


def _explain(
    name: str, before: Snapshot, after: Snapshot, expected: Tensor, rule: UpdateRule
) -> str:
    old, new = before.masters[name].double(), after.masters[name].double()
    settings = rule.settings[name]
    move, wanted = new - old, expected - old
    factor = ((move * wanted).sum() / wanted.square().sum()).item()
    candidates = {
        "the weights did not move": old,
        "weight decay was lost": expected + settings["lr"] * settings["weight_decay"] * old,
        f"{factor:.3g}x the step: another learning rate": old + factor * wanted,
        "rounded to bf16: lower precision than was asked for": expected.bfloat16(),
        "rounded to fp16: lower precision than was asked for": expected.half(),
    }
    error = distance(new, expected)
    fits = (cause for cause, value in candidates.items() if distance(new, value) < error / 10)
    return next(fits, "the plain optimizer makes another step of the same gradient")
