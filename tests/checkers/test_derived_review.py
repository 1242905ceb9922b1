"""Beside a derived baseline, a fault is told from what plain data parallelism does too."""

from types import SimpleNamespace

import pytest
from made_up_runs import MadeUpBaseline, drawn, forward, rank, recording

from harness.checkers.base import Compared, Context
from harness.checkers.feeding import run_checkers, verdict_of
from harness.checkers.gradient import Gradients
from harness.checkers.hyperparameters import Hyperparameters
from harness.events.records import Batch
from harness.judge.trace import Figure
from harness.judge.verdict import CannotJudge
from harness.scripts.deriving.epochs import missing_set_epoch, with_any_remainder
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


def reviewed(commands, wholes, has_shares=True, has_a_batch_flag=True, **fields):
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
    smaller = [one_rank(share(s, 0), rows(s, 0)) for s in STEPS] if has_a_batch_flag else whole
    search = SimpleNamespace(
        sizes=sizes_of(run.steps[0]),
        one_share=lambda samples: Found("smaller", MadeUpBaseline(*smaller, rerun=rerun)),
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


def test_a_sum_over_a_fixed_batch_may_be_divided_by_it_twice():
    answer = reviewed(mean, lambda s: 2 * mean(s), has_a_batch_flag=False)
    assert answer == ("cannot judge", False)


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


def twice_as_fast(line="", **settings):
    def step(rate):
        return rank(WEIGHTS, settings={"lr": rate, **settings})

    run = recording(*([step(rate)] * 2 for rate in (0.0, 0.2, 0.4)))
    baseline = MadeUpBaseline(*map(step, (0.0, 0.1, 0.2)))
    rates = Rates(run, baseline.run, line=line)
    results = rates.reviewed(run_checkers([Hyperparameters], run.events(), Context(run, baseline)))
    return rates, run, verdict_of(results, ranks=2)


def test_a_schedules_length_may_come_from_a_batch_size_that_was_enlarged():
    _, _, verdict = twice_as_fast("SHARDCHECK_BATCH_TIMES=2 python train.py", initial_lr=1.0)
    assert not verdict.findings
    assert "worked out from the batch size" in verdict.doubts[0]


def test_a_warm_up_by_hand_may_be_scaled_by_the_ranks_and_then_has_another_effect():
    rates, run, verdict = twice_as_fast()
    assert not verdict.findings
    first, second, _ = (Compared(step.moment, Figure("update", "w", 1.0)) for step in run.steps)
    kept, doubt = rates.with_any_effect([first, second])
    assert kept is first
    assert "another learning rate" in doubt.text


def reading(*steps, sets_the_epoch=True, epoch_size=9):
    """Each step is a list of batches, each with its places in the endless order of the samples."""

    def one_pass(places):
        epoch = places[0] // epoch_size
        batch = Batch(
            number=places[0],
            indices=[(2 - place) % epoch_size for place in places],
            epoch=epoch,
            ends_epoch=places[-1] % epoch_size == epoch_size - 1,
            never_repeats=True,
            sampler_epoch=epoch if sets_the_epoch else 0,
        )
        return forward(*places, batch=batch)

    return recording(*(rank(WEIGHTS, passes=map(one_pass, step)) for step in steps))


@pytest.mark.parametrize(
    ("later", "epoch_size", "is_a_fault"),
    [
        ([[[4, 5], [6, 7]], [[8], [9, 10]]], 9, False),
        ([[[4, 5], [6, 7]], [[8], [9, 10], [11, 12]]], 9, True),
        ([[[4], [5, 6]], [[7, 8], [9]]], 5, True),
    ],
    ids=["it joins the next epoch", "it leaks into a whole step", "samples are left out"],
)
def test_an_epochs_remainder(later, epoch_size, is_a_fault):
    run = reading([[0, 1], [2, 3]], *later, epoch_size=epoch_size)
    one_process = reading([[0, 1, 2, 3]], [[4, 5, 6, 7]], [[8]])
    finding = Compared(run.steps[2].moment, Figure("samples", "", 1.0))
    verdict = verdict_of(list(with_any_remainder([finding], run, one_process)))
    assert bool(verdict.findings) == is_a_fault
    assert any("at step 3" in line for line in verdict.unjudged) != is_a_fault


@pytest.mark.parametrize(("again", "is_a_fault"), [([0, 1, 2, 3], False), ([4, 5, 6, 7], True)])
def test_a_hand_written_loader_may_start_again_earlier_on_more_ranks(again, is_a_fault):
    def ending_with(last):
        steps = ([0, 1, 2, 3], [4, 5, 6, 7], last)
        passes = ([forward(*rows[:2]), forward(*rows[2:])] for rows in steps)
        return recording(*(rank(WEIGHTS, passes=of_a_step) for of_a_step in passes))

    run, one_process = ending_with(again), ending_with([8, 9, 0, 1])
    finding = Compared(run.steps[2].moment, Figure("samples", "", 1.0))
    assert (finding in with_any_remainder([finding], run, one_process)) == is_a_fault


@pytest.mark.parametrize("sets_the_epoch", [False, True])
def test_a_missing_set_epoch_needs_no_baseline_to_show_it(sets_the_epoch):
    run = reading([[0, 1]], [[2, 3]], [[4, 5]], sets_the_epoch=sets_the_epoch, epoch_size=4)
    steps = [result.moment.step for result in missing_set_epoch(run)]
    assert steps == ([] if sets_the_epoch else [3])
