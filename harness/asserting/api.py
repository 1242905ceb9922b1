"""Holds a result to its unsharded reference, and says how it differs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from harness.asserting.comparison import Size, TensorComparison
from harness.asserting.diagnosis import ENOUGH_ELEMENTS, likely_cause
from harness.asserting.nesting import Leaves, is_inexact, leaves_of
from harness.asserting.precisions import coarsest_of
from harness.asserting.rounding import Expected, Reference, as_double, expected_of
from harness.causes import Cause
from harness.causes.values import (
    inexact_tensor,
    inexact_value,
    missing_value,
    not_in_the_reference,
    other_kind_of_value,
    value_is_none,
)
from harness.judge.tensors import identical
from harness.judge.verdict import (
    CannotJudge,
    Divergence,
    error_against_bound,
    fault_lines,
    shortlist,
)
from harness.results.assertions import Assertion
from harness.results.drift import FEWEST_MEASURES

NEAR = 16  # bounds


class _Fault(NamedTuple):
    path: str
    cause: Cause | None
    size: Size | None = None


@dataclass(frozen=True)
class Agreement:
    """How large an error `assert_agrees` would have caught."""

    name: str
    caught: dict[str, float]  # by value, as a share of its norm; none for one that is exact or zero

    def __str__(self) -> str:
        if not self.caught:
            return f"the {self.name} agrees: its values are exact, or zero but for rounding"
        loosest = max(self.caught, key=self.caught.__getitem__)
        size = f"{100 * self.caught[loosest]:.3g}%"
        where = f" in any value, {loosest} being the loosest," if len(self.caught) > 1 else ""
        return f"the {self.name} agrees: an error of over {size}{where} would have been caught"


def assert_agrees(
    actual: object, reference: Reference, *, name: str = "result", dtype: torch.dtype | None = None
) -> Agreement:
    """Raises `Divergence` unless `actual` is what `reference(dtype)` computes, but for rounding.

    `actual` is a tensor, a DTensor or a number, or any nesting of them. `reference` computes the
    same unsharded, in the dtype that it is given, and is called about a dozen times. `dtype` is the
    precision that all of `actual` was computed in. By default each tensor is judged in its own
    dtype, or in the coarsest that goes into it in the reference.

    Raises `CannotJudge` where rounding is so large that a missing result would pass.
    """
    __tracebackhide__ = True
    if not callable(reference):
        raise TypeError(
            "the reference must be a function that takes a dtype and computes the result in it, "
            f"not a {type(reference).__name__}"
        )
    if dtype is not None and not getattr(dtype, "is_floating_point", False):
        raise TypeError(f"dtype must be one of torch's floating-point types, not {dtype!r}")
    leaves = leaves_of(actual)
    stored = {} if dtype else _dtypes_of(leaves)
    dtype = dtype or coarsest_of(stored.values() or [torch.float32])
    expected = expected_of(reference, dtype, stored)
    faults = list(_mismatches(leaves, expected))
    mismatched = {fault.path for fault in faults}
    comparisons = {
        path: TensorComparison(as_double(leaves[path]), as_double(expected.truth[path]), tolerance)
        for path, tolerance in expected.tolerances.items()
        if path not in mismatched
    }
    if expected.communicates or any(
        each.agrees and each.may_have_a_local_fault for each in comparisons.values()
    ):
        thorough = expected_of(reference, dtype, stored, thorough=True).tolerances
        comparisons = {
            path: replace(each, thorough_tolerance=thorough[path])
            for path, each in comparisons.items()
        }
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    wrong = [path for path, comparison in comparisons.items() if not comparison.agrees]
    overflowed = tuple(path for path in wrong if _overflow_alike(comparisons[path], expected, path))
    for path in sorted({*wrong} - {*overflowed}, key=lambda path: _priority(comparisons, path)):
        cause = likely_cause(comparisons[path], ranks, expected.precisions[path])
        faults.append(_Fault(path, cause, comparisons[path].size))

    if faults and not expected.computes and all(f.size and f.size.excess < NEAR for f in faults):
        raise CannotJudge(
            f"the {name} is near the reference, which only casts values and so shows no rounding. "
            "If those were computed beforehand, compute them inside it, in the dtype it is given."
        )
    cause = faults[0].cause if faults else None
    dtype = expected.precisions.get(faults[0].path, dtype) if faults else expected.precision
    precision = str(dtype).removeprefix("torch.")
    doubt = _doubt(leaves, comparisons, precision)
    caught = {path: each.caught for path, each in comparisons.items() if not each.is_nothing}
    agreement = Agreement(name, caught)
    assertion = Assertion(rank, name, _sizes(comparisons), bool(faults), cause)
    if not (faults or overflowed or doubt):
        loosest = max(caught.values(), default=0.0)
        assertion = assertion._replace(agreement=str(agreement), caught=loosest)
    assertion.announce()
    if faults:
        raise Divergence(_described(name, faults, precision))
    if overflowed:
        where = f" in {shortlist(overflowed)}" if any(overflowed) else ""
        raise CannotJudge(f"the {name} overflows {precision}{where}, and so does the reference")
    if doubt:
        raise CannotJudge(f"the {name} cannot be judged: {doubt}")
    return agreement


def _dtypes_of(leaves: Leaves) -> dict[str, torch.dtype]:
    tensors = {path: value for path, value in leaves.items() if isinstance(value, Tensor)}
    return {path: tensor.dtype for path, tensor in tensors.items() if tensor.is_floating_point()}


def _overflow_alike(comparison: TensorComparison, expected: Expected, path: str) -> bool:
    pair = comparison.actual, as_double(expected.rounded[path])
    return all((comparison.truth.isfinite() & ~each.isfinite()).any() for each in pair)


def _priority(comparisons: dict[str, TensorComparison], path: str) -> tuple[bool, float, str]:
    """The worst first, but a cause is better told from many elements."""
    comparison = comparisons[path]
    return comparison.actual.numel() < ENOUGH_ELEMENTS, -comparison.size.excess, path


def _mismatches(leaves: Leaves, expected: Expected) -> Iterator[_Fault]:
    """In what rounding has no part in."""
    for path in {**expected.truth, **leaves}:
        value, true = leaves.get(path), expected.truth.get(path)
        if path not in expected.truth:
            yield _Fault(path, not_in_the_reference())
        elif value is None and (true is not None or path not in leaves):
            yield _Fault(path, missing_value() if path not in leaves else value_is_none())
        elif _shape(value) != _shape(true):
            yield _Fault(path, other_kind_of_value(_shape(value), expected=_shape(true)))
        elif is_inexact(true):
            continue
        elif not any(_is_exactly(value, own) for own in (true, expected.rounded.get(path))):
            if isinstance(value, Tensor):
                yield _Fault(path, inexact_tensor())
            else:
                yield _Fault(path, inexact_value(repr(value), expected=repr(true)))


def _shape(value: object) -> tuple[int, ...] | str:
    """What is no tensor, or has no dimensions, goes by its type."""
    if isinstance(value, Tensor) and value.dim():
        return tuple(value.shape)
    return "number" if isinstance(value, Tensor | int | float) else type(value).__name__


def _is_exactly(value: object, true: object) -> bool:
    if isinstance(value, Tensor) or isinstance(true, Tensor):
        return true is not None and identical(torch.as_tensor(value), torch.as_tensor(true))
    return value == true


def _sizes(comparisons: dict[str, TensorComparison]) -> list[tuple[str, float, float]]:
    """A drift is told from several errors, so a few tensors are measured in parts."""
    parts = math.ceil(FEWEST_MEASURES / max(len(comparisons), 1))
    return [
        (f"{path}{part}".strip(), size.error, size.bound)
        for path, comparison in comparisons.items()
        for part, size in comparison.parts(parts)
    ]


def _described(name: str, faults: list[_Fault], precision: str) -> str:
    first, error = faults[0], ""
    if size := first.size:
        error = f"{error_against_bound(size.error, size.bound)} {size.of}".rstrip()
    is_nested = any(fault.path for fault in faults)
    tensors = tuple(fault.path or "the whole" for fault in faults) if is_nested else ()
    headline = f"the {name} diverges from its unsharded reference, in {precision}"
    return "\n  ".join([headline, *fault_lines(tensors, error, first.cause)])


def _doubt(leaves: Leaves, comparisons: dict[str, TensorComparison], precision: str) -> str | None:
    if all(value is None for value in leaves.values()):
        return "neither it nor the reference holds a value"
    truths = [comparison.truth for comparison in comparisons.values() if comparison.truth.numel()]
    if truths and all(truth.isnan().all() for truth in truths):
        return "the reference itself is NaN"
    hidden = tuple(path for path, each in comparisons.items() if each.hides_a_missing_result)
    if not hidden:
        return None
    where = f" in {shortlist(hidden)}" if any(hidden) else ""
    return (
        f"in {precision} the reference is so far from its own float64 result{where} that zeros "
        "would pass. Use a larger step or a higher precision. A reference that draws random "
        "numbers must draw them in one dtype, and then cast them."
    )
