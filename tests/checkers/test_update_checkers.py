"""The update, from the replay on a rank to the checkers, and the optimizer's settings."""

import sys

import numpy
import pytest
import torch
from made_up_runs import SGD, STORE, MadeUpBaseline, drawn, judged, rank, recording, shard

from harness.checkers.hyperparameters import Hyperparameters
from harness.checkers.unheld_parameters import UnheldParameters
from harness.checkers.update import Updates
from harness.checkers.whole_update import WholeUpdates
from harness.events import log
from harness.events.records import Optimizer, ParamGroup, StateEntry
from harness.judge.slices import Slice
from harness.scripts.watching import replay as replaying
from harness.scripts.watching.optimizers import describe, settings_of

W = drawn(20, 10)


def trained(make, spoil=lambda optimizer, weights: None, steps=3, dtype=torch.float32):
    """The settings, weights, gradient and new weights of each step of a real optimizer."""
    weights = torch.nn.Parameter(W.to(dtype, copy=True))
    optimizer = make([weights])
    described = describe(optimizer, 0, {id(weights): "w"}, STORE)
    first_state = {key: value.clone() for key, value in optimizer.state[weights].items()}
    history = []
    for step in range(steps):
        before, settings = weights.detach().clone(), settings_of(optimizer.param_groups[0])
        weights.grad = drawn(20, 10, seed=step + 1).to(dtype)
        gradient = weights.grad.clone()
        optimizer.step()
        with torch.no_grad():
            spoil(optimizer, weights)
        history.append((settings, before, gradient, weights.detach().clone()))
    return described, first_state, history


def replayed_on_two_ranks(optimizer, first_state, history):
    replays = [replaying.Replay(), replaying.Replay()]
    for number, replay in enumerate(replays):
        state = {k: shard(v, number) if v.ndim else v for k, v in first_state.items()}
        replay.take_over_state("w", shard(history[0][1], number).values, state)
    steps = []
    for settings, *tensors in history:
        steps.append([])
        for number, replay in enumerate(replays):
            before, gradient, after = ({"w": shard(tensor, number)} for tensor in tensors)
            replay.step(
                "w", before["w"].values, gradient["w"].values, ParamGroup(optimizer, 0, settings)
            )
            updates, error = replay.compare(after, {})
            events = rank(
                before,
                gradients=gradient,
                after=after,
                optimizer=optimizer,
                settings=settings,
                updates=updates,
                replay_error=error,
            )
            steps[-1].append(events)
    return recording(*steps)


@pytest.fixture(autouse=True)
def several_pieces(monkeypatch):
    monkeypatch.setattr(replaying, "PIECE_ELEMENTS", 64)


