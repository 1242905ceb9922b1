import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.causes import free_text
from harness.judge.decide import decide
from harness.judge.loose import TOLERANCES, loose_close, loose_figures
from harness.judge.loss_scale import LossScaleRule
from harness.judge.tensors import checksum, checksums, distance, exact
from harness.judge.trace import Figure, Moment, Trace
from harness.judge.verdict import Outcome

quick = settings(max_examples=60, derandomize=True, database=None, deadline=None)
sizes = st.floats(min_value=0, max_value=1e30)


def trace_of(*steps, rank=0):
    figures = [(Moment(n, "training"), list(step)) for n, step in enumerate(steps, 1)]
    return Trace(rank, figures, required={("gradient", "w")})


def gradient(error, noise=1.0, size=1.0, tensor="w"):
    return Figure("gradient", tensor, error, noise=noise, size=size)


def test_the_bound_is_four_times_the_noise():
    assert decide([trace_of([gradient(4.0)])]).outcome is Outcome.AGREES
    assert decide([trace_of([gradient(4.01)])]).outcome is Outcome.DIVERGES


def test_noise_is_pooled_over_steps_as_a_share_of_each_steps_size():
    lucky, noisy = gradient(0.39, noise=0.0, size=0.1), gradient(0.0, noise=1.0)
    assert decide([trace_of([lucky], [noisy])]).outcome is Outcome.AGREES
    assert decide([trace_of([lucky._replace(error=0.41)], [noisy])]).outcome is Outcome.DIVERGES


def test_one_tensors_noise_does_not_excuse_another():
    verdict = decide([trace_of([gradient(0, noise=100), gradient(5, tensor="b")])])
    assert verdict.findings[0].tensors == ("b",)


def test_a_finding_names_the_first_bad_step_its_ranks_and_the_worst_tensor_first():
    good, bad = [gradient(1)], [gradient(5), gradient(9, tensor="b")]
    traces = [trace_of(good, good, bad), trace_of(good, bad, bad, rank=1)]
    (finding,) = decide(traces).findings
    assert (finding.step, finding.ranks, finding.tensors) == (2, (1,), ("b", "w"))
    assert (finding.error, finding.bound) == (9, 4)


@quick
@given(error=st.sampled_from([math.nan, math.inf]), allowance=st.floats(min_value=0), noise=sizes)
def test_a_non_finite_error_never_passes(error, allowance, noise):
    figure = Figure("gradient", "w", error, allowance, noise)
    assert decide([trace_of([figure])]).outcome is Outcome.DIVERGES


@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_a_non_finite_bound_admits_nothing(broken):
    for figure in (gradient(1.0, noise=broken), Figure("gradient", "w", 1.0, broken)):
        assert decide([trace_of([figure])]).outcome is not Outcome.AGREES


@pytest.mark.parametrize(
    "traces", [[], [Trace(0)], [trace_of()], [trace_of([gradient(0, tensor="other")])]]
)
def test_what_was_never_compared_is_not_agreement(traces):
    assert decide(traces).outcome is Outcome.CANNOT_JUDGE


def test_a_failed_premise_leaves_nothing_to_judge_by():
    trace = trace_of([gradient(0)])
    trace.premises.append(
        (Moment(1, "training"), [Figure("DDP", "w", 1.0, cause=free_text("DDP is off"))])
    )
    verdict = decide([trace])
    assert verdict.outcome is Outcome.CANNOT_JUDGE
    assert verdict.doubts[0].startswith("DDP is off")


def test_checksums_taken_together_are_those_taken_alone():
    draw = torch.Generator().manual_seed(0)
    tensors = {
        "scalar": torch.tensor(-0.0),
        "empty": torch.ones(0, 3),
        "transposed": torch.randn(3, 5, generator=draw).bfloat16().T,
        "broken": torch.tensor([math.nan, 1.0]).half(),
        "large": torch.randn(5000, generator=draw),
    }
    assert checksums(tensors) == {name: checksum(tensor) for name, tensor in tensors.items()}


def test_the_loose_comparison_is_shown_and_does_not_decide():
    trace = trace_of([gradient(0)])
    trace.loose.append((Moment(1, "training"), [Figure("masters", "w", 2.0, 1.0)]))
    verdict = decide([trace])
    assert (verdict.outcome, verdict.loose_close) == (Outcome.AGREES, False)


@quick
@given(
    shape=st.lists(st.integers(1, 3), max_size=3),
    damage=st.sampled_from(["nan", "empty", "missing", "misshapen"]),
)
def test_a_damaged_tensor_passes_no_comparison(shape, damage):
    good = torch.ones(shape)
    bad = {"nan": good * math.nan, "empty": torch.ones(0), "misshapen": good[None]}.get(damage)
    actual = {} if bad is None else {"w": bad}
    for figure in (
        *exact("gradient", actual, {"w": good}),
        *loose_figures("gradient", actual, {"w": good}, torch.bfloat16),
        gradient(distance(bad, good), noise=1e9),
    ):
        assert decide([trace_of([figure])]).outcome is Outcome.DIVERGES


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("share", "close"), [(0.5, True), (2.0, False)])
def test_loose_figures_decide_as_loose_close_does(dtype, share, close):
    expected = torch.tensor([0.0, 1.0])
    actual = expected + torch.tensor([share * TOLERANCES[dtype][1], 0.0])
    (figure,) = loose_figures("masters", {"w": actual}, {"w": expected}, dtype)
    assert (figure.error <= figure.allowance) is close
    if close:
        loose_close(actual, expected, dtype)
    else:
        with pytest.raises(AssertionError):
            loose_close(actual, expected, dtype)


@pytest.mark.parametrize(
    ("overflows", "scales", "right"),
    [
        ("..x..", [8, 8, 16, 8, 8, 16], True),
        (".....", [8, 8, 8, 16, 16, 32], True),
        ("x", [8, 8], False),
        ("x", [8, 2], False),
        (".", [8, 16], False),
        ("...", [8, 8, 8, 8], False),
        (".x.", [8, 8, 4, 8], False),
    ],
)
def test_the_loss_scale_backs_off_and_grows_as_configured(overflows, scales, right):
    rule = LossScaleRule(growth_interval=2)
    steps = zip(scales, scales[1:], overflows, strict=False)
    errors = [rule.figure(before, after, mark == "x").error for before, after, mark in steps]
    assert (not any(errors)) is right
