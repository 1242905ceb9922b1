"""Repeats a step with torch's own optimizer, on the slices that this rank holds.

Adam, SGD and their like step each element apart from the others, so a slice can be replayed without
the rest of its tensor, and no gradient has to be stored. The replay runs on the CPU, in pieces that
fit its cache. It keeps a state of its own from step to step, so a fault in how the engine updates
its moments shows in a later update.
"""

import contextlib
import inspect
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from harness.events.records import (
    ELEMENTWISE_CLASSES,
    NOT_REPLAYED,
    OptimizerState,
    ParamGroup,
    StateEntry,
    Update,
)
from harness.judge.slices import Slice
from harness.judge.tensors import distance, fit, norm
from harness.judge.trace import Figure, Fit
from harness.judge.update import update_allowance, update_cause
from harness.unexpected import described

PIECE_ELEMENTS = 2**18
# All this is taken straight after torch's import. A script's patch of one of torch's optimizers
# would otherwise be compared with itself.
ELEMENTWISE = {name: getattr(torch.optim, name) for name in ELEMENTWISE_CLASSES}
_STEPS = {name: inspect.unwrap(kind.step) for name, kind in ELEMENTWISE.items()}  # without hooks
_FUNCTIONS = [
    (owner, name, function)
    for kind in ELEMENTWISE.values()
    for owner in (kind, sys.modules[kind.__module__])
    for name, function in vars(owner).items()
    if inspect.isfunction(function) and name != "step"
]
# Of a moment's norm. The updates judge the state more sharply, but only while the launch lasts.
STATE_TOLERANCE = 0.02

_PieceState = dict[str, Any]


@dataclass
class _Expected:
    """Of one slice, piece by piece."""

    old: Tensor
    weights: list[Tensor] = field(default_factory=list)
    moves: list[float] = field(default_factory=list)
    allowances: list[float] = field(default_factory=list)
    noises: list[float] = field(default_factory=list)


