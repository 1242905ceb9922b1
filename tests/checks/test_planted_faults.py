"""Each check can fail: a fault in a real engine diverges, in a case that the engine passes."""

import random

import pytest

from benchmarks import fault_runs
from benchmarks import planted_faults as faults
from harness.engines.catalog import why_unavailable
from harness.judge.verdict import Outcome
from harness.run.api import make_case
from harness.run.runner import run_case

OVERFLOW = {"check": "overflow", "precision": "fp16"}
CHECKPOINT = {"check": "checkpoint"}
AFTER_SKIP = CHECKPOINT | {"resume": "after_skip", "precision": "fp16"}
RESHARDED = CHECKPOINT | {"resume_world_size": 3}
FINE_TUNED = CHECKPOINT | {"resume": "weights", "precision": "bf16"}

# The fault, the case, the quantity that must be found wrong, and words of the likely cause.
FAULTS = [
    (faults.SumsInsteadOfAveraging, {}, "gradient", "2.00x the truth"),
    (faults.SumsInsteadOfAveraging, {"world_size": 3, "precision": "bf16"}, "gradient", "3.00x"),
    (faults.SumsInsteadOfAveraging, {"judge": "loose"}, "exp_avg", "loose_close"),
    (faults.SumsInsteadOfAveraging, {"clip": 1.0}, "gradient norm", "the engine reports"),
    (faults.ScalesSlightlyWrong, {"precision": "fp32"}, "gradient", "1.0001x"),
    (faults.ScalesSlightlyWrong, {"precision": "fp16"}, "gradient", "1.02"),
    (faults.ScalesSlightlyWrong, {"precision": "bf16"}, "gradient", "1.10x"),
    (faults.ScalesATenthAsWrong, {"precision": "bf16"}, "gradient", "rounding has no such bias"),
    (faults.LosesAShardsLastElement, {"optimizer": "sgd"}, "gradient", "a shard boundary"),
    (faults.LosesAShard, {"precision": "fp16"}, "gradient", "a shard boundary"),
    (faults.LosesARank, {"world_size": 3}, "gradient", "from data-parallel rank 1"),
    (faults.KeepsARunningMean, {"accumulate": 2}, "gradient", "count 1, 2 times"),
    (faults.ReducesInBf16, {}, "gradient", "lower precision"),
    (faults.DropsAMicroBatch, {"accumulate": 4, "precision": "bf16"}, "gradient", "micro-batch 1"),
    (faults.NeverClears, {}, "gradient", "not cleared"),
    (faults.NeverClips, {"clip": 1.0}, "gradient", "not clipped"),
    (faults.NeverClips, {"clip": 1000.0}, "gradient", "not clipped"),
    (faults.NeverSteps, {}, "skipped step", "nothing changed"),
    (faults.LosesWeightDecay, {"optimizer": "adamw"}, "update", "weight decay was lost"),
    (faults.LosesWeightDecay, {"optimizer": "adam"}, "first moment", "weight decay was lost"),
    (faults.LosesAParameter, {}, "names and shapes", "is missing"),
    (faults.NeverReduces, {}, "replicas", "not the same as on rank 0"),
    (faults.StepsUnusedParameters, {"model": "hanging_param_model"}, "unused parameter", ""),
    (faults.DecaysFrozenWeights, {"model": "lora"}, "frozen parameter", ""),
    (faults.RunsBatchNormTwice, {"model": "resnet"}, "buffers", ""),
    (faults.ZeroesAConstantBuffer, {"model": "llama"}, "initial buffers", ""),
    (faults.LeavesAStaleCopy, {"precision": "bf16"}, "working weights", ""),
    (faults.HidesNonFiniteValues, OVERFLOW, "overflow", "was not skipped"),
    (faults.HidesNonFiniteValues, {"check": "overflow"}, "overflow", "neither skipped nor seen"),
    (faults.NeverBacksOff, OVERFLOW, "loss scale", "from 512 to 512"),
    (faults.OverlooksOverflow, OVERFLOW, "overflow", "was not skipped"),
    (faults.LoadsNoMoments, CHECKPOINT, "restored moments", "lost the moments"),
    (faults.LoadsAnotherRate, CHECKPOINT, "resumed masters", ""),
    (faults.LoadsAnotherRateOnce, CHECKPOINT, "resumed masters", ""),
    (faults.SavingStepsTheSchedule, CHECKPOINT | {"schedule": True}, "undisturbed masters", ""),
    (faults.SavingChangesTheRate, CHECKPOINT, "update", "another learning rate"),
    (faults.SavesUnderAPrefix, CHECKPOINT, "saved names", ""),
    (faults.EvaluatesInTrainingMode, {"model": "resnet"}, "undisturbed buffers", "evaluation"),
    (faults.EvaluationLeavesAGradient, {}, "gradient", "2.00x"),
    (faults.ReadsItsPadding, {}, "gradient", ""),
    (faults.ReadsAResizedBuffer, {}, "gradient", ""),
    (faults.OverlooksAShardsFirstElement, OVERFLOW, "overflow", "was not skipped"),
    (faults.OverlooksAShardsLastElement, OVERFLOW, "overflow", "was not skipped"),
    (faults.KeepsAnUnusedLayersGradient, {"model": "alternating_branches"}, "unused parameter", ""),
    (faults.SavesTheScaleBeforeBackOff, AFTER_SKIP, "restored loss scale", ""),
    (faults.LoadsOnlyMissingState, CHECKPOINT | {"resume": "used"}, "restored moments", ""),
    (faults.ReshardsMomentsAsZeros, RESHARDED, "transferred moments", "on 3 ranks"),
    (faults.ForgetsPlainTorchsSteps, CHECKPOINT | {"resume": "torch"}, "transferred step", "plain"),
    (faults.LoadsWeightsWithoutMasters, FINE_TUNED, "transferred masters", "weights alone"),
]


@pytest.mark.parametrize(
    ("faulty", "settings", "quantity", "cause"),
    FAULTS,
    ids=["-".join([row[0].__name__, *map(str, row[1].values())]) for row in FAULTS],
)
def test_a_planted_fault_is_found(faulty, settings, quantity, cause):
    if reason := why_unavailable(faulty):
        pytest.skip(reason)
    case = make_case(**{"model": "simple_net", "engine": faulty.name, "options": {}, **settings})
    assert quantity not in {finding.quantity for finding in run_case(case).verdict.findings}

    result = run_case(case, faulty)
    assert result.verdict.outcome is Outcome.DIVERGES
    causes = {finding.quantity: finding.cause for finding in reversed(result.verdict.findings)}
    assert cause in causes[quantity]
    assert len(str(result).splitlines()) <= 10


def test_a_seeded_sample_over_models_precisions_and_seeds_is_caught():
    draw = random.Random(0)
    kinds = [kind for kind in fault_runs.KINDS if not why_unavailable(kind.engine)]
    for kind in draw.sample(kinds, 10):
        case = draw.choice(list(fault_runs.cases_with(kind)))
        assert fault_runs.is_caught(case, run_case(case, kind.engine).verdict), (kind, case.id)
