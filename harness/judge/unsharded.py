"""Replays any torch optimizer on whole tensors, with the gradients that the engine's was given.

The replay keeps a state of its own, since an engine's shards of it may mean nothing when joined.
A twin, whose inputs are rounded otherwise, shows how far rounding can move a step.
"""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._python_dispatch import TorchDispatchMode

from harness.causes.premises import noisy_optimizer
from harness.causes.updates import needs_whole_tensors
from harness.judge.tensors import Gap, Tensors, distance, pieces
from harness.judge.trace import Figure
from harness.judge.update import update_allowance, update_cause

Build = Callable[[Iterable[tuple[str, Tensor]]], torch.optim.Optimizer]
Schedule = Callable[[torch.optim.Optimizer], LRScheduler | None]


class WholeStep(NamedTuple):
    """What the engine did, by trainable parameter."""

    before: Tensors
    gradients: Tensors  # none for a parameter that is to rest
    after: Tensors
    schedule_position: int
    # The shapes of the tensors that its optimizer held in the place of whole parameters.
    given_shards: Mapping[str, tuple[int, ...]]
    is_split: bool  # the ranks share the work on some tensor, and so round otherwise


class _CoarsestDtype(TorchDispatchMode):
    """Muon, for one, computes in bf16 whatever it is given."""

    eps = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.is_floating_point():
            self.eps = max(self.eps, torch.finfo(result.dtype).eps)
        return result


class _Copy:
    def __init__(self, like: Tensors, device: torch.device, build: Build, plan: Schedule) -> None:
        self.weights = {n: nn.Parameter(w.to(device, copy=True)) for n, w in like.items()}
        self.optimizer = build(self.weights.items())
        self._scheduler = plan(self.optimizer)

    def load(self, step: WholeStep, jitter: float = 0.0) -> None:
        draw = torch.Generator().manual_seed(0)
        for name, weight in self.weights.items():
            weight.data.copy_(step.before[name])
            gradient = step.gradients.get(name)
            if gradient is not None and jitter:
                shares = torch.empty(gradient.shape).uniform_(-jitter, jitter, generator=draw)
                gradient = gradient + gradient * shares
            weight.grad = None if gradient is None else gradient.to(weight, copy=True)
        while self._scheduler and self._scheduler.last_epoch < step.schedule_position:
            self._scheduler.step()

    def state(self) -> Any:
        return copy.deepcopy(
            [self.optimizer.state_dict(), self._scheduler and self._scheduler.state_dict()]
        )

    def take_over(self, state: Any) -> None:
        self.optimizer.load_state_dict(state[0])
        if self._scheduler:
            self._scheduler.load_state_dict(state[1])


class UnshardedReplay:
    def __init__(self, build: Build, schedule: Schedule, state: Any = None) -> None:
        """`state` is that of the replay whose run this one goes on with."""
        self._build, self._schedule, self._state = build, schedule, state
        self._copies: list[_Copy] = []

    def state(self) -> Any:
        return [own.state() for own in self._copies]

    def judge(self, step: WholeStep, device: torch.device) -> tuple[list[Figure], Figure]:
        """The figures of the update, and the premise that they could have failed."""
        if not self._copies:
            self._copies = [
                _Copy(step.before, device, self._build, self._schedule) for _ in range(2)
            ]
            for own, state in zip(self._copies, self._state or (), strict=False):
                own.take_over(state)
        plain, twin = self._copies
        plain.load(step)
        with _CoarsestDtype() as coarsest:
            plain.optimizer.step()
        eps = max(torch.finfo(weight.dtype).eps for weight in plain.weights.values())
        twin.load(step, max(eps, coarsest.eps) if step.is_split else eps)
        twin.optimizer.step()
        for own in self._copies:
            own.optimizer.zero_grad()

        figures = [self._figure(name, step, device) for name in step.gradients]
        bound = math.hypot(*(figure.bound for figure in figures))
        move = math.hypot(*(figure.size for figure in figures))
        rounds_alike = not any(figure.error for figure in figures)
        cause = noisy_optimizer()
        return figures, Figure("noise", "", 0.0 if rounds_alike else bound, move, cause=cause)

    def _figure(self, name: str, step: WholeStep, device: torch.device) -> Figure:
        wanted, *others = (own.weights[name].detach().cpu() for own in self._copies)
        old, new, dtype = step.before[name], step.after[name], wanted.dtype
        plain = self._copies[0]
        if comparable := getattr(plain.optimizer, "comparable", None):  # as our own Muon has
            moves = (weights.double() - old for weights in (wanted, new, *others))
            wanted, new, *others = (old + m for m in comparable(plain.weights[name], *moves))
        noise = max(distance(other, wanted) for other in others)
        gaps, allowances = [], []
        for before, after, goal in zip(*map(pieces, (old, new, wanted)), strict=True):
            before = before.double()
            gaps.append(Gap.of(after - before, move := goal - before))
            allowances.append(update_allowance(before, move, dtype))
        gap, allowance = Gap.total(gaps), math.hypot(*allowances)
        error, fitted = math.sqrt(gap.squared), gap.fit()
        figure = Figure("update", name, error, allowance, noise, size=fitted.truth, fit=fitted)
        if error <= figure.bound:
            return figure
        if name in step.given_shards and _needs_whole_tensors(self._build, device):
            optimizer = type(self._copies[0].optimizer).__name__
            cause = needs_whole_tensors(optimizer, is_flat=len(step.given_shards[name]) == 1)
        else:
            cause = update_cause(old.double(), new.double(), wanted.double(), 0.0)
        return figure._replace(cause=cause)


def _needs_whole_tensors(build: Build, device: torch.device) -> bool:
    """Whether it steps a matrix otherwise than two flat parts of it."""
    weights, gradient = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0)).to(device)

    def stepped(cut: Callable[[Tensor], Iterable[Tensor]]) -> Tensor:
        parts = {str(index): nn.Parameter(part.clone()) for index, part in enumerate(cut(weights))}
        optimizer = build(parts.items())
        for part, own in zip(parts.values(), cut(gradient), strict=True):
            part.grad = own.clone()
        optimizer.step()
        return torch.cat([part.detach().flatten() for part in parts.values()]) - weights.flatten()

    try:
        whole, flat = stepped(lambda t: [t]), stepped(lambda t: t.flatten().split(16))
    except Exception:  # it refuses one or the other
        return True
    return distance(flat, whole) > 1e-3 * whole.norm().item()
