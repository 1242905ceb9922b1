"""Beside a derived baseline, a fault is told from what plain data parallelism does too."""

from types import SimpleNamespace

import pytest
from made_up_runs import MadeUpBaseline, drawn, forward, rank, recording

from harness.checkers.base import Context
from harness.checkers.feeding import run_checkers, verdict_of
from harness.checkers.gradient import Gradients
from harness.checkers.hyperparameters import Hyperparameters
from harness.judge.verdict import CannotJudge
from harness.scripts.deriving.intended import Rates
from harness.scripts.deriving.one_process import Found, sizes_of
from harness.scripts.deriving.review import GradientReview

WEIGHTS = {"w": drawn(64)}
STEPS = range(3)


def rows(step, *ranks):
    return [4 * step + 2 * index + row for index in ranks for row in (0, 1)]


def share(step, index):
    return drawn(64, seed=10 * step + index)


def mean(step):
    return (share(step, 0) + share(step, 1)) / 2


def coupled(step):
    return mean(step) + 0.3 * drawn(64, seed=100 + step)


def one_rank(gradient, samples, **fields):
    return rank(WEIGHTS, gradients={"w": gradient}, passes=[forward(*samples, **fields)])


def reviewed(commands, wholes, has_shares=True, **fields):
    """The plain data parallelism repeats the command, and so has all its faults."""
    steps = [[one_rank(commands(s), rows(s, r), **fields) for r in (0, 1)] for s in STEPS]
    whole = [one_rank(wholes(s), rows(s, 0, 1), **fields) for s in STEPS]

    def rerun(how):
        if how.samples_of is None:
            return whole
        if not has_shares:
            raise CannotJudge("the baseline could not be given the samples")
        return [one_rank(share(s, how.samples_of), rows(s, how.samples_of)) for s in STEPS]

    def judge_beside(baseline):
        return run_checkers([Gradients], run.events(), Context(run, baseline))

    run, one_process = recording(*steps), MadeUpBaseline(*whole, rerun=rerun)
    one_process.command = run
    search = SimpleNamespace(
        sizes=sizes_of(run.steps[0]),
        one_share=lambda samples: None,
        plain_data_parallelism=lambda: Found("plain", MadeUpBaseline(*steps)),
    )
    review = GradientReview(search, one_process, judge_beside)
    verdict = verdict_of(review.reviewed(judge_beside(one_process)), ranks=2)
    return verdict.outcome.value, review.plain is not None


@pytest.mark.parametrize(
    ("commands", "wholes", "outcome", "uses_plain"),
    [
        pytest.param(mean, mean, "agrees", False, id="independent samples"),
        pytest.param(mean, coupled, "agrees", True, id="coupled samples"),
        pytest.param(coupled, coupled, "agrees", False, id="gathered from all ranks"),
        pytest.param(mean, lambda s: 2 * mean(s), "agrees", True, id="a sum"),
        pytest.param(lambda s: mean(s) / 2, mean, "diverges", False, id="divided twice"),
        pytest.param(coupled, mean, "diverges", False, id="a fault that is no multiple"),
        pytest.param(lambda s: 2 * mean(s), coupled, "diverges", False, id="coupled, and doubled"),
        pytest.param(lambda s: coupled(s) / 2, coupled, "diverges", False, id="a lossy gather"),
        pytest.param(
            mean, lambda s: 0.7 * share(s, 0) + 0.3 * share(s, 1), "diverges", False, id="uneven"
        ),
        pytest.param(
            lambda s: mean(s) + 0.1 * drawn(64, seed=200 + s),
            coupled,
            "cannot judge",
            True,
            id="coupled, with a fault that plain data parallelism repeats",
        ),
    ],
)
def test_by_the_shares(commands, wholes, outcome, uses_plain):
    assert reviewed(commands, wholes) == (outcome, uses_plain)


@pytest.mark.parametrize(("factor", "outcome"), [(1, "agrees"), (2, "cannot judge")])
def test_batch_norm_without_shares_is_held_to_the_size(factor, outcome):
    answer = reviewed(lambda s: factor * mean(s), coupled, has_shares=False, batch_norm="local")
    assert answer == (outcome, True)


def test_a_difference_that_cannot_be_explained_does_not_agree():
    assert reviewed(mean, coupled, has_shares=False) == ("cannot judge", True)


@pytest.mark.parametrize(
    ("rates", "peak", "is_a_fault"),
    [([0.0, 0.2, 0.4], 2.0, False), ([0.0, 0.2, 0.4], 1.0, True), ([0.0, 0.15, 0.3], 1.0, False)],
    ids=["scaled by the ranks", "stepped for each rank", "a shorter warm-up"],
)
def test_a_rate_that_follows_the_ranks(rates, peak, is_a_fault):
    def step(rate, peak):
        return rank(WEIGHTS, settings={"lr": rate, "initial_lr": peak})

    run = recording(*([step(rate, peak)] * 2 for rate in rates))
    baseline = MadeUpBaseline(*(step(rate, 1.0) for rate in (0.0, 0.1, 0.2)))
    results = run_checkers([Hyperparameters], run.events(), Context(run, baseline))
    assert verdict_of(results, ranks=2).findings
    verdict = verdict_of(Rates(run, baseline.run).reviewed(results), ranks=2)
    assert bool(verdict.findings) == is_a_fault
    assert any("the learning rate" in line for line in verdict.unjudged) != is_a_fault