class Replay:
    def __init__(self) -> None:
        self._states: dict[str, list[_PieceState]] = {}
        self._optimizers: dict[str, torch.optim.Optimizer] = {}
        self._expected: dict[str, _Expected] = {}
        self._error = ""

    def take_over_state(self, name: str, weights: Tensor, state: Mapping[str, Any]) -> None:
        """At the first step, and wherever the script or a checkpoint has replaced the state."""
        self._states[name] = []
        for start in range(0, len(weights), PIECE_ELEMENTS):
            piece: _PieceState = {}
            for key, value in state.items():
                if isinstance(value, Slice):
                    values = value.values[start : start + PIECE_ELEMENTS]
                    piece[key] = values.to("cpu", weights.dtype, copy=True)
                elif key == "step":
                    piece[key] = torch.tensor(float(value), dtype=torch.float32, device="cpu")
                else:
                    piece[key] = value.to("cpu", copy=True) if isinstance(value, Tensor) else value
            self._states[name].append(piece)

    def step(self, name: str, weights: Tensor, gradient: Tensor, group: ParamGroup) -> None:
        """Works out what the step that is about to be taken must give. Both are flat."""
        try:
            with _without_patches():
                self._expected[name] = self._expect(name, weights, gradient, group)
        except Exception as error:  # torch's optimizer does not take a library's settings or state
            self._error = f"{group.optimizer.name} cannot be replayed ({described(error)})"

    def _expect(self, name: str, weights: Tensor, gradient: Tensor, group: ParamGroup) -> _Expected:
        expected, dtype = _Expected(old=weights), weights.dtype
        pieces = zip(
            weights.split(PIECE_ELEMENTS),
            gradient.split(PIECE_ELEMENTS),
            self._states[name],
            strict=True,
        )
        for old, piece_gradient, state in pieces:
            twin = None
            if _may_amplify_rounding(group, dtype):
                state_copy = {
                    k: v.clone() if isinstance(v, Tensor) else v for k, v in state.items()
                }
                rounded_otherwise = piece_gradient * (1 + torch.finfo(dtype).eps)
                twin = self._stepped(old, rounded_otherwise, state_copy, group)
            new = self._stepped(old, piece_gradient, state, group)
            expected.weights.append(new)
            expected.noises.append(0.0 if twin is None else distance(twin, new))
            if dtype.itemsize < 4:
                old, new = old.float(), new.float()
            move = new - old
            expected.moves.append(norm(move))
            expected.allowances.append(update_allowance(old, move, dtype))
        return expected

    def _stepped(
        self, old: Tensor, gradient: Tensor, state: _PieceState, group: ParamGroup
    ) -> Tensor:
        """The new weights. It updates `state`."""
        kind = str(group.optimizer.torch_class)
        if kind not in self._optimizers:
            self._optimizers[kind] = ELEMENTWISE[kind]([torch.zeros(1)])
        optimizer = self._optimizers[kind]
        weights = old.clone()
        weights.grad = gradient.to(weights.dtype, copy=True)  # which a step may change
        settings = {k: v for k, v in group.settings.items() if k not in NOT_REPLAYED}
        optimizer.param_groups = [{**optimizer.defaults, **settings, "params": [weights]}]
        optimizer.state.clear()
        optimizer.state[weights] = state
        _STEPS[kind](optimizer)
        weights.grad = None
        return weights

    def compare(
        self, new_weights: Mapping[str, Slice], new_state: OptimizerState
    ) -> tuple[dict[str, Update], str]:
        """After the real step. Also returns why some slices could not be replayed, if so."""
        updates = {}
        for name, expected in self._expected.items():
            new = new_weights[name].values.cpu()
            pairs = zip(new.split(PIECE_ELEMENTS), expected.weights, strict=True)
            error = math.hypot(*(0.0 if torch.equal(a, b) else distance(a, b) for a, b in pairs))
            allowance, noise = math.hypot(*expected.allowances), math.hypot(*expected.noises)
            if Figure("update", name, error, allowance, noise).passes:
                move = Fit(truth=math.hypot(*expected.moves), factor=1.0, rest=error)
                state_is_off = self._is_off(name, new_state.get(name, {}), new.dtype)
                updates[name] = Update(error, allowance, noise, move, state_is_off=state_is_off)
            else:
                old, wanted = expected.old.double(), torch.cat(expected.weights)
                cause = update_cause(old, new.double(), wanted.double(), decay=0.0)
                updates[name] = Update(error, allowance, noise, fit(new - old, wanted - old), cause)
        error_text, self._expected, self._error = self._error, {}, ""
        return updates, error_text

    def _is_off(self, name: str, state: Mapping[str, StateEntry], dtype: torch.dtype) -> bool:
        tolerance = STATE_TOLERANCE + 16 * torch.finfo(dtype).eps
        for key, entry in state.items():
            pieces = [piece[key] for piece in self._states[name] if key in piece]
            if entry.projection is not None and pieces:
                expected = math.hypot(*map(norm, pieces))
                if abs(entry.norm - expected) > tolerance * expected + torch.finfo(dtype).tiny:
                    return True
        return False


@contextlib.contextmanager
def _without_patches() -> Iterator[None]:
    with contextlib.ExitStack() as restoring:
        for owner, name, original in _FUNCTIONS:
            if (current := getattr(owner, name, original)) is not original:
                setattr(owner, name, original)
                restoring.callback(setattr, owner, name, current)
        yield


def _may_amplify_rounding(group: ParamGroup, dtype: torch.dtype) -> bool:
    """Then a twin, whose gradient is rounded otherwise, shows how far that moves the step.

    In 16 bits the state itself is coarse. And where weight decay is added to the gradient, the two
    may cancel, and an adaptive optimizer makes a whole step of what is left.
    """
    is_adaptive_with_l2 = group.optimizer.torch_class not in ("AdamW", "SGD")
    return dtype.itemsize < 4 or (is_adaptive_with_l2 and bool(group.settings.get("weight_decay")))
