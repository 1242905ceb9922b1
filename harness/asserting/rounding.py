"""Runs the user's reference: for the truth, and to learn how far rounding may move each element.

One run in low precision is one draw of the rounding, and may be lucky. Sharding rounds otherwise,
and more often: at each rank's partial sum. So the reference also runs with the terms and results
of its sums shaken by a few roundings.
"""

import contextlib
import functools
import random
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from harness.asserting.nesting import Leaves, is_inexact, leaves_of, originals_of
from harness.asserting.precisions import Roundings, coarsest_of, finest_of
from harness.case import UsageError
from harness.judge.tensors import norm, smallest_step
from harness.judge.trace import NOISE_MARGIN

Reference = Callable[[torch.dtype], object]

# Each is run twice, with opposite signs, so that an element near a kink is seen on both sides.
SHAKES = 4
# Among thousands of elements near a kink, a few stay on one side in all of those shakes.
THOROUGH_SHAKES = 16
# In units of eps. One rounding is 0.2, as a root mean square.
LONG_SUM_SHAKE, ADDITION_SHAKE = 1.5, 0.5
# Kernels add up 16-bit terms in fp32 and round once. A sum in fp32 or fp64 rounds at every term.
WIDE_SUM_FACTOR = 4
# A GPU may add in any order, and a model may do some of that in fp32.
REPEATS_WITHIN = 1e-6
_LONG_SUMS = re.compile(
    r"mm$|mv$|dot$|conv|sum$|mean|norm|^var|^std|softmax|logsumexp|attention|loss|avg_pool"
    r"|embedding.*(bag|backward)|(index|scatter)_(add|reduce)|rnn|lstm|fft|cdist|trace"
)
_ADDITIONS = re.compile(r"^(_foreach_)?(add|r?sub|addcmul)_?$")


class Expected(NamedTuple):
    truth: Leaves
    rounded: Leaves  # as the reference gives it in the result's own precision
    tolerances: dict[str, Tensor]  # by element, of each inexact value
    precisions: dict[str, torch.dtype]  # that each inexact value is judged in
    precision: torch.dtype  # the coarsest that the reference computed in
    computes: bool  # or else it only casts and moves values
    communicates: bool  # so every rank must call it equally often


def expected_of(
    reference: Reference,
    precision: torch.dtype,
    stored: Mapping[str, torch.dtype],
    thorough: bool = False,
) -> Expected:
    """A value with a dtype in `stored` is judged in that, unless coarser rounding went into it.

    `thorough` tolerances take longer, and hold for each element by itself.

    The call in `precision` comes last: there `.to(dtype)` may alias the user's own tensors.
    """
    truth = _run(reference, torch.float64, exact := _Sums())
    if not exact.has_float64 and any(map(is_inexact, truth.values())):
        raise UsageError(
            "reference(torch.float64) computed nothing in float64: "
            "it must cast its weights and inputs to the dtype that it is given"
        )
    _require_alike(truth, _run(reference, torch.float64, _Sums()))
    moves_in = functools.cache(lambda dtype: _moves(reference, truth, dtype, thorough))
    for dtype in dict.fromkeys([precision, *stored.values()]):
        moves_in(dtype)
    rounded = _run(reference, precision, followed := _FollowedSums())
    coarsest = coarsest_of([precision, *followed.dtypes])  # which autocast makes coarser

    tolerances, precisions = {}, {}
    for path in moves_in(precision):
        true = as_double(truth[path])
        gap = _gap(rounded, path, true).nan_to_num(0, 0)  # unless it overflows
        dtype = coarsest
        if path in stored and path in followed.precisions:
            dtype = finest_of([coarsest, coarsest_of([stored[path], followed.precisions[path]])])
            # Rounding that came by way of Python's numbers was not followed, but shows in the gap.
            if norm(gap) > NOISE_MARGIN * norm(moves_in(dtype)[path] + _floor(true, dtype)):
                dtype = coarsest
        move, floor = moves_in(dtype)[path], _floor(true, finest_of([precision, dtype]))
        if isinstance(truth[path], float) and not gap and not move:  # a setting, such as a beta
            floor = torch.finfo(torch.float32).eps * true.abs().nan_to_num(0, 0)
        tolerances[path], precisions[path] = move.maximum(NOISE_MARGIN * gap).maximum(floor), dtype
    return Expected(
        truth, rounded, tolerances, precisions, coarsest, exact.computes, exact.communicates
    )


