"""Ranks that split the weights are tensor-parallel or not, by what they read."""

import pytest
from made_up_runs import drawn, forward, rank, recording

from harness.topology import Groups


def data_ranks(*ranks):
    """Each rank is given as its groups, those of them that are undecided, and its sample."""
    events = [
        rank({"w": drawn(2)}, passes=[forward(row)], process={"groups": groups, "undecided": both})
        for groups, both, row in ranks
    ]
    return recording(events).steps[0].data_ranks


@pytest.mark.parametrize("groups", [Groups(tensor=(0, 1)), Groups(expert=(0, 1))])
def test_undecided_ranks_go_by_their_samples(groups):
    assert data_ranks((groups, (0, 1), 5), (groups, (0, 1), 5)) == [0]
    assert data_ranks((groups, (0, 1), 5), (groups, (0, 1), 6)) == [0, 1]


def test_decided_ranks_do_not_so_that_their_wrong_samples_are_found():
    tensor, expert = Groups(tensor=(0, 1)), Groups(expert=(0, 1))
    assert data_ranks((tensor, (), 5), (tensor, (), 6)) == [0]
    assert data_ranks((expert, (), 5), (expert, (), 5)) == [0, 1]


def test_the_activations_of_a_later_stage_decide_nothing():
    assert data_ranks(
        (Groups(expert=(0, 1), pipeline=(0, 2)), (0, 1), 5),
        (Groups(expert=(0, 1), pipeline=(1, 3)), (0, 1), 5),
        (Groups(expert=(2, 3), pipeline=(0, 2)), (2, 3), 7),
        (Groups(expert=(2, 3), pipeline=(1, 3)), (2, 3), 8),
    ) == [0]
