import dataclasses

import numpy
import pytest
import torch

from benchmarks.assertion.__main__ import FAILS, PASSES, outcomes
from benchmarks.assertion.trial import Trial
from harness import CannotJudge, Divergence, assert_agrees, loose_close, notes
from harness.case import UsageError
from harness.results.assertions import Assertion, with_assertions
from harness.results.record import Record, Standing

GENERATOR = torch.Generator().manual_seed(0)
X, W = torch.randn(16, 64, generator=GENERATOR), torch.randn(64, 32, generator=GENERATOR)
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def product(dtype):
    return X.to(dtype) @ W.to(dtype)


def in_eight_parts(dtype):
    return sum(x @ w for x, w in zip(X.to(dtype).chunk(8, 1), W.to(dtype).chunk(8), strict=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scale", [1.0, 2.0**-12])
def test_another_order_of_summation_agrees_and_a_factor_does_not_at_any_scale(dtype, scale):
    def reference(dtype):
        return product(dtype) * scale

    assert_agrees(in_eight_parts(dtype) * scale, reference)
    with pytest.raises(Divergence, match=r"2.00x the truth: summed, not averaged"):
        assert_agrees(in_eight_parts(dtype) * scale * 2, reference)


def test_a_skipped_step_in_bf16_shows_in_the_small_weights():
    def stepped(dtype):
        weights = torch.nn.Parameter(W.to(dtype, copy=True))
        weights.grad = product(dtype).mean(0).expand_as(W).clone()
        torch.optim.Adam([weights], lr=1e-3).step()
        return weights

    assert_agrees(stepped(torch.float32).bfloat16(), stepped)
    with pytest.raises(Divergence, match=r"in \d+ of its 2048 elements"):
        assert_agrees(W.bfloat16(), stepped)
    loose_close(W.bfloat16()[:1], stepped(torch.bfloat16)[:1], torch.bfloat16)


def test_a_lost_row_shows_beside_elements_at_a_relus_corner():
    def gradient(dtype):
        weights = (W.repeat(1, 4).roll(1, 0) + W.repeat(1, 4).flip(1)).to(dtype).requires_grad_()
        (X.to(dtype) @ weights).relu().mul(X.repeat(1, 2).to(dtype)).sum().backward()
        return weights.grad

    assert_agrees(actual := gradient(torch.bfloat16), gradient)
    actual[:, -1] = 0
    with pytest.raises(Divergence):
        assert_agrees(actual, gradient)


def beside_a_master(dtype):
    return {"out": product(dtype), "inner": [product(torch.promote_types(dtype, torch.float32))]}


def beside_autocast(dtype):
    with torch.autocast("cpu", torch.bfloat16):
        out = product(dtype)
    return {"out": out.to(dtype), "inner": [product(dtype)]}


@pytest.mark.parametrize(
    ("reference", "dtype"), [(beside_a_master, torch.bfloat16), (beside_autocast, torch.float32)]
)
@pytest.mark.parametrize("spoil", [lambda t: t * 1.001, lambda t: t.bfloat16().float()])
def test_an_fp32_tensor_beside_bf16_is_judged_in_fp32(reference, dtype, spoil):
    out, master = in_eight_parts(torch.bfloat16).to(dtype), in_eight_parts(torch.float32)
    assert_agrees({"out": out, "inner": [master]}, reference)
    with pytest.raises(Divergence, match=r"in float32\n  tensors: inner\[0\]\n"):
        assert_agrees({"out": out, "inner": [spoil(master)]}, reference)


def accumulated(out):
    total = torch.zeros(2, *out.shape, dtype=torch.promote_types(out.dtype, torch.float32))
    total[0].add_(out)
    return total


@pytest.mark.parametrize(
    "widen",
    [
        lambda out: out.float().square().mean(),
        lambda out: torch.tensor(out.tolist()),
        accumulated,
    ],
)
def test_an_fp32_tensor_that_comes_from_16_bits_is_judged_in_those(widen):
    def both(out):
        return out, widen(out)

    assert_agrees(both(in_eight_parts(torch.bfloat16)), lambda dtype: both(product(dtype)))


def test_so_it_is_where_the_references_own_rounding_happens_to_be_none():
    def both(out):
        return out, out.float().sum()

    def exact(dtype):
        return both(torch.full((8,), 0.75, dtype=dtype) * 0.5)

    assert_agrees(both(torch.full((8,), 0.377, dtype=torch.bfloat16)), exact)


@pytest.mark.parametrize(
    ("large", "lost"),
    [
        (numpy.s_[0], numpy.s_[512]),
        (numpy.s_[:, 0], numpy.s_[:, 512]),
        (numpy.s_[:700], numpy.s_[800]),
        (numpy.s_[:, :700], numpy.s_[:, 800]),
        (numpy.s_[:8, :8], numpy.s_[512:516, 512:516]),
        (numpy.s_[0, 0], numpy.s_[512, 512]),
    ],
    ids=["row", "column", "most rows", "most columns", "block", "element"],
)
def test_a_large_part_does_not_hide_a_lost_one(large, lost):
    values = torch.rand(1024, 1024, generator=torch.Generator().manual_seed(0)) + 0.5
    values[large] *= 1000

    def reference(dtype):
        return values.to(dtype) * 3

    assert_agrees(actual := (values * 3).bfloat16(), reference)
    actual[lost] = 0
    with pytest.raises(Divergence):
        assert_agrees(actual, reference)


def test_cancellation_in_gelus_tail_is_no_fault_of_a_small_element():
    inputs = torch.cat([torch.linspace(-9, -6, 4096), torch.tensor([-4.0, 5.0])])

    def reference(dtype):
        return torch.nn.functional.gelu(inputs.double()).to(dtype)  # so it has no error by luck

    actual = reference(torch.float32)
    actual[-2] += 2 * torch.finfo(torch.float32).eps  # as x / 2 * (1 + erf) may be off at -4
    assert_agrees(actual, reference)


def test_an_agreement_says_what_it_would_have_caught(monkeypatch):
    heard = []
    monkeypatch.setattr(notes, "add", lambda kind, note: heard.append(Assertion.heard(note)))
    actual = beside_a_master(torch.bfloat16)
    agreement = assert_agrees(actual, beside_a_master)
    assert agreement.caught["inner[0]"] < 1e-4 < agreement.caught["out"] < 0.1
    assert f"over {100 * agreement.caught['out']:.3g}% in any value, out being" in str(agreement)
    with pytest.raises(Divergence):
        assert_agrees(
            actual | {"out": actual["out"] * (1 + agreement.caught["out"])}, beside_a_master
        )
    assert_agrees(product(torch.float32), product)
    record = with_assertions(Record(id="a test", outcome=Standing.PASSES), heard)
    assert record.message == str(agreement)


def test_a_count_that_is_used_as_an_index_is_exact():
    def last_tokens(dtype, back=1):
        lengths = (W[:16] > 0).to(dtype).sum(1)
        return product(dtype)[torch.arange(16), (lengths - back).long()]

    with pytest.raises(Divergence):
        assert_agrees(last_tokens(torch.float32, back=2), last_tokens)


def test_under_inference_mode():
    with torch.inference_mode():
        assert_agrees(in_eight_parts(torch.bfloat16), product)


def test_a_setting_is_not_rounded_as_the_tensors_are():
    def state(dtype, beta=0.999):
        return {"moment": product(dtype), "beta": beta, "eps": 1e-8}

    assert_agrees(state(torch.float16), state)
    with pytest.raises(Divergence, match="beta"):
        assert_agrees(state(torch.bfloat16, 0.995), state)


def test_a_reference_that_goes_on_from_its_last_call_is_refused():
    model = torch.nn.Linear(64, 8)
    with pytest.raises(UsageError, match="start afresh"):
        assert_agrees(model.weight.clone(), lambda dtype: model.to(dtype).weight.data.mul_(0.999))


def test_it_refuses_where_zeros_would_pass():
    def update(dtype):
        weights = (W.abs() + 1).to(dtype)
        return {"product": product(dtype), "update": (weights - 1e-4) - weights}

    assert_agrees(update(torch.float32), update)
    with pytest.raises(CannotJudge, match="in update that zeros would pass"):
        assert_agrees(update(torch.bfloat16), update)


def test_a_gradient_that_is_truly_zero_is_no_reason_to_refuse():
    def shift_gradient(dtype):
        shift = torch.zeros(16, 1, dtype=dtype, requires_grad=True)
        (product(dtype).div(8) + shift).softmax(1).mul(W[0].to(dtype)).sum().backward()
        return shift.grad, product(dtype)

    assert_agrees(shift_gradient(torch.bfloat16), shift_gradient)


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    rest: dict


def nested(dtype):
    logits = product(dtype).masked_fill(W[:16] > 1, -torch.inf)
    rest = {"loss": product(dtype).square().mean().item(), "count": 3, "none": None}
    return Output(logits, rest | {"list": [torch.arange(3), product(dtype).to_sparse()]})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda out: out.rest.pop("count"), "rest.count\n  likely cause: it is missing"),
        (lambda out: out.rest.update(count=4), "must be exact: it is 4, not 3"),
        (lambda out: out.rest.update(loss=None), "it is None"),
        (lambda out: out.rest.update(more=1), "the reference has nothing of this name"),
        (lambda out: out.rest.update(loss=out.rest["loss"] * 1.001), "1.001x the truth"),
        (lambda out: out.rest["list"][0].add_(1), r"rest.list\[0\]"),
        (lambda out: setattr(out, "logits", out.logits[:8]), r"of shape \(8, 32\)"),
        (lambda out: out.logits.nan_to_num_(), "an infinity or a NaN"),
        (lambda out: out.logits[8:].mul_(1.5), "wrong only at 8:16 of dimension 0"),
    ],
)
def test_any_nesting(change, words):
    assert_agrees(output := nested(torch.float32), nested)
    change(output)
    with pytest.raises(Divergence, match=words):
        assert_agrees(output, nested)


