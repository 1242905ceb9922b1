"""Each planted fault over models, precisions and seeds, and how many of those runs are caught."""

import itertools
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks import planted_faults as faults
from benchmarks import planted_in_real_training
from benchmarks.running import Run, share, verdicts_of
from components_to_test.registry import non_distributed_component_funcs
from harness.case import PRECISIONS, Case
from harness.engines.declarations import refusal_of
from harness.engines.protocol import Engine
from harness.judge.verdict import Verdict
from harness.ledger.bugs import Bug, concerning, explain, facts_of
from harness.ledger.files import built_in_files, read_ledgers
from harness.run.api import make_case
from harness.workload.probing import traits_of
from harness.workload.traits import ModelTraits

SEEDS = range(200, 210)
HALF, FP16 = ("fp16", "bf16"), ("fp16",)
OVERFLOW, CHECKPOINT = {"check": "overflow"}, {"check": "checkpoint"}
ADAM_CHECKPOINT = CHECKPOINT | {"optimizer": "adamw"}


class Kind(NamedTuple):
    """A fault, and the cases in which it changes what is computed."""

    engine: type[Engine]
    settings: dict[str, Any] = {}
    precisions: Sequence[str] = PRECISIONS
    needs: Callable[[ModelTraits], bool] = lambda traits: True
    models: Sequence[str] = ()  # by default, all


KINDS = [
    Kind(faults.SumsInsteadOfAveraging),
    Kind(faults.ScalesSlightlyWrong),
    Kind(faults.LosesAShardsLastElement),
    Kind(faults.LosesAShard),
    Kind(faults.LosesARank),
    Kind(faults.DropsAMicroBatch, {"accumulate": 4}),
    Kind(faults.KeepsARunningMean, {"accumulate": 2}),
    Kind(faults.ReducesInBf16, precisions=("fp32",)),
    Kind(faults.NeverClears),
    Kind(faults.NeverClips, {"clip": 1.0}),
    Kind(faults.NeverSteps, precisions=("fp32", "bf16")),  # torch's scaler raises by itself
    Kind(faults.NeverReduces),
    Kind(faults.LosesWeightDecay),
    Kind(faults.StepsUnusedParameters, needs=lambda traits: traits.unused and not traits.routed),
    Kind(faults.KeepsAnUnusedLayersGradient, needs=lambda traits: traits.alternating),
    Kind(faults.DecaysFrozenWeights, needs=lambda traits: traits.frozen),
    Kind(faults.RunsBatchNormTwice, needs=lambda traits: traits.running_stats),
    Kind(faults.ZeroesAConstantBuffer, needs=lambda traits: "Llama" in traits.class_name),
    Kind(faults.LeavesAStaleCopy, precisions=HALF),
    Kind(faults.EvaluatesInTrainingMode, needs=lambda traits: traits.running_stats),
    Kind(faults.EvaluationLeavesAGradient),
    Kind(faults.ReadsItsPadding),
    Kind(faults.ReadsAResizedBuffer),
    Kind(faults.HidesNonFiniteValues, OVERFLOW),
    Kind(faults.OverlooksAShardsFirstElement, OVERFLOW),
    Kind(faults.OverlooksAShardsLastElement, OVERFLOW),
    Kind(faults.NeverBacksOff, OVERFLOW, FP16),
    Kind(faults.OverlooksOverflow, OVERFLOW, FP16),
    Kind(faults.LoadsNoMoments, ADAM_CHECKPOINT),
    Kind(faults.LoadsAnotherRate, CHECKPOINT),
    Kind(faults.SavingStepsTheSchedule, CHECKPOINT | {"schedule": True}),
    Kind(faults.SavingChangesTheRate, CHECKPOINT),
    Kind(faults.SavesTheScaleBeforeBackOff, CHECKPOINT | {"resume": "after_skip"}, FP16),
    Kind(faults.LoadsOnlyMissingState, CHECKPOINT | {"resume": "used"}),
    Kind(faults.ReshardsMomentsAsZeros, ADAM_CHECKPOINT | {"resume_world_size": 3}),
    Kind(faults.ForgetsPlainTorchsSteps, ADAM_CHECKPOINT | {"resume": "torch"}),
    Kind(faults.LoadsWeightsWithoutMasters, CHECKPOINT | {"resume": "weights"}, HALF),
    *(Kind(f.engine, dict(f.settings), models=[f.model]) for f in planted_in_real_training.FAULTS),
]
SCALE_ERRORS = (faults.ScalesSlightlyWrong, faults.ScalesHalfAsWrong, faults.ScalesATenthAsWrong)
_BUGS = read_ledgers(built_in_files())


