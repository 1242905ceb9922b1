"""Small trainings, whose optimizer reduces the ranks' gradients itself, made up step by step."""

import pytest
import torch
from made_up_runs import MadeUpBaseline, drawn, forward, judged, rank, recording

from harness.checkers.gradient import Gradients
from harness.checkers.replicas import Replicas
from harness.checkers.whole_update import WholeUpdates
from harness.events.records import Optimizer

OWN = Optimizer(number=0, name="Own", communicates=True)
SHAPES = {"first": (24, 12), "bias": (24,), "second": (24, 24), "gain": (1,), "last": (4, 24)}
STEPS, SAMPLES, RATE = 3, 24, 2.0**-6


def gradients_at(weights, rows, seed):
    leaves = {name: values.clone().requires_grad_() for name, values in weights.items()}
    inputs = drawn(STEPS * SAMPLES, 12, seed=seed)[rows].to(leaves["first"].dtype)
    hidden = (inputs @ leaves["first"].T + leaves["bias"]).tanh()
    outputs = (leaves["gain"] * (hidden @ leaves["second"].T).tanh()) @ leaves["last"].T
    (outputs.float() - inputs[:, :4].float().sin()).square().mean().backward()
    return {name: leaf.grad for name, leaf in leaves.items()}


def move_by(rule, gradient, state):
    if rule == "sgd":
        state["momentum"] = 0.9 * state.get("momentum", 0) + gradient
        return state["momentum"]
    state["exp_avg"] = 0.9 * state.get("exp_avg", 0) + 0.1 * gradient
    if rule == "muon" and gradient.ndim == 2:
        matrix = (state["exp_avg"] / state["exp_avg"].norm()).bfloat16()
        for _ in range(12):
            matrix = 1.5 * matrix - 0.5 * matrix @ matrix.T @ matrix
        return matrix.float()
    if rule == "sign":
        return state["exp_avg"].sign()
    state["exp_avg_sq"] = 0.99 * state.get("exp_avg_sq", 0) + 0.01 * gradient.square()
    return state["exp_avg"] / (state["exp_avg_sq"].sqrt() + 1e-9)


def train(
    rule,
    weights_at,
    *,
    ranks=1,
    seed=0,
    sums=False,
    fault=None,
    sees_gradients=True,
    has_masters=False,
):
    """`weights_at` gets a step's index and the last step's result. Returns events and weights."""
    steps, history, after, states = [], [], None, {name: {} for name in SHAPES}
    masters = {}
    for index in range(STEPS):
        before = weights_at(index, after)
        rows = torch.arange(index * SAMPLES, (index + 1) * SAMPLES).chunk(ranks)
        local = [gradients_at(before, mine, seed) for mine in rows]
        if sums:
            local = [{name: g / ranks for name, g in given.items()} for given in local]
        after = {}
        for name, state in states.items():
            here = fault if name == "second" else None
            terms = torch.stack([given[name].float() for given in local])
            gradient = terms.sum(0) if sums or here == "sum" else terms.mean(0)
            gradient = terms[0] if here == "unreduced" else gradient
            if here == "momentum":
                state.update({key: value.roll(12, 0) for key, value in state.items()})
            decay = 0.0 if here == "decay" else 0.1
            move = RATE * (move_by(rule, gradient, state) + decay * before[name].float())
            move *= {"twice": 2, "never": 0, "a little": 1.01}.get(here, 1)
            if here == "half":
                move[12:] = 0
            start = masters[name] if has_masters and index else before[name].float()
            masters[name] = start - move
            after[name] = masters[name].to(before[name].dtype)
        dtypes = frozenset({before["first"].dtype})
        steps.append(
            [
                rank(
                    before,
                    gradients=given if sees_gradients else None,
                    after=after,
                    state_after={name: dict(state) for name, state in states.items()},
                    passes=[forward(*mine.tolist())],
                    optimizer=OWN,
                    process={"dtypes": dtypes},
                    to_replay_whole=frozenset(SHAPES),
                )
                for given, mine in zip(local, rows, strict=True)
            ]
        )
        history.append(before)
    return steps, history


