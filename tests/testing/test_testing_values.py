import math
import random
import re

import numpy
import pytest
import torch

import harness
from harness.ranks import run_on_ranks

ONES = torch.ones(2)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"w": ONES}, {"w": ONES * 2}, "state_dict['w']"),
        ({"w": ONES}, {"v": ONES}, "first ['w'], the second ['v']"),
        ({"w": [ONES, ONES]}, {"w": [ONES]}, "lengths 2 and 1"),
        ({"w": ({"lr": 1},)}, {"w": ({"lr": 2},)}, "['w'][0]['lr']: 1 != 2"),
        ({"w": ONES}, {"w": 1}, "Tensor"),
        ({"w": ONES}, {"w": ONES.half()}, "dtype"),
    ],
)
@pytest.mark.parametrize("name", ["check_state_dict_equal", "check_state_dict_equal_pytree"])
def test_state_dicts_that_differ(name, first, second, message):
    with pytest.raises(AssertionError, match=re.escape(message)):
        getattr(harness, name)(first, second)
    with pytest.raises(AssertionError):
        getattr(harness, name)(second, first)


def test_ignore_dtype_reaches_every_depth():
    first, second = {"state": {0: [ONES]}}, {"state": {0: [ONES.half()]}}
    harness.check_state_dict_equal(first, second, ignore_dtype=True)
    with pytest.raises(AssertionError):
        harness.check_state_dict_equal(first, second)


def test_model_outputs_differ_only_outside_the_ignored_keys():
    first, second = {"logits": ONES, "cache": ONES}, {"logits": ONES + 1e-6, "cache": None}
    harness.assert_hf_output_close(first, second, ignore_keys=["cache"])
    with pytest.raises(AssertionError, match=r"gpt\['cache'\]"):
        harness.assert_hf_output_close(first, second, track_name="gpt")


@pytest.mark.parametrize(
    ("a", "b", "equal"),
    [
        (ONES, ONES.clone(), True),
        (ONES, 1, True),
        (torch.tensor([0.1], dtype=torch.float64), 0.1, True),
        (ONES, torch.tensor([1.0, 2.0]), False),
        (ONES, torch.ones(2, 2), False),
        (torch.ones(0), 1, False),
    ],
)
def test_equality(a, b, equal):
    holds, fails = harness.assert_equal, harness.assert_not_equal
    if not equal:
        holds, fails = fails, holds
    holds(a, b)
    with pytest.raises(AssertionError):
        fails(a, b)


def compare_in_group(dist_env):
    complaints = []
    for tensor in (ONES, ONES * dist_env.rank, torch.ones(dist_env.rank + 1)):
        try:
            harness.assert_equal_in_group(tensor.to(dist_env.device))
        except AssertionError as error:
            complaints.append(str(error))
    return complaints


def test_every_rank_learns_of_a_difference_in_the_group():
    expected = [
        "ranks 0 and 1 differ: 2 of 2 elements",
        "ranks 0 and 1 differ: torch.float32[1] and torch.float32[2]",
    ]
    assert run_on_ranks(compare_in_group, world_size=2) == [expected, expected]


@pytest.mark.parametrize(
    ("values", "expected"),
    [([6e4, 6e4], False), ([], False), ([1, math.nan], True), ([math.inf, -math.inf], True)],
)
def test_has_inf_or_nan(values, expected):
    assert harness.has_inf_or_nan(torch.tensor(values, dtype=torch.float16)) is expected


def test_seed_all_covers_every_generator():
    def draw(seed):
        harness.seed_all(seed)
        return {random.random(), numpy.random.rand(), torch.rand(1).item()}

    assert draw(1) == draw(1)
    assert not draw(1) & draw(2)


def test_dummy_dataloader_starts_over_each_epoch():
    loader = harness.DummyDataloader(iter(range(9)).__next__, length=2)
    assert (len(loader), list(loader), list(loader)) == (2, [0, 1], [2, 3])
