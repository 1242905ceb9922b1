"""What a step starts from: initial weights, the last step's weights, and the optimizer's state."""

import pytest
import torch
from made_up_runs import MadeUpBaseline, drawn, judged, parts, rank, recording, shard

from harness.checkers.initial_weights import InitialWeights
from harness.checkers.optimizer_state import OptimizerState
from harness.checkers.weights import Weights

A, B, C = (drawn(100, 50, seed=seed) for seed in range(3))


def two_steps(second_begins_with, **settings):
    first = rank({"w": A}, after={"w": B})
    return recording(first, rank({"w": second_begins_with}, after={"w": C}), **settings)


def test_weights_that_go_on_where_they_were():
    result = judged(Weights, two_steps(B, resume_at=2))
    assert (result.passes, result.comparisons) == (True, 1)


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        (A, "nothing was loaded"),
        (B.bfloat16().float(), "rounded to bf16"),
        (C, "not those that the last step left"),
    ],
)
def test_weights_that_a_resume_loses(weights, words):
    result = judged(Weights, two_steps(weights, resume_at=2))
    assert (result.first.quantity, result.first.step) == ("weights", 2)
    assert words in result.first.cause


def test_a_frozen_weight_that_a_resume_loses():
    steps = [rank({"w": A}, working={"w": A, "frozen": frozen}) for frozen in (B, C)]
    assert judged(Weights, recording(*steps, resume_at=2)).first.tensors == ("frozen",)


def test_a_clamp_without_a_baseline_is_listed_as_not_judged():
    result = judged(Weights, two_steps(B.clamp(-1, 1)))
    assert result.passes
    assert "clamp or projection" in result.unjudged[0]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (B.clamp(-1, 1), None),
        (B, "missing_change_between_steps"),
        (B.clamp(-2, 2), "other_change_between_steps"),
    ],
)
def test_a_change_between_steps_must_be_the_baselines(command, cause):
    clamps = [rank({"w": A}), rank({"w": B}, changed=parts({"w": B.clamp(-1, 1)}))]
    result = judged(Weights, two_steps(command), MadeUpBaseline(*clamps))
    assert result.faults == ([("weights", 2, cause)] if cause else [])
    assert not result.doubts


def resumed_with(momentum, step=3, ranks=2):
    def on_ranks(momentum, step, count):
        return [
            rank(
                {"w": shard(A, r, count)},
                state={"w": {"exp_avg": shard(momentum, r, count), "step": step}},
            )
            for r in range(count)
        ]

    return recording(on_ranks(B, 3, 2), on_ranks(momentum, step, ranks), resume_at=2)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_optimizer_state_across_a_resume_on_any_number_of_ranks(ranks):
    def faults(momentum, step=3):
        return judged(OptimizerState, resumed_with(momentum, step, ranks)).faults

    assert faults(B) == []
    assert faults(0 * B) == [("optimizer state", 2, "optimizer_state_changed")]
    assert faults(B, step=1) == [("optimizer state", 2, "other_step_count")]
    # Shards that were loaded in the wrong places have the right norm.
    assert faults(B.roll(50, 0)) == [("optimizer state", 2, "optimizer_state_changed")]


def test_a_reset_of_the_state_that_the_baseline_makes_too():
    steps = [rank({"w": A}, state={"w": {"exp_avg": momentum}}) for momentum in (B, 0 * B)]
    assert not judged(OptimizerState, recording(*steps)).passes
    assert judged(OptimizerState, recording(*steps), MadeUpBaseline(*steps)).passes
    assert not judged(OptimizerState, recording(*steps, resume_at=2), MadeUpBaseline(*steps)).passes


def starting_from(weights, redrawn, **settings):
    """The baseline's own weights are B, and with other random numbers `redrawn`."""
    first = rank({"w": A}, began={"initial_weights": parts({"w": B})})
    baseline = MadeUpBaseline(first, rerun=lambda how: [rank({"w": redrawn(how)})], **settings)
    ranks = [rank({"w": shard(weights, r)}) for r in (0, 1)]
    return judged(InitialWeights, recording(ranks), baseline)


def test_another_draw_of_the_initial_weights():
    result = starting_from(A, lambda how: C)
    assert result.passes
    assert "draws other initial weights" in result.notes[0]


@pytest.mark.parametrize(
    ("weights", "redrawn", "words"),
    [
        (A, B, "the baseline loads or sets them"),
        (2 * A, C, "a spread of 2"),
        (torch.cat([A[:50], A[:50]]), C, "same numbers as rank 0"),
    ],
)
def test_wrong_initial_weights(weights, redrawn, words):
    finding = starting_from(weights, lambda how: redrawn).first
    assert finding.quantity == "initial weights"
    assert words in finding.cause


def test_weights_that_only_forks_of_the_baseline_share_count_as_drawn():
    assert starting_from(A, lambda how: C if how.is_fresh else B, was_forked=True).passes
