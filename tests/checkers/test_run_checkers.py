"""The order of the samples, what a verdict covers, and how checkers are run."""

import re
import sys
import types
from pathlib import Path

import pytest
from made_up_runs import MadeUpBaseline, drawn, forward, judged, parts, rank, recording

from harness.checkers.asked_engines import AskedEngines
from harness.checkers.base import Checker, Compared, Context, Need, Required
from harness.checkers.coverage import Coverage
from harness.checkers.feeding import run_checkers, verdict_of
from harness.checkers.registry import CHECKERS
from harness.checkers.sample_order import SampleOrder
from harness.events import log
from harness.events.records import Batch, Noticed
from harness.events.steps import Ended, Step
from harness.judge.tensors import holds
from harness.judge.verdict import Outcome
from harness.scripts.judging import results_of
from harness.topology import Groups

W = {"w": drawn(4)}


def reading(*epochs):
    """Each epoch is a list of steps, and each step a list of indices."""
    steps = [(epoch, indices) for epoch, batches in enumerate(epochs) for indices in batches]
    batches = [
        Batch(number, indices, epoch, never_repeats=True, sampler_epoch=0)
        for number, (epoch, indices) in enumerate(steps)
    ]
    return [rank(W, passes=[forward(*batch.indices, batch=batch)]) for batch in batches]


SHUFFLED = reading([[0, 1], [2, 3]], [[3, 0], [1, 2]])


@pytest.mark.parametrize(
    ("epochs", "fault"),
    [
        (([[2, 0], [1, 3]], [[0, 1], [2, 3]]), None),
        (([[2, 0], [1, 2]], [[0, 1], [2, 3]]), ("samples", 2, "samples_read_twice")),
        (([[2, 0], [1, 3]], [[2, 0], [1, 3]]), ("samples", 3, "step_read_again")),
    ],
)
def test_an_order_that_was_handed_to_the_baseline(epochs, fault):
    steps = reading(*epochs)
    result = judged(SampleOrder, recording(*steps), MadeUpBaseline(*steps, unordered=SHUFFLED))
    assert result.faults == ([fault] if fault else [])


@pytest.mark.parametrize(("steps", "cause"), [(2, "ends_early"), (4, "ends_late")])
def test_a_command_that_takes_other_steps_than_the_baseline(steps, cause):
    run, baseline = recording(*SHUFFLED[:steps]), MadeUpBaseline(*SHUFFLED[:3])
    assert judged(SampleOrder, run, baseline, steps_asked_for=10).faults[0][2] == cause


@pytest.mark.parametrize(("engines", "passes"), [(("FSDP2",), True), (("DDP",), False)])
def test_an_engine_that_was_asked_for(engines, passes):
    process = {"engines": engines, "asked_engines": {"FSDP2": "`--fsdp2`"}}
    assert judged(AskedEngines, recording(rank(W, process=process))).passes == passes


@pytest.mark.parametrize(("groups", "passes"), [(Groups(tensor=(0, 1)), True), (Groups(), False)])
def test_hand_written_tensor_parallelism_is_what_a_config_asks_for(groups, passes):
    process = {"groups": groups, "asked_engines": {"tensor parallelism": "`tp_size: 2`"}}
    assert judged(AskedEngines, recording([rank(W, process=process)] * 2)).passes == passes


def test_what_a_verdict_does_not_cover():
    assert not judged(Coverage, recording(*SHUFFLED), more_events=[Ended()]).unjudged
    events = [Noticed(0, "evaluation"), Ended(was_stopped=True, saved_files=("last.pt",))]
    assert judged(Coverage, recording(SHUFFLED[0]), more_events=events).unjudged == (
        "what follows step 1, where the command was ended",
        "saved files (last.pt)",
        "evaluation",
        "an epoch's end, which was never reached",
    )


def test_a_training_that_was_never_reached():
    ended = Ended(was_stopped=True, unreached="resume.py", unreached_trains=True)
    (doubt,) = judged(Coverage, recording(rank(W)), more_events=[ended]).doubts
    assert "resume.py was never reached" in doubt


class Novel(Checker):
    subject = "something new"
    events = (Step,)
    is_right = True

    def feed(self, step):
        yield Required("novelty", ["w"])
        yield Compared(step.moment, holds("novelty", "w", self.is_right, "it is old"))


class Broken(Checker):
    subject = "the broken thing"
    events = (Step,)

    def feed(self, step):
        raise KeyError("w")


def verdict_with(*checkers):
    run = recording(rank(W), rank(W))
    return verdict_of(run_checkers(checkers, run.events(), Context(run)))


def test_a_checker_that_fails_prevents_agreement_and_stops_no_other():
    assert verdict_with(Novel).outcome is Outcome.AGREES
    verdict = verdict_with(Broken, Novel)
    assert (verdict.outcome, verdict.comparisons) == (Outcome.CANNOT_JUDGE, 2)
    assert verdict.doubts[0].startswith("shardcheck failed on the broken thing")
    wrong = type("Wrong", (Novel,), {"is_right": False})
    assert verdict_with(Broken, wrong).findings[0].quantity == "novelty"


def test_a_checker_whose_need_is_not_met_is_left_out_and_named():
    assert verdict_with(Novel, type("Needy", (Broken,), {"needs": (Need.BASELINE,)})).doubts == ()
    run = recording(rank(W))
    (first, *_) = verdict_of(results_of([*run.events(), Ended()], Context(run))).unjudged
    assert first.startswith("the gradient itself, the initial weights, the order of the samples")


@pytest.mark.parametrize("checker", CHECKERS)
def test_no_checker_changes_an_event(checker):
    def step(number):
        weights = {"w": drawn(4, seed=number)}
        began = {"initial_weights": parts(weights)}
        return rank(weights, gradients=weights, passes=[forward(number)], began=began)

    run, baseline = (
        recording([step(0), step(1)], [step(2), step(3)]),
        MadeUpBaseline(step(4), step(5)),
    )

    def encoded():
        steps = (*run.steps, *baseline.run.steps)
        return log.encode([(s.number, s.began, s.stepped, s.averaged) for s in steps])

    before = encoded()
    judged(checker, run, baseline, more_events=[Ended()])
    assert encoded() == before


def test_steps_that_a_resume_takes_again_count_once():
    steps = [rank({"w": drawn(4, seed=n)}, passes=[forward(n)]) for n in (1, 2, 3, 2, 3)]
    run = recording(*steps, resume_at=4)
    assert ([step.number for step in run.steps], run.abandoned) == ([1, 2, 3], 2)
    assert run.steps[1].resumes


def test_the_contributors_page_has_a_checker_that_passes_its_test(monkeypatch):
    text = (Path(__file__).parents[2] / "docs" / "contributing.md").read_text(encoding="utf-8")
    source, test = re.findall(r"```py\n(# \S*finite_weights.py.*?)```", text, re.DOTALL)
    module, names = types.ModuleType("harness.checkers.finite_weights"), {}
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(test, names)
    names["test_an_inf_in_the_new_weights"]()


def test_a_resume_with_another_padding_of_the_vocabulary_is_not_judged():
    launches = [rank({"w": drawn(n, 2)}, process={"vocabularies": (n,)}) for n in (4, 6)]
    run = recording(*launches, resume_at=2)
    assert len(run.steps) == 1
    assert "padded otherwise" in run.doubt