def applying(case: Case) -> list[Bug]:
    """The known bugs that the case meets on the installed releases."""
    return [bug for bug in concerning(_BUGS, case, "gloo") if bug.applies(case, "gloo")]


def cases_with(kind: Kind, seeds: Sequence[int] = SEEDS) -> Iterator[Case]:
    """Less those in which a known bug could be taken for the fault, or would crash."""
    names = kind.models or non_distributed_component_funcs.names()
    for model, precision, seed in itertools.product(names, kind.precisions, seeds):
        settings: dict[str, Any] = kind.settings | {"precision": precision, "seed": seed}
        case = make_case(
            model, kind.engine.name, settings.pop("options", {}), mend=True, **settings
        )
        traits = traits_of(model)
        known = applying(case)
        blinded = any(
            bug.crash or ("gradient" in bug.quantities and not bug.situations) for bug in known
        )
        if kind.needs(traits) and not blinded and not refusal_of(kind.engine, case, traits):
            yield case


def is_caught(case: Case, verdict: Verdict | None) -> bool:
    """By a finding that no known bug explains. A crash is not counted."""
    known = applying(case)
    return verdict is not None and bool(
        explain(verdict, known, [], facts_of(case, "gloo")).unexplained
    )


def fails_loosely(verdict: Verdict | None) -> bool:
    """A run that ended before the comparison, on NaN weights for one, would have failed it."""
    return verdict is not None and not verdict.loose_close


def measure(runs_of_a_kind: int) -> Iterator[tuple[str, str, str]]:
    draw = random.Random(0)
    runs = [
        Run(case, kind.engine)
        for kind in KINDS
        for case in draw.sample(list(cases_with(kind)), runs_of_a_kind)
    ]
    verdicts = verdicts_of(runs)
    caught = [is_caught(run.case, verdict) for run, verdict in zip(runs, verdicts, strict=True)]
    for run in itertools.compress(runs, (not found for found in caught)):
        print(f"missed: {run.engine} in {run.case.id}", file=sys.stderr)
    pairs = zip(runs, verdicts, strict=True)
    loose = [fails_loosely(verdict) for run, verdict in pairs if run.case.check == "numerics"]
    yield (
        "faulty runs caught",
        share(sum(caught), len(runs)),
        f"{share(sum(loose), len(loose))} numerics runs",
    )
    kinds_caught = {run.engine for run in itertools.compress(runs, caught)}
    yield "kinds of fault caught", share(len(kinds_caught), len(KINDS)), ""


def measure_scale_errors() -> Iterator[tuple[str, str, str]]:
    runs = [
        Run(case, engine) for engine in SCALE_ERRORS for case in cases_with(Kind(engine), SEEDS[:1])
    ]
    results = list(zip(runs, verdicts_of(runs), strict=True))
    for precision, engine in itertools.product(PRECISIONS, SCALE_ERRORS):
        own = [
            (r.case, v) for r, v in results if (r.engine, r.case.precision) == (engine, precision)
        ]
        loose = sum(fails_loosely(verdict) for _, verdict in own)
        yield (
            f"models in which a gradient-scale error of {engine.errors[precision]:g} is caught, "
            f"in {precision}",
            share(sum(itertools.starmap(is_caught, own)), len(own)),
            share(loose, len(own)),
        )