@pytest.mark.parametrize(
    ("actual", "reference", "error", "words"),
    [
        (X, X, TypeError, "must be a function"),
        (X, lambda dtype: X, UsageError, "computed nothing in float64"),
        (in_eight_parts(torch.float32), product(torch.float32).to, CannotJudge, "only casts"),
        (torch.nn.ReLU(), product, TypeError, "state_dict"),
        ({}, lambda dtype: {}, CannotJudge, "holds a value"),
        ([None], lambda dtype: [None], CannotJudge, "holds a value"),
        (X * torch.nan, lambda dtype: X.to(dtype) * torch.nan, CannotJudge, "itself is NaN"),
        ((X * 1e5).half(), lambda dtype: X.to(dtype) * 1e5, CannotJudge, "overflows float16"),
    ],
)
def test_what_checks_nothing_does_not_pass(actual, reference, error, words):
    with pytest.raises(error, match=words):
        assert_agrees(actual, reference)


def test_the_users_tensors_and_random_streams_stay_as_they_were():
    model, statistics = torch.nn.Linear(64, 8), torch.zeros(8)
    weights, stream = model.weight.detach().clone(), torch.get_rng_state()

    def reference(dtype):
        statistics.add_(0.0)
        return model.to(dtype)(X.to(dtype) + torch.randn(64).to(dtype))

    with torch.random.fork_rng([]):
        actual = reference(torch.float32)
    assert_agrees(actual, reference)
    assert torch.equal(model.weight, weights)
    assert torch.equal(torch.get_rng_state(), stream)


@pytest.mark.parametrize(
    ("subject", "fault"),
    [
        ("partial_dtensor", "shards taken in another order"),
        ("data_parallel_gradient", "no division by the world size"),
        ("weights_after_zero_adam", "a step is skipped"),
    ],
)
def test_on_ranks_in_bf16(subject, fault):
    assert outcomes(subject, Trial(torch.bfloat16, 0), 2)[0] == (PASSES, "")
    assert outcomes(subject, Trial(torch.bfloat16, 0, fault), 2)[0][0] == FAILS