def compared(
    rule,
    dtype=torch.float32,
    *,
    seed=0,
    ranks=2,
    baseline_ranks=1,
    baseline_masters=False,
    **command,
):
    initial = {
        name: (0.2 * drawn(*shape, seed=seed + index) + (name == "gain")).to(dtype)
        for index, (name, shape) in enumerate(SHAPES.items())
    }
    steps, history = train(rule, lambda _, last: last or initial, ranks=ranks, seed=seed, **command)

    def baseline_steps(how=None):
        def given(index, _):
            if how is None or index + 1 < how.first_jittered_step:
                return history[index]
            generator = torch.Generator().manual_seed(index + round(abs(how.jitter) * 2**23))
            return {
                name: (
                    w * (1 + how.jitter * (2 * torch.rand(w.shape, generator=generator) - 1))
                ).to(dtype)
                for name, w in history[index].items()
            }

        return train(rule, given, ranks=baseline_ranks, seed=seed, has_masters=baseline_masters)[0]

    baseline = MadeUpBaseline(*baseline_steps(), rerun=baseline_steps)
    return judged(Gradients, recording(*steps), baseline)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", ["sgd", "adam", "sign", "muon"])
def test_a_right_step_agrees_however_it_amplifies_rounding(rule, dtype):
    result = compared(rule, dtype, ranks=3)
    assert result.passes
    assert not any("would hide" in line for line in result.unjudged) or dtype != torch.float32


@pytest.mark.parametrize("rule", ["sgd", "adam"])
def test_an_optimizer_may_sum_what_its_script_has_divided(rule):
    assert compared(rule, sums=True).passes
    assert compared(rule, sums=True, ranks=4, baseline_ranks=2).passes


@pytest.mark.parametrize(
    ("rule", "dtype", "fault", "finding"),
    [
        ("sgd", torch.float32, "sum", ("update", 1, "multiple_of_the_step")),
        ("adam", torch.bfloat16, "sum", ("optimizer state", 1, "state_of_another_size")),
        ("muon", torch.float32, "sum", ("optimizer state", 1, "state_of_another_size")),
        ("adam", torch.float32, "unreduced", ("update", 1, "steps_with_one_ranks_gradient")),
        ("muon", torch.float32, "unreduced", ("update", 1, "steps_with_one_ranks_gradient")),
        ("adam", torch.bfloat16, "unreduced", ("update", 1, "steps_with_one_ranks_gradient")),
        ("adam", torch.float32, "momentum", ("update", 2, "wrong_only_with_a_state")),
        ("adam", torch.float32, "decay", ("update", 1, "other_weight_decay")),
        ("adam", torch.float32, "a little", ("update", 1, "other_effect")),
        ("adam", torch.bfloat16, "twice", ("update", 1, "multiple_of_the_step")),
        ("adam", torch.bfloat16, "never", ("update", 1, "not_moved")),
        ("adam", torch.bfloat16, "half", ("update", 1, "moved_in_part")),
    ],
)
def test_a_fault_in_one_tensor(rule, dtype, fault, finding):
    result = compared(rule, dtype, fault=fault)
    assert (result.faults, result.first.tensors) == ([finding], ("second",))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("ours", "theirs"), [(True, False), (False, True), (True, True)])
def test_either_optimizer_may_go_on_from_masters_that_are_not_seen(dtype, ours, theirs):
    masters = {"has_masters": ours, "baseline_masters": theirs}
    assert compared("adam", dtype, **masters).passes
    assert compared("adam", dtype, fault="half", **masters).first.tensors == ("second",)


def test_a_gradient_that_is_not_seen_is_judged_by_its_effect_alone():
    result = compared("adam", sees_gradients=False)
    assert result.passes
    assert any("Adam hides a wrong scale" in line for line in result.unjudged)
    assert compared("adam", sees_gradients=False, fault="unreduced").first.tensors == ("second",)


def test_without_a_baseline_an_unseen_gradient_is_a_doubt():
    w = drawn(4, 4)
    run = recording(rank({"w": w}, after={"w": 0.9 * w}, optimizer=OWN))
    assert "give a baseline" in judged(WholeUpdates, run).doubts[0]


@pytest.mark.parametrize("is_stale", [True, False])
def test_replicas_that_a_reducing_optimizer_leaves_apart(is_stale):
    w, ranks = drawn(8), []
    for number in (0, 1):
        gradient = drawn(8, seed=number + 1)
        is_stepped = torch.arange(8) // 4 == number if is_stale else 1
        after = {"w": w - gradient * is_stepped}
        ranks.append(rank({"w": w}, gradients={"w": gradient}, after=after, optimizer=OWN))
    cause = judged(Replicas, recording(ranks)).first.cause
    assert ("are not gathered" if is_stale else "is not reduced") in cause
