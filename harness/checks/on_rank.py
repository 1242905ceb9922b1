"""Where a case begins on each rank."""

import functools
import gc
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from components_to_test.registry import ComponentsFunction
from harness.case import Case
from harness.checks.bench import Bench, NothingMoreToLearn
from harness.checks.checkpoint import check_checkpoint
from harness.checks.numerics import check_numerics
from harness.checks.overflow import check_overflow
from harness.checks.stream_delays import side_streams
from harness.checks.transfer import check_transfer
from harness.engines import standins
from harness.engines.all_ranks import from_all_ranks
from harness.engines.protocol import Engine
from harness.judge.trace import Trace
from harness.ranks import DistEnv
from harness.ranks.process_group import sharing_variables
from harness.workload.determinism import bit_for_bit, make_comparable, unrepeatable_op
from harness.workload.model import Model
from harness.workload.specimen import Specimen
from harness.workload.traits import ModelTraits

CHECK_FUNCTIONS = {
    "numerics": check_numerics,
    "overflow": check_overflow,
    "checkpoint": check_checkpoint,
}

# At Python's usual 700, the collector takes 2 to 4% of a tiny model's time.
ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000

_model_of = functools.cache(Model)


class RankResult(NamedTuple):
    trace: Trace
    stand_ins: tuple[str, ...]
    shares_a_gpu: bool = False
    config_fault: str | None = None  # for which nothing ran


def run_check(
    env: DistEnv,
    case: Case,
    engine: type[Engine],
    model: ComponentsFunction,
    traits: ModelTraits,
    scratch: Path,
    saved_by: Case | None = None,
    evaluation_crash: str | None = None,
) -> RankResult:
    """`saved_by` is the case whose checkpoint, in `scratch`, this one is to take over."""
    if case.engine_config and (fault := engine.config_fault(case, traits)):
        return RankResult(Trace(env.rank), (), config_fault=fault)
    make_comparable(env.device)
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    reshards = saved_by is not None and saved_by.world_size != case.world_size
    trace = Trace(env.rank)
    bench = Bench(
        case, env, engine, _model_of(model), traits, scratch, trace, reshards, evaluation_crash
    )
    check = check_transfer if saved_by else CHECK_FUNCTIONS[case.check]
    with bench.model.running():
        if env.device.type == "cuda" and case.check == "checkpoint":
            _run_bit_for_bit(check, bench)
        elif env.device.type == "cuda" and case.check == "numerics" and not env.emulated:
            _run_again_with_delays(check, bench)
        else:
            _run(check, bench)
    foreign = traits.foreign_optimizer
    notes = {
        "dropout was turned off": bench.model.had_dropout,
        "the model's weights were cast to fp32 first": bench.model.was_cast,
        "the model does not run in float64, so its truth is in fp32": not traits.float64,
        f"{case.optimizer} took the place of the model's {foreign}": bool(foreign),
        "one rank shards and reduces nothing, so this shows little": case.world_size == 1,
        "every batch gives the model the same gradient, so a wrong reduction may not show": (
            traits.uniform
        ),
    }
    bench.trace.notes += [note for note, holds in notes.items() if holds]
    bench.trace.notes += engine.config_notes(case) if case.engine_config else ()
    shares_a_gpu = sharing_variables(env.rank).items() <= os.environ.items()
    return RankResult(bench.trace, standins.installed(), shares_a_gpu)


def _run(check: Callable[[Bench], None], bench: Bench) -> None:
    # As output of the case: thousands of engines' warnings would bury pytest's summary.
    with warnings.catch_warnings(record=True) as caught:
        # A skipped first step looks to torch like a scheduler stepped out of turn.
        warnings.filterwarnings("ignore", r".*`(lr_scheduler|optimizer)\.step\(\)`")
        # Engines call what torch has deprecated, which would bury the verdict once for each rank.
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            check(bench)
        except NothingMoreToLearn:
            bench.trace.doubts.append("the run could not go on to its end")
        finally:
            for warning in caught:
                print(f"{warning.category.__name__}: {warning.message}", file=sys.stderr)


def _run_again_with_delays(check: Callable[[Bench], None], bench: Bench) -> None:
    """If the engine used a side stream. Both runs go into the one trace."""
    with side_streams(delayed=False) as entered:
        _run(check, bench)
    if any(from_all_ranks(bool(entered))):
        bench.trace.notes.append("run twice, the second time with its side streams delayed")
        with side_streams(delayed=True):
            _run(check, bench)


def _run_bit_for_bit(check: Callable[[Bench], None], bench: Bench) -> None:
    op = _unrepeatable_op_of(bench.model, bench.env.device)
    with bit_for_bit(op):
        _run(check, bench)
    if op:
        bench.trace.notes.append(f"{op} has no deterministic kernel, so any attention ran unfused")


@functools.cache
def _unrepeatable_op_of(model: Model, device: torch.device) -> str | None:
    specimen = Specimen(model, model.build(0), device)
    return unrepeatable_op(lambda: specimen.gradients_of(specimen.loss()))
