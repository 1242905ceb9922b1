"""Copies that an optimizer steps in the place of the parameters, placed by their values."""

import pytest
import torch
from made_up_runs import drawn, parts, rank, recording

from harness.checkers.base import Compared, Doubt
from harness.checkers.effect import doubting_guesses
from harness.events.copy_places import CopyPlacer, Values
from harness.judge.tensors import holds

RANKS = 3
SIZES = {"a.weight": 35, "a.gain": 12, "a.bias": 7, "b.weight": 50, "b.gain": 12, "scalar": 1}


def masters_at(step):
    """The gains move too little to leave 1 in bf16."""
    masters = {}
    for seed, (name, size) in enumerate(SIZES.items()):
        start = 1.0 if "gain" in name else 0.0 if "bias" in name else drawn(size, seed=seed)
        masters[name] = start + step * 1e-4 * drawn(size, seed=seed + 10)
    return masters


def shard(flat, number):
    return torch.nn.functional.pad(flat, (0, -len(flat) % RANKS)).chunk(RANKS)[number]


def aligned(flat):
    return torch.nn.functional.pad(flat, (0, -len(flat) % 16))


LAYOUTS = {
    "whole": lambda tensors, r: tensors,
    "a shard of each": lambda tensors, r: [shard(t, r) for t in tensors],
    "flat": lambda tensors, r: [shard(torch.cat(tensors), r)],
    "flat and reversed": lambda tensors, r: [shard(torch.cat(tensors[::-1]), r)],
    "flat and aligned": lambda tensors, r: [shard(torch.cat([*map(aligned, tensors)]), r)],
    "buckets": lambda tensors, r: [shard(torch.cat(b), r) for b in (tensors[:3], tensors[3:])],
    "joined shards": lambda tensors, r: [torch.cat([shard(t, r) for t in tensors])],
    "owners": lambda tensors, r: tensors[r::RANKS],
}


def run_with(layout, dtype, stale=()):
    def copies(tensors, number):
        cut = LAYOUTS[layout](list(tensors.values()), number)
        return {f"copies1.tensor{index}": copy for index, copy in enumerate(cut)}

    steps = []
    for step in range(3):
        old, new = masters_at(step), masters_at(step + 1)
        working = {n: (masters_at(0) if n in stale else old)[n].to(dtype) for n in SIZES}
        gradients = {name: old[name] - new[name] for name in SIZES}
        steps.append(
            [
                rank(
                    copies(old, number),
                    after=copies(new, number),
                    gradients=copies(gradients, number),
                    working=working,
                    copied=parts(working),
                )
                for number in range(RANKS)
            ]
        )
    return recording(*steps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_copies_become_the_master_weights(layout, dtype):
    step = run_with(layout, dtype).steps[1]
    assert set(step.before) == set(step.groups) == set(SIZES)
    for name, old in masters_at(1).items():
        new = masters_at(2)[name]
        assert torch.equal(step.before.whole(name), old), name
        assert torch.equal(step.after.whole(name), new), name
        assert torch.equal(step.gradient_values(name), old - new), name


def test_padding_is_not_taken_for_the_zeros_of_a_parameter():
    weights = {"embedding": torch.cat([torch.zeros(4), drawn(6)]), "bias": torch.zeros(3)}
    weights |= {"last": drawn(15, seed=1)}
    placer, flat = CopyPlacer(RANKS), torch.cat([*weights.values()])
    at_one_moment = {name: Values([values]) for name, values in weights.items()}
    places = [placer.place({"copy": Values([shard(flat, r)])}, at_one_moment) for r in range(RANKS)]
    assert [[run[:3] for run in placed["copy"].runs] for placed in places] == [
        [("embedding", 0, 10)],
        [("bias", 0, 3), ("last", 0, 7)],
        [("last", 7, 8)],
    ]


def test_a_parameter_that_never_gets_its_copy_is_left_to_its_effect():
    run = run_with("flat", torch.float32, stale=["b.weight"])
    step = run.steps[0]
    assert [name for name in SIZES if step.has_unseen_gradient(name)] == ["b.weight"]
    assert step.after.equals(step.before, "b.weight")
    assert run.steps[-1].groups["b.weight"][0].is_unfinished


@pytest.mark.parametrize(("name", "is_a_guess"), [("a.gain", True), ("a.weight", False)])
def test_a_finding_about_a_guess_becomes_a_doubt(name, is_a_guess):
    run = run_with("whole", torch.bfloat16)
    failure = Compared(run.steps[0].moment, holds("gradient", name, False, "wrong"))
    (result,) = doubting_guesses([failure], [run])
    assert isinstance(result, Doubt) == is_a_guess


@pytest.mark.parametrize("is_gathered", [True, False])
def test_replicas_that_agree_again_by_the_next_step(is_gathered):
    w, new = drawn(4), [drawn(4, seed=1), drawn(4, seed=2)]
    joined = torch.cat([new[0][:2], new[1][2:]])
    first = [rank({"w": w}, gradients={"w": w - mine}, after={"w": mine}) for mine in new]
    second = [rank({"w": joined if is_gathered else mine}) for mine in new]
    step = recording(first, second).steps[0]
    assert step.has_unseen_gradient("w") == is_gathered
    assert torch.equal(step.after.whole("w"), joined if is_gathered else new[0])
