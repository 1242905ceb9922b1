"""The gradient beside a baseline's, whose noise is made up too."""

import pytest
import torch
from made_up_runs import MadeUpBaseline, drawn, forward, judged, rank, recording, shard
from msgspec.structs import replace

from harness.checkers import gradient_noise
from harness.checkers.gradient import Gradients

STEPS = 5
WEIGHTS = {"large": drawn(200, 100), "small": drawn(7)}
NOISE = 1e-6


def gradients(step, noise=0.0, seed=0):
    return {
        name: drawn(*w.shape, seed=step) + noise * drawn(*w.shape, seed=100 + 10 * seed + step)
        for name, w in WEIGHTS.items()
    }


def baseline(noise=NOISE, repeats=lambda how: True, **settings):
    def steps(how=None):
        for step in range(1, STEPS + 1):
            is_moved = how and (
                not repeats(how) or (how.jitter and step >= how.first_jittered_step)
            )
            size = 0.01 if how and not repeats(how) else noise
            computed = gradients(step, size if is_moved else 0.0, seed=1)
            yield rank(WEIGHTS, gradients=computed, passes=[forward(2 * step, 2 * step + 1)])

    return MadeUpBaseline(*steps(), rerun=lambda how: list(steps(how)), **settings)


def command(
    spoil=lambda step, gradients: gradients, rows=lambda step: 2 * step, noise=NOISE, **fields
):
    """Two ranks, each with half of every gradient and one sample."""
    steps = []
    for step in range(1, STEPS + 1):
        whole = spoil(step, gradients(step, noise))
        steps.append(
            [
                rank(
                    {name: shard(w, r) for name, w in WEIGHTS.items()},
                    gradients={name: shard(g, r) for name, g in whole.items()},
                    passes=[forward(rows(step) + r, **fields)],
                )
                for r in (0, 1)
            ]
        )
    return recording(*steps)


def times(factor):
    return lambda step, gradients: {name: factor * g for name, g in gradients.items()}


def other_noise(step, _):
    return gradients(step, noise=0.5)


def test_rounding_passes_after_one_more_run():
    theirs = baseline(was_forked=True)
    result = judged(Gradients, command(), theirs)
    assert (result.passes, result.comparisons) == (True, 2 * STEPS)
    assert [how.purpose for how in theirs.reruns] == ["for its noise"]


@pytest.mark.parametrize(
    ("factor", "words"),
    [
        (2, "2.00 times the baseline's: summed over the ranks"),
        (1024, "still multiplied by the loss scale"),
        (1.0001, "1.00010 times the baseline's: a constant factor"),
        (0, "they get no gradient"),
    ],
)
def test_a_factor(factor, words):
    finding = judged(Gradients, command(times(factor)), baseline()).first
    assert (finding.quantity, finding.step) == ("gradient", 1)
    assert words in finding.cause


def test_one_wrong_element_of_a_large_tensor_is_measured_and_roughly_placed():
    def spoil(step, gradients):
        gradients["large"].view(-1)[15_000] += 1.0
        return gradients

    finding = judged(Gradients, command(spoil), baseline()).first
    assert (finding.tensors, finding.ranks) == (("large",), (1,))
    assert finding.error == pytest.approx(1.0, rel=0.1)
    assert "wrong only within 12192 to 16255" in finding.cause


def test_a_gradient_that_was_not_cleared():
    def spoil(step, now):
        return {n: g + gradients(step - 1)[n] for n, g in now.items()} if step == 2 else now

    result = judged(Gradients, command(spoil), baseline())
    assert result.faults == [("gradient", 2, "gradient_not_cleared")]


def test_a_bias_below_the_noise():
    noisy = {"noise": 0.01}
    assert judged(Gradients, command(**noisy), baseline(**noisy)).passes
    result = judged(Gradients, command(times(1.02), **noisy), baseline(**noisy))
    assert result.faults == [("gradient", 1, "biased_by_a_factor")]
    assert result.first.ranks == (0, 1)


def test_a_baseline_that_does_not_repeat_itself():
    (doubt,) = judged(Gradients, command(times(2)), baseline(repeats=lambda how: False)).doubts
    assert "does not compute the same gradient twice" in doubt


def test_a_fault_is_confirmed_by_a_fresh_start_if_the_baseline_was_forked():
    theirs = baseline(repeats=lambda how: not how.is_fresh, was_forked=True)
    result = judged(Gradients, command(other_noise), theirs)
    assert not result.faults
    assert "does not compute the same gradient twice" in result.doubts[0]
    assert judged(Gradients, command(other_noise), baseline(was_forked=True)).faults


def test_a_large_models_noise_is_measured_on_all_steps_only_if_something_fails(monkeypatch):
    monkeypatch.setattr(gradient_noise, "LARGE_MODEL", 1000)
    for spoil, steps in ((times(1), [3]), (times(2), [3, STEPS])):
        theirs = baseline()
        assert judged(Gradients, command(spoil), theirs).passes == (steps == [3])
        assert [how.steps for how in theirs.reruns] == steps


def test_a_step_that_reads_earlier_samples_again():
    def spoil(step, now):
        return gradients(1) if step == 3 else now

    run = command(spoil, rows=lambda step: 2 if step == 3 else 2 * step)
    assert judged(Gradients, run, baseline()).faults == [("samples", 3, "step_read_again")]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"rows": lambda step: 50 + 2 * step}, "read other samples"),
        ({"batch_norm": "local"}, "batch norm takes its statistics"),
        ({"random_state": "moved"}, "draws random numbers"),
    ],
)
def test_a_set_up_that_must_give_other_gradients_blames_nobody(setting, words):
    result = judged(Gradients, command(other_noise, **setting), baseline())
    assert not result.faults
    assert words in result.doubts[0]


def test_clipping_does_not_hide_a_factor():
    unit = {name: g / 200 for name, g in gradients(1).items()}

    def step(clip_factor):
        return rank(WEIGHTS, gradients=unit, passes=[forward(0)], clip_factor=clip_factor)

    assert judged(Gradients, recording(step(0.5)), MadeUpBaseline(step(0.5))).passes
    result = judged(Gradients, recording(step(0.125)), MadeUpBaseline(step(0.5)))
    assert result.faults == [("gradient norm", 1, "other_norm")]
    assert "4.00 times" in result.first.cause


def test_an_inf_in_a_sketched_gradient():
    def spoil(step, gradients):
        gradients["large"][5, 5] = torch.inf
        return gradients

    result = judged(Gradients, command(spoil), baseline())
    assert result.faults == [("gradient", 1, "non_finite_beside_the_baseline")]


def test_a_weight_that_the_engine_keeps_from_its_optimizer_has_no_gradient():
    """ColossalAI's ZeRO leaves it out of the groups, as a loss scaler's skip does."""
    steps = []
    for step in range(1, STEPS + 1):
        passes = [forward(2 * step, 2 * step + 1)]
        began, stepped = rank(WEIGHTS, gradients={"large": gradients(step)["large"]}, passes=passes)
        steps.append((began, replace(stepped, group_of={"large": 0})))
    assert judged(Gradients, recording(*steps), baseline()).first.tensors == ("small",)
