"""An error inside its bound still diverges if it points one way, and rounding does not."""

import pytest
import torch

from harness.judge.decide import decide
from harness.judge.tensors import Gap
from harness.judge.trace import Bias, Figure, Moment, Trace
from harness.judge.verdict import Outcome

EPS = 2**-7


def verdict_on(fault, noise=0.03, steps=5, seed=0, tensors=6):
    """Each tensor is rounded by `noise`, so its bound is four times that."""
    draw = torch.Generator().manual_seed(seed)
    trace = Trace(0, required={("gradient", "w0")})
    for step in range(1, steps + 1):
        figures = []
        for index in range(tensors):
            truth, ours, theirs = torch.randn(3, 2048, generator=draw)
            gap = Gap.of(fault(index, step, truth + noise * ours), truth)
            rounding = Gap.of(truth + noise * theirs, truth)
            figures.append(
                Figure(
                    "gradient",
                    f"w{index}",
                    error=gap.distance(),
                    noise=rounding.distance(),
                    fit=gap.fit(),
                    bias=Bias(gap.drift(), rounding.drift(), 0.75 * EPS, EPS),
                )
            )
        trace.figures.append((Moment(step, "training"), figures))
    return decide([trace])


@pytest.mark.parametrize(
    ("fault", "tensors", "cause"),
    [
        (lambda index, step, g: 1.01 * g, {f"w{index}" for index in range(6)}, "1.010 times"),
        (lambda index, step, g: g * (0.9 if index == 2 else 1), {"w2"}, "0.90 times"),
        (lambda index, step, g: g - (0.09 if index == 4 else 0), {"w4"}, "lie below"),
    ],
)
def test_a_bias(fault, tensors, cause):
    (finding,) = verdict_on(fault).findings
    assert set(finding.tensors) == tensors
    assert cause in finding.cause


@pytest.mark.parametrize("seed", range(20))
def test_a_common_factor_that_changes_its_sign_is_rounding(seed):
    verdict = verdict_on(lambda index, step, g: g * (1 + 0.03 * (-1) ** step), steps=3, seed=seed)
    assert verdict.outcome is Outcome.AGREES


def test_the_factor_that_an_agreement_names_is_caught_and_half_of_it_is_not():
    verdict = verdict_on(lambda index, step, g: g)
    assert "any error above 13% of the gradient's norm" in verdict.caught
    share = float(verdict.caught.partition("a factor that is ")[2].partition("%")[0]) / 100
    assert verdict_on(lambda index, step, g: g * (1 + 1.1 * share)).findings
    assert not verdict_on(lambda index, step, g: g * (1 + share / 2)).findings
