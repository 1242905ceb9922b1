"""A hand-over of samples blames no correct command, and hides no fault in their order."""

import pytest
from made_up_runs import MadeUpBaseline, drawn, forward, judged, rank, recording

from harness.checkers.gradient import Gradients
from harness.checkers.sample_order import SampleOrder
from harness.events.records import HandedOver

W = {"w": drawn(40)}


def reading(*rows, gradient=None, loss=1.0, given=None):
    began = {"losses": [loss], "handed_over": given}
    gradients = {"w": drawn(40, seed=1) if gradient is None else gradient}
    return rank(W, gradients=gradients, passes=[forward(*rows)], began=began)


def compared(command, leak=0.0, kind="tensor", leak_with_tensors=None, **report):
    """`leak` is how far the baseline's gradient depends on the samples that it read by itself."""
    given = HandedOver(frozenset({kind}), **report)
    steps = [reading(step, given=given) for step in range(3)]

    def rerun(how):
        if how.repeats_step is None:
            return steps
        size = leak_with_tensors if how.repeats_tensors else leak
        moved = (drawn(40, seed=1) * (1 + size * step) for step in range(3))
        return [reading(how.repeats_step - 1, gradient=gradient) for gradient in moved]

    unordered = [reading(50 + step) for step in range(3)]
    run = recording(*(reading(step, **command) for step in range(3)))
    return judged(Gradients, run, MadeUpBaseline(*steps, rerun=rerun, unordered=unordered))


OTHER = {"gradient": drawn(40, seed=2)}


@pytest.mark.parametrize(
    ("command", "baseline", "doubt"),
    [
        (OTHER, {}, None),
        (OTHER, {"missed": "the labels"}, "could not be given the labels"),
        (OTHER, {"leak": 0.1}, "something of its own samples"),
        ({"gradient": 1.1 * drawn(40, seed=1)}, {"leak": 0.1}, "something of its own samples"),
        ({"gradient": 2 * drawn(40, seed=1)}, {"missed": "a mask"}, None),
        (OTHER, {"kind": "early noise", "leak": 1, "leak_with_tensors": 0}, None),
        (OTHER, {"kind": "early noise", "leak": 1, "leak_with_tensors": 1}, "its own samples"),
        (OTHER, {"is_guessed": True}, None),
        (OTHER | {"loss": 1.01}, {"is_guessed": True}, "was guessed"),
    ],
)
def test_a_wrong_gradient_is_blamed_only_after_a_whole_hand_over(command, baseline, doubt):
    result = compared(command, **baseline)
    if doubt is None:
        assert result.faults[0][:2] == ("gradient", 1)
    else:
        assert not result.faults
        assert doubt in result.doubts[0]


def two_ranks(*starts):
    return [[reading(*range(start, start + 4)) for start in step] for step in starts]


@pytest.mark.parametrize(
    ("starts", "resume_at", "fault"),
    [
        ([(0, 40), (4, 44), (8, 48), (12, 52)], 3, None),
        ([(0, 40), (4, 44), (8, 3), (12, 52)], None, None),
        ([(0, 40), (4, 44), (0, 40), (4, 44)], 3, ("samples", 3, "step_read_again")),
        ([(0, 40), (4, 44), (0, 40), (4, 44)], None, ("samples", 3, "step_read_again")),
        ([(0, 4), (4, 8), (8, 12), (12, 16)], None, ("samples", 2, "samples_read_twice")),
    ],
)
def test_samples_that_only_the_command_reads_again(starts, resume_at, fault):
    steps = two_ranks(*starts)
    unordered = [reading(*range(8 * step, 8 * step + 8)) for step in range(4)]
    run = recording(*steps, resume_at=resume_at)
    result = judged(SampleOrder, run, MadeUpBaseline(*steps, unordered=unordered))
    assert result.faults == ([fault] if fault else [])
    # A data set that is so small makes the baseline repeat itself too.
    assert judged(SampleOrder, run, MadeUpBaseline(*steps, unordered=unordered[:2] * 2)).passes
