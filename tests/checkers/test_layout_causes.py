"""The first finding's cause, in the terms of a made-up layout."""

import pytest
from made_up_runs import MadeUpBaseline, drawn, forward, rank, recording, shard

from harness.checkers.base import Context
from harness.checkers.feeding import run_checkers, verdict_of
from harness.checkers.gradient import Gradients
from harness.checkers.replicas import Replicas
from harness.topology import Groups

LAYER = ("norm.weight", "norm.bias", "up.weight", "router.weight", "experts.w1")
NAMES = ["embed.weight", *(f"layers.{n}.{name}" for n in (0, 1) for name in LAYER), "head.weight"]
WEIGHTS = {name: drawn(100, 90) if "up" in name else drawn(6, 4) for name in NAMES}
TRUE = {name: drawn(*WEIGHTS[name].shape, seed=seed) for seed, name in enumerate(NAMES, start=1)}


def clipped(gradients, to=0.5):
    norm = sum(gradient.square().sum() for gradient in gradients.values()).sqrt()
    return {name: gradient * to / norm for name, gradient in gradients.items()}


def verdict(axis, gradient_of, true=TRUE, data=1, has_baseline=True, clip_factors=None):
    """`gradient_of(name, index)` is the whole gradient that a rank at that index has a part of."""
    ranks = []
    for number in range(2 * data):
        index, group = number % 2, (number - number % 2, number - number % 2 + 1)
        names = NAMES
        if axis == "pipeline":  # the embedding is tied across the stages
            names = [NAMES[0], *NAMES[1 + 5 * index : 6 + 6 * index]]
        split = {"tensor": "up", "expert": "experts"}.get(axis, "nothing")

        def held(name, tensor, index=index, split=split):
            return shard(tensor, index) if split in name else tensor

        reads_its_own = axis in ("expert", "data")
        ranks.append(
            rank(
                {name: held(name, WEIGHTS[name]) for name in names},
                gradients={name: held(name, gradient_of(name, index)) for name in names},
                passes=[forward(number if reads_its_own else number // 2)],
                process={"groups": Groups() if axis == "data" else Groups(**{axis: group})},
                clip_factor=clip_factors and clip_factors[index],
            )
        )
    samples = forward(*range(2 * data if reads_its_own else data))
    one = rank(WEIGHTS, gradients=true, passes=[samples], clip_factor=clip_factors and 1.0)
    run = recording(ranks)
    context = Context(run, MadeUpBaseline(one) if has_baseline else None)
    found = verdict_of(run_checkers([Replicas, Gradients], list(run.events()), context))
    assert not any(doubt.startswith("shardcheck failed") for doubt in found.doubts), found.doubts
    return found


def cause(*args, **kwargs):
    return verdict(*args, **kwargs).findings[0].cause


def terms(part, share=0.5):
    """Those gradients are left as two terms, whose mean is that share of the true one."""

    def gradient_of(name, index):
        if part not in name:
            return TRUE[name]
        return share * TRUE[name] + (-1) ** index * drawn(*TRUE[name].shape, seed=99)

    return gradient_of


def times(factor, part=""):
    return lambda name, index: TRUE[name] * (factor if part in name else 1)


@pytest.mark.parametrize(
    ("axis", "gradient_of", "words"),
    [
        ("tensor", terms("norm"), "the layer norms' gradients are not summed over the tensor-"),
        ("tensor", terms("1.norm"), "the gradients of layers.1.norm are not summed over the tens"),
        ("context", terms("", 1), "the gradients are not averaged over the context-parallel"),
        ("expert", terms("router", 1), "the routers' gradients are not averaged over the expert-"),
        ("data", terms("bias", 1), "the biases' gradients are not averaged over the data-"),
        ("pipeline", terms("embed"), "the embeddings' gradients are not summed over the pipeline"),
        ("tensor", terms("norm", 3), "the layer norms' gradients differ between the tensor-"),
        (
            "expert",
            times(2, "experts"),
            "the experts' gradients are 2.00 times the baseline's: not divided by the number of ex",
        ),
        ("tensor", times(0.5, "up"), "the sharded weights' gradients are 0.50 times the baseline"),
        ("tensor", times(2, "layers.0"), "the gradients of layers.0 are 2.00 times the baseline's"),
        ("tensor", times(2), "2.00 times the baseline's: summed once too often over the tensor-"),
        ("pipeline", times(0.5), "0.50 times the baseline's: divided by the number of pipeline"),
    ],
)
def test_a_cause(axis, gradient_of, words):
    assert cause(axis, gradient_of).startswith(words)


def test_only_the_axis_on_which_replicas_differ_is_named():
    found = verdict("tensor", terms("norm"), data=2)
    assert found.findings[0].quantity == "replicas"
    assert found.findings[0].cause.endswith("not summed over the tensor-parallel ranks")
    assert found.first_module[0] == "layers.1.norm"


def test_without_a_baseline_the_axis_is_still_named():
    found = verdict("tensor", terms("norm"), has_baseline=False)
    assert "layer norms' gradients differ between the tensor-parallel" in found.findings[0].cause
    assert found.first_module[0] == "layers.1.norm"


def test_a_factor_is_found_beneath_clipping_by_hand():
    ours = clipped({name: times(2, "experts")(name, 0) for name in NAMES})
    words = cause("expert", lambda name, index: ours[name], true=clipped(TRUE))
    assert words.startswith("before clipping, the experts' gradients are 2.00 times the baseline's")


def test_clipping_that_skips_replicas():
    true = clipped(TRUE)

    def gradient_of(name, index):
        return true[name] if index == 0 or "up" in name else TRUE[name]

    words = cause("tensor", gradient_of, true=true)
    assert words.startswith("clipping skips the replicated weights' gradients on rank 1")


@pytest.mark.parametrize("is_seen", [True, False])
@pytest.mark.parametrize(
    ("axis", "ranks"),
    [("pipeline", "the pipeline stages"), ("tensor", "the tensor-parallel ranks")],
)
def test_ranks_that_clip_alone(axis, ranks, is_seen):
    true, factors = clipped(TRUE), (0.9, 0.6)
    words = cause(
        axis,
        lambda name, index: factors[index] * true[name],
        true=true,
        clip_factors=factors if is_seen else None,
    )
    assert words.startswith(f"{ranks} clip by factors that are up to 1.5 times apart")


def test_replicas_that_differ_within_the_baselines_noise_are_still_located():
    name = "layers.1.norm.weight"
    true = TRUE | {name: 1e-8 * TRUE[name]}
    terms_of_it = [drawn(6, 4, seed=seed) * 1e-8 for seed in (100, 101)]
    found = verdict("tensor", lambda n, index: terms_of_it[index] if n == name else true[n], true)
    assert [finding.quantity for finding in found.findings] == ["replicas"]
    assert found.first_module.name == "layers.1.norm"
    assert "tensor-parallel" in found.findings[0].cause