def _floor(truth: Tensor, dtype: torch.dtype) -> Tensor:
    return (torch.finfo(dtype).eps * truth.abs()).nan_to_num(0, 0) + smallest_step(dtype)


def _require_alike(truth: Leaves, again: Leaves) -> None:
    """Or what each call adds to the last would pass for rounding."""
    values = {path: as_double(value) for path, value in truth.items() if is_inexact(value)}
    sizes = {path: norm(value.nan_to_num(0, 0, 0)) for path, value in values.items()}
    for path, value in values.items():
        size = max(sizes[path], max(sizes.values()) / 1000)  # a tensor may be zero but for rounding
        if norm(_gap(again, path, value)) > REPEATS_WITHIN * size:
            raise _not_afresh(path)


def _not_afresh(path: str) -> UsageError:
    return UsageError(
        f"the reference does not give the same {path or 'result'} at every call: it must start "
        "afresh each time, as from copy.deepcopy(model) or weight.detach().to(dtype, copy=True)"
    )


def as_double(value: Tensor | float) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64)


def gap_between(value: Tensor, truth: Tensor) -> Tensor:
    """By element. An infinity or a NaN is right only where the truth has the same."""
    alike = (value == truth) | (value.isnan() & truth.isnan())
    return (value - truth).abs().nan_to_num(torch.inf, torch.inf).masked_fill(alike, 0)


def _gap(leaves: Leaves, path: str, truth: Tensor) -> Tensor:
    value: Any = leaves.get(path)
    if not is_inexact(value) or as_double(value).shape != truth.shape:
        raise _not_afresh(path)
    return gap_between(as_double(value), truth).where(truth.isfinite(), 0)


def _moves(
    reference: Reference, truth: Leaves, precision: torch.dtype, thorough: bool
) -> dict[str, Tensor]:
    true = {path: as_double(value) for path, value in truth.items() if is_inexact(value)}
    moves = {path: torch.zeros_like(value) for path, value in true.items()}
    shaking = _ThoroughlyShakenSums if thorough else _ShakenSums
    for seed in range(THOROUGH_SHAKES if thorough else SHAKES):
        for sign in (1, -1):
            shaken = _run(reference, torch.float64, shaking(precision, seed, sign))
            for path in moves:
                # A shaken variance may fall below zero, which says nothing of its rounding.
                moves[path] = moves[path].maximum(_gap(shaken, path, true[path]).nan_to_num(0, 0))
    return moves


def _run(reference: Reference, dtype: torch.dtype, mode: "_Sums") -> Leaves:
    with _random_streams_restored(), mode:
        originals = originals_of(reference(dtype))  # a generator computes only as it is read
    mode.see_result(originals)
    return leaves_of(originals)


@contextlib.contextmanager
def _random_streams_restored() -> Iterator[None]:
    python, of_numpy = random.getstate(), numpy.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python)
        numpy.random.set_state(of_numpy)


def _floats(nested: object) -> list[Tensor]:
    return [t for t in tree_leaves(nested) if isinstance(t, Tensor) and t.is_floating_point()]


