"""Which samples a step has read under tensor, pipeline and context parallelism."""

import pytest
import torch
from made_up_runs import drawn, judged, rank, recording
from torch.nn.functional import pad

from harness.checkers.distinct_samples import DistinctSamples
from harness.checkers.handed_over import read_the_same_sequences
from harness.checkers.sample_order import indices_to_draw, swaps_by_step
from harness.events.records import Batch, ForwardPass
from harness.events.samples import samples_of
from harness.events.tensors import digest_of
from harness.topology import Groups

W = {"w": drawn(4)}
TOKENS = torch.randint(1, 1000, (8, 8), generator=torch.Generator().manual_seed(0))
CUTS = {
    "contiguous": ([0, 1, 2, 3], [4, 5, 6, 7]),
    "zigzag": ([0, 1, 6, 7], [2, 3, 4, 5]),
    "striped": ([0, 2, 4, 6], [1, 3, 5, 7]),
}


def given(tensor, **fields):
    return ForwardPass(digest=digest_of(tensor), samples=samples_of([("", tensor)]), **fields)


def reader(*passes, began=None, **groups):
    return rank(W, passes=passes, began=began, process={"groups": Groups(**groups)})


def step_of(*ranks):
    return recording(list(ranks)).steps[0]


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("groups", [[(), ()], [(0, 2), (1, 3)]], ids=["by hand", "declared"])
def test_parts_of_sequences_match_them_whole_and_padded_otherwise(cut, groups):
    step = step_of(
        *(
            reader(given(TOKENS[replica:4:2, columns]), context=groups[replica])
            for columns in CUTS[cut]
            for replica in range(2)
        )
    )
    assert step.match(step_of(reader(given(pad(TOKENS[:4], (0, 3), value=7))))).is_same
    assert step.match(step_of(reader(given(TOKENS[1:5])))) == (4, 4, 3)


def test_context_parallel_ranks_that_are_given_whole_sequences():
    step = step_of(*[reader(given(TOKENS), context=(0, 1))] * 2)
    assert step.samples() == [given(TOKENS).samples]


@pytest.mark.parametrize("pipeline", [(), (1, 0)], ids=["by hand", "declared"])
def test_only_the_first_chunk_of_a_pipeline_reads_samples(pipeline):
    later = given(drawn(8, 8, 4), takes_activations=True)
    step = step_of(
        reader(later, later, pipeline=pipeline), reader(given(TOKENS), later, pipeline=pipeline)
    )
    assert step.samples() == [given(TOKENS).samples]


def test_samples_that_need_a_gradient_on_all_ranks_are_samples():
    step = step_of(*(reader(given(drawn(2, 3, seed=i), takes_activations=True)) for i in range(2)))
    assert len(step.samples()) == 2


@pytest.mark.parametrize(("second_rows", "passes"), [(slice(4, 8), True), (slice(0, 4), False)])
def test_replicas_are_told_apart_by_their_first_stages(second_rows, passes):
    mask = given(torch.ones(4, 8))
    ranks = [
        reader(mask, pipeline=(2, 0)),
        reader(mask, pipeline=(3, 1)),
        reader(given(TOKENS[:4]), pipeline=(2, 0)),
        reader(given(TOKENS[second_rows]), pipeline=(3, 1)),
    ]
    assert judged(DistinctSamples, recording(ranks, ranks)).passes == passes


@pytest.mark.parametrize(("losses", "passes"), [((1.0, 2.0), True), ((1.0, 1.0), False)])
def test_ranks_that_cut_the_same_samples_inside_the_model(losses, passes):
    ranks = [reader(given(TOKENS), began={"losses": [loss]}) for loss in losses]
    assert judged(DistinctSamples, recording(ranks, ranks)).passes == passes


def test_all_ranks_that_draw_one_batch_are_given_the_commands_indices():
    ours = Batch(0, [2, 3], epoch=0)
    command = recording(
        [reader(given(TOKENS[2:4, columns], batch=ours)) for columns in CUTS["zigzag"]]
    )
    first, last = Batch(0, [0, 1], epoch=0), Batch(5, [0, 1], epoch=0)
    baseline = recording(
        [
            reader(given(TOKENS[:2], batch=first), began={"batches": [first]}),
            reader(given(drawn(2, 8), takes_activations=True), began={"batches": [last]}),
        ]
    )
    swaps = swaps_by_step(command, baseline)
    assert indices_to_draw(swaps, baseline) == {0: {0: [2, 3]}, 1: {5: [2, 3]}}


def test_a_wrong_cut_is_not_taken_for_other_samples_that_a_baseline_could_be_given():
    def cut_wrongly(tokens):
        return recording([reader(given(tokens[:, :4])), reader(given(tokens[:, 3:7]))])

    baseline = recording(reader(given(TOKENS)))
    assert read_the_same_sequences(cut_wrongly(TOKENS), baseline)
    assert not read_the_same_sequences(cut_wrongly(TOKENS + 1), baseline)
    prompted = pad(TOKENS, (3, 0), value=5)
    assert not read_the_same_sequences(cut_wrongly(prompted), recording(reader(given(prompted))))