@pytest.mark.parametrize("name", replaying.ELEMENTWISE)
def test_each_elementwise_optimizer_is_replayed_on_slices(name):
    run = replayed_on_two_ranks(*trained(lambda p: getattr(torch.optim, name)(p, lr=0.01)))
    result = judged(Updates, run)
    assert (result.passes, result.comparisons) == (True, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fused_adam_with_weight_decay(dtype):
    def make(parameters):
        return torch.optim.Adam(parameters, lr=0.5, weight_decay=0.1, fused=True, amsgrad=True)

    assert judged(Updates, replayed_on_two_ranks(*trained(make, dtype=dtype))).passes


@pytest.mark.parametrize(
    ("spoil", "step", "cause"),
    [
        (lambda optimizer, weights: weights.copy_(W), 1, "weights_did_not_move"),
        (lambda optimizer, weights: weights.copy_(weights.half()), 1, "rounded_update"),
        (lambda optimizer, weights: weights[-1, -1].add_(0.01), 1, "steps_otherwise_unsharded"),
        (
            lambda optimizer, weights: optimizer.state[weights]["exp_avg"].zero_(),
            2,
            "steps_otherwise_unsharded",
        ),
    ],
)
def test_a_wrong_update(spoil, step, cause):
    run = replayed_on_two_ranks(*trained(lambda p: torch.optim.AdamW(p, lr=0.01), spoil))
    assert judged(Updates, run).faults == [("update", step, cause)]


def test_a_weight_that_moves_without_a_gradient():
    run = recording(rank({"w": W}, after={"w": 0.99 * W}))
    assert judged(Updates, run).faults == [("update", 1, "moved_without_a_gradient")]


@pytest.mark.parametrize(
    ("gradient", "words"), [(0 * W, "exactly zero"), (W / 0, "an inf or a NaN"), (W, "too small")]
)
def test_updates_that_show_nothing(gradient, words):
    (doubt,) = judged(Updates, recording(rank({"w": W}, gradients={"w": gradient}))).doubts
    assert words in doubt


class Normalised(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        for weights in self.param_groups[0]["params"]:
            weights.data -= 0.1 * weights.grad / weights.grad.norm()


@pytest.mark.parametrize("by_shard", [False, True])
def test_a_scripts_own_optimizer_is_replayed_on_whole_tensors(by_shard):
    optimizer, _, history = trained(Normalised, steps=1)
    ((settings, before, gradient, after),) = history
    ranks = []
    for number in (0, 1):
        old, given, new = (shard(tensor, number) for tensor in (before, gradient, after))
        if by_shard:
            new = Slice(old.region, old.values - 0.1 * given.values / given.values.norm())
        ranks.append(
            rank(
                {"w": old},
                gradients={"w": given},
                after={"w": new},
                optimizer=optimizer,
                settings=settings,
                to_replay_whole=frozenset("w"),
            )
        )
    entered = []
    result = judged(WholeUpdates, recording(ranks), enter_sandbox=lambda: entered.append(True))
    assert [fault[:2] for fault in result.faults] == ([("update", 1)] if by_shard else [])
    assert (result.doubts, bool(result.comparisons), entered) == ([], True, [True])


def test_an_optimizer_that_cannot_be_rebuilt_is_a_doubt():
    optimizer = Optimizer(number=0, name="Mine")
    step = rank({"w": W}, gradients={"w": W}, optimizer=optimizer, to_replay_whole=frozenset("w"))
    assert "Mine cannot be replayed" in judged(WholeUpdates, recording(step)).doubts[0]


@pytest.mark.parametrize(("name", "is_a_fault"), [("bias", True), ("model2.bias", False)])
def test_a_parameter_in_no_optimizer_unless_it_is_a_teachers(name, is_a_fault):
    run = recording(rank({"w": W}, began={"with_gradient": frozenset({"w", name})}))
    faults = judged(UnheldParameters, run).faults
    assert faults == ([("update", 1, "in_no_optimizer")] if is_a_fault else [])


def test_a_parameter_that_the_baseline_does_not_train_either():
    step = rank({"w": W}, began={"with_gradient": frozenset({"w", "bias"})})
    assert judged(UnheldParameters, recording(step), MadeUpBaseline(step)).passes


def scheduled(*rates, ranks=1, **settings):
    return [[rank({"w": W}, settings={"lr": rate, **settings})] * ranks for rate in rates]


@pytest.mark.parametrize(
    ("rates", "words"),
    [
        ((1, 2, 3), None),
        ((1, 3, 5), "steps once for each rank"),
        ((2, 4, 6), "multiplied by the number of ranks"),
        ((1, 1, 2), "a step behind"),
    ],
)
def test_the_learning_rate(rates, words):
    baseline = MadeUpBaseline(*scheduled(1, 2, 3, 4, 5))
    result = judged(Hyperparameters, recording(*scheduled(*rates, ranks=2)), baseline)
    assert result.comparisons
    assert words in result.first.cause if words else result.passes


def test_another_beta():
    run = recording(*scheduled(1, betas=(0.9, 0.99)))
    result = judged(Hyperparameters, run, MadeUpBaseline(*scheduled(1, betas=(0.9, 0.999))))
    assert result.first.quantity == "hyperparameters"
    assert result.first.cause == "betas[1] is 0.99, and the baseline's 0.999"


@pytest.mark.parametrize(("rate", "passes"), [(2, True), (3, True), (4, False)])
def test_a_schedule_may_count_a_skipped_step_or_not(rate, passes):
    first, last = scheduled(1, rate)
    run = recording(first, rank({"w": W}, is_skipped=True), last)
    assert judged(Hyperparameters, run, MadeUpBaseline(*scheduled(1, 2, 3))).passes == passes


def test_a_patch_of_torchs_optimizer_is_not_compared_with_itself(monkeypatch):
    module = sys.modules["torch.optim.sgd"]
    real = module._single_tensor_sgd

    def without_decay(*args, **kwargs):
        real(*args, **kwargs | {"weight_decay": 0})

    monkeypatch.setattr(module, "_single_tensor_sgd", without_decay)
    run = replayed_on_two_ranks(*trained(lambda p: torch.optim.SGD(p, lr=0.1, weight_decay=0.1)))
    assert judged(Updates, run).first.quantity == "update"
    assert module._single_tensor_sgd is without_decay


@pytest.mark.parametrize("share_kept", [1.0, 0.5])
def test_moments_that_the_last_step_before_a_resume_damages(share_kept):
    replay, weights, settings = replaying.Replay(), W.flatten(), {"lr": 0.1, "momentum": 0.9}
    replay.take_over_state("w", weights, {})
    replay.step("w", weights, weights, ParamGroup(SGD, 0, settings))
    momentum = StateEntry(norm=share_kept * W.norm().item(), projection=0.0)
    updates, _ = replay.compare({"w": Slice.of(0.9 * W)}, {"w": {"momentum_buffer": momentum}})
    last = rank({"w": W}, gradients={"w": W}, after={"w": 0.9 * W}, updates=updates)
    result = judged(Updates, recording(last, rank({"w": 0.9 * W}), resume_at=2))
    assert result.faults == (
        [("update", 2, "wrong_state_before_the_resume")] if share_kept < 1 else []
    )


def test_settings_of_any_kind_fit_an_event():
    group = {
        "params": [],
        "lr": numpy.float64(0.5),
        "seed": 2**70,
        "k": numpy.int32(3),
        1: 2,
        "f": len,
    }
    assert log.decode(log.encode(settings_of(group)), dict) == {"lr": 0.5, "seed": 2.0**70, "k": 3}