class _Sums(TorchDispatchMode):
    """Notes the dtypes in which sums are taken."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()
        self.has_float64 = self.computes = self.communicates = False

    def see_result(self, originals: dict[str, Any]) -> None:
        self.has_float64 |= any(tensor.dtype is torch.float64 for tensor in _floats(originals))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # in which `linear` and the like arrive whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        return self.call(func, args, kwargs)

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, dtypes = func.overloadpacket.__name__, {tensor.dtype for tensor in _floats(args)}
        self.communicates |= "c10d" in func.namespace
        accumulates = "index_put" in name and any(argument is True for argument in args[3:4])
        is_long = accumulates or bool(_LONG_SUMS.search(name.removesuffix("_")))
        if torch.float64 in dtypes:
            self.has_float64 = True
            self.computes |= is_long or (torch.Tag.pointwise in func.tags and name != "clone")
        if func.namespace != "aten" or not (is_long or _ADDITIONS.search(name)):
            return func(*args, **kwargs)
        self.dtypes |= dtypes
        return self.add_up(func, args, kwargs, is_long)

    def add_up(self, func: Any, args: Any, kwargs: Any, is_long: bool) -> Any:
        return func(*args, **kwargs)


class _FollowedSums(_Sums):
    def __init__(self) -> None:
        super().__init__()
        self._roundings = Roundings()
        self.precisions: dict[str, torch.dtype] = {}  # the coarsest in each tensor of the result

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = super().call(func, args, kwargs)
        self._roundings.follow(func, args, kwargs, result)
        return result

    def see_result(self, originals: dict[str, Any]) -> None:
        for path, value in originals.items():
            # A subclass, such as a DTensor, may keep its values in other memory.
            if type(value) in (Tensor, torch.nn.Parameter) and value.is_floating_point():
                self.precisions[path] = coarsest_of([value.dtype, self._roundings.of(value)])


class _ShakenSums(_Sums):
    def __init__(self, precision: torch.dtype, seed: int, sign: int) -> None:
        super().__init__()
        self._precision, self._sign = precision, sign
        self._generator = torch.Generator().manual_seed(seed)

    def add_up(self, func: Any, args: Any, kwargs: Any, is_long: bool) -> Any:
        size = LONG_SUM_SHAKE if is_long else ADDITION_SHAKE
        # Whole numbers add up exactly, and may be a mask, or places to index with.
        are_whole = all(t.is_sparse or torch.equal(t, t.round()) for t in _floats(args))
        terms = list(args)
        for place, formal in enumerate(() if are_whole else func._schema.arguments[: len(args)]):
            if formal.alias_info and formal.alias_info.is_write:
                self._shake_in_place(args[place], size)
            elif not formal.name.startswith("running_"):  # which batch norm writes unannounced
                terms[place] = tree_map(lambda term: self._shaken(term, size), args[place])
        result = func(*terms, **kwargs)
        if is_long:
            self._shake_in_place(result, size, are_whole)
        return result

    def _shake_in_place(self, nested: object, size: float, of_whole: bool = False) -> None:
        for tensor in _floats(nested):
            if tensor.dtype is torch.float64:  # any other may be the user's own
                tensor.copy_(self._shaken(tensor, size, of_whole))

    def _shaken(self, term: Any, size: float, of_whole: bool = False) -> Any:
        if not isinstance(term, Tensor) or not term.is_floating_point() or term.is_sparse:
            return term
        info = torch.finfo(self._precision if term.dtype is torch.float64 else term.dtype)
        size *= self._sign * info.eps * (WIDE_SUM_FACTOR if info.bits > 16 else 1)
        draws = torch.randn(
            term.shape, generator=self._generator, device="cpu", dtype=torch.float32
        )
        shake = term * draws.to(term.device, term.dtype) * size
        is_exact = ~(term.abs() < info.max / 2)  # it stands for infinity, in a mask
        if of_whole:
            is_exact |= (term == term.round()) & (term.abs() <= 2 / info.eps)
        return torch.empty_like(term).copy_(term + shake.masked_fill(is_exact, 0))


class _ThoroughlyShakenSums(_ShakenSums):
    """Also shakes the sums inside activations, which cancel in their tails.

    That rounding is nothing in a tensor's norm, but may be all of a small element's.
    """

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        if name in ("tanh_backward", "sigmoid_backward"):  # which take their output from 1
            args = (args[0], self._shaken(args[1], ADDITION_SHAKE))
        result = super().call(func, args, kwargs)
        if name in ("gelu", "gelu_backward"):
            # Both multiply their first argument by 1 + erf, in fp32 at the least.
            factor = args[0].to(finest_of([self._precision, torch.float32]))
            shake = self._shaken(factor, LONG_SUM_SHAKE) - factor
            result = result + shake.to(result.dtype)
        return result
