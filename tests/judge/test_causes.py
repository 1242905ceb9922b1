"""Causes as data: how they are made, and that they keep their words in any process."""

import pickle
import subprocess
import sys

import pytest
import torch

from harness.causes import Cause, cause, free_text
from harness.causes.gradients import constant_factor, shard_boundary
from harness.causes.updates import overflow_not_skipped, planted_value
from harness.judge.tensors import exact, holds
from harness.ranks import plain_data

NESTED = overflow_not_skipped(planted_value(float("inf"), "fc.weight", rank=1, micro_batch=2))
NESTED_WORDS = "the step was not skipped, with inf in fc.weight, rank 1, micro-batch 2"


def test_a_cause_is_the_same_however_its_details_are_passed():
    by_position = shard_boundary("w", 8, (7,))
    assert by_position == shard_boundary(positions=(7,), elements=8, tensor="w", last=None)
    assert by_position.is_a(shard_boundary)
    assert not by_position.is_a(constant_factor)


@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((1, 2), {}), ((1,), {"factor": 1}), ((), {"ratio": 1})]
)
def test_wrong_details_are_refused_at_once(args, kwargs):
    with pytest.raises(TypeError, match="constant_factor takes"):
        constant_factor(*args, **kwargs)


def test_two_kinds_cannot_share_a_name():
    def constant_factor():
        return "again"

    with pytest.raises(ValueError, match="two causes named constant_factor"):
        cause(constant_factor)


def test_a_cause_survives_the_way_between_nodes():
    assert plain_data.loads(plain_data.dumps(NESTED)) == NESTED


def test_a_process_that_never_imported_a_kind_can_word_it():
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    printed = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(NESTED))
    assert printed.decode().strip() == NESTED_WORDS


def test_a_kind_that_only_a_rank_has_declared_is_worded_by_its_name():
    assert str(Cause("lost_on_the_way", (("rank", 1),))) == "lost on the way, rank 1"


def test_a_users_check_may_give_plain_text():
    assert holds("zero loss", "", False, "it broke").cause == free_text("it broke")
    assert holds("zero loss", "", False, "").cause is None
    (figure,) = exact("weights", {}, {"w": torch.ones(1)}, "they moved")
    assert str(figure.cause) == "they moved"
