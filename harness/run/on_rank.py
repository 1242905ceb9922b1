"""Where a case begins on each rank."""

import functools
import gc
import importlib
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from components_to_test.registry import ComponentsFunction
from harness.case import CHECKS, OWN, Case
from harness.collectives.messages import on_any_rank
from harness.emulated import races, stand_ins
from harness.engines.protocol import Engine
from harness.judge.trace import Trace
from harness.judge.verdict import Finding
from harness.ranks import DistEnv
from harness.ranks.process_group import shares_a_gpu
from harness.reference.context import NothingMoreToLearn, RankContext
from harness.run.stream_delays import side_streams
from harness.training.surprises import unexpected_state_refused
from harness.training.transfer import check_transfer
from harness.workload.determinism import bit_for_bit, make_comparable, unrepeatable_op
from harness.workload.model import Model
from harness.workload.specimen import Specimen
from harness.workload.traits import ModelTraits

_CHECKS = {name: importlib.import_module(f"harness.checks.{name}").check for name in CHECKS}

# At Python's usual 700, the collector takes 2 to 4% of a tiny model's time.
ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000

_model_of = functools.cache(Model)


class CheckRequest(NamedTuple):
    """What each rank is sent. `RankContext` explains the fields that it shares with this."""

    case: Case
    engine: type[Engine]
    model: ComponentsFunction
    traits: ModelTraits
    scratch: Path
    saved_by: Case | None  # the case whose checkpoint, in `scratch`, this one is to take over
    evaluation_crash: str | None
    sought: Finding | None
    loose_beside: bool


class RankResult(NamedTuple):
    trace: Trace
    stand_ins: tuple[str, ...]
    shares_a_gpu: bool = False
    config_fault: str | None = None  # for which nothing ran
    lacked_options: Sequence[str] = ()  # likewise


def run_check(env: DistEnv, request: CheckRequest) -> RankResult:
    case, engine, traits, saved_by = request.case, request.engine, request.traits, request.saved_by
    if case.engine_config and (fault := engine.config_fault(case, traits)):
        return RankResult(Trace(env.rank), (), config_fault=fault)
    if lacked := engine.lacked_options(case):
        return RankResult(Trace(env.rank), (), lacked_options=lacked)
    make_comparable(env.device)
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    context = RankContext(
        case=case,
        env=env,
        engine=engine,
        model=_model_of(request.model),
        traits=traits,
        scratch=request.scratch,
        trace=Trace(env.rank),
        reshards=saved_by is not None and saved_by.world_size != case.world_size,
        evaluation_crash=request.evaluation_crash,
        sought=request.sought,
        loose_beside=request.loose_beside,
    )
    check = check_transfer if saved_by else _CHECKS[case.check]
    with context.model.running(), races.watching(False):
        if env.device.type == "cuda" and CHECKS[case.check].bit_for_bit:
            _run_bit_for_bit(check, context)
        elif env.device.type == "cuda" and case.check == "numerics" and not env.emulated:
            _run_again_with_delays(check, context)
        else:
            _run(check, context)
    foreign = traits.foreign_optimizer
    notes = {
        "dropout was turned off": context.model.had_dropout and not case.dropout,
        "the model's own torch.compile was taken off": case.compile == "off" != traits.compiled,
        f"torch.compile was put around the {case.compile} with its default settings": (
            case.compile != "off" != traits.compiled
        ),
        "the model's weights were cast to fp32 first": context.model.was_cast,
        "the model does not run in float64, so its truth is in fp32": not traits.float64,
        f"{case.optimizer} took the place of the model's {foreign}": bool(foreign)
        and case.optimizer != OWN,
        "one rank shards and reduces nothing, so this shows little": case.world_size == 1,
        "every batch gives the model the same gradient, so a wrong reduction may not show": (
            traits.uniform
        ),
    }
    context.trace.notes += [note for note, holds in notes.items() if holds]
    context.trace.notes += engine.config_notes(case) if case.engine_config else ()
    return RankResult(context.trace, stand_ins.in_use(), shares_a_gpu(env.rank))


def _run(check: Callable[[RankContext], None], context: RankContext) -> None:
    """Engines' warnings would bury the verdict, once for each rank. They may explain a crash."""
    with warnings.catch_warnings(record=True) as caught:
        try:
            with unexpected_state_refused(context.case.engine):
                check(context)
        except NothingMoreToLearn:
            context.trace.doubts.append("the run could not go on to its end")
        except Exception:
            for line in dict.fromkeys(str(w.message) for w in caught if w.category is UserWarning):
                print(f"UserWarning: {line}", file=sys.stderr)
            raise


def _run_again_with_delays(check: Callable[[RankContext], None], context: RankContext) -> None:
    """If the engine used a side stream. Both runs go into the one trace."""
    with side_streams(delayed=False) as entered:
        _run(check, context)
    if on_any_rank(bool(entered)):
        context.trace.notes.append("run twice, the second time with its side streams delayed")
        with side_streams(delayed=True):
            _run(check, context)


def _run_bit_for_bit(check: Callable[[RankContext], None], context: RankContext) -> None:
    op = _unrepeatable_op_of(context.model, context.env.device)
    with bit_for_bit(op):
        _run(check, context)
    if op:
        context.trace.notes.append(
            f"{op} has no deterministic kernel, so any attention ran unfused"
        )


@functools.cache
def _unrepeatable_op_of(model: Model, device: torch.device) -> str | None:
    specimen = Specimen(model, model.build(0), device)
    return unrepeatable_op(lambda: specimen.gradients_of(specimen.loss()))
