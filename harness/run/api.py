"""One case, from what a user says of it."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from torch.multiprocessing import ProcessRaisedException

from harness.case import PRECISIONS, Case, Options, UsageError, require_known, spell
from harness.engines.catalog import engine_class, name_of
from harness.engines.declarations import refusal_of
from harness.engines.protocol import Engine
from harness.judge.verdict import CannotJudge
from harness.ledger.files import built_in_files, read_ledgers
from harness.ledger.fitting import fitting, fitting_crash
from harness.ranks import RankDied, RanksTimedOut, resolve_backend
from harness.ranks import settings as rank_settings
from harness.ranks.config import BACKENDS, Settings
from harness.run.locating import located
from harness.run.memory import traits_if_it_fits
from harness.run.rank_errors import said_by_a_rank
from harness.run.result import Result
from harness.run.runner import run_case
from harness.training.engine_run import EvaluationCrashed
from harness.workload.probing import traits_of
from harness.workload.traits import ModelTraits
from harness.workload.user_files import BrokenFile

# What the usual timeout allows for: a model's elements times its passes on all ranks.
WORK_IN_A_TIMEOUT = 10**8


def check(
    model: str,
    engine: str | type[Engine],
    *,
    options: Options | None = None,
    backend: str | None = None,
    **settings: Any,
) -> Result:
    """Trains `model` under `engine` beside DDP, and raises `Divergence` if they differ.

    `engine` is a name, `file.py:Class` or a class.
    `options` are the engine's own, such as ``{"stage": 2}``. `settings` are those of
    `shardcheck check`: check, precision, world_size, accumulate, no_sync, clip, recompute,
    optimizer, two_groups, schedule, seed, steps, judge, checkpoint_form, resume,
    resume_world_size, full_size, model_config, init, compile, dropout, engine_config and mend.
    Without a `backend`, the run's own holds.
    """
    __tracebackhide__ = True
    require_known("backend", backend := backend or rank_settings.backend, BACKENDS)
    engine = engine if isinstance(engine, str) else name_of(engine)
    with rank_settings.overridden(backend=backend):
        case = make_case(model, engine, options or {}, **settings)
        if case.engine_config:
            print(describe_config(case))
        with rank_settings.overridden(timeout=patience_for(case)):
            result = run_for_a_user(case)
    result.require_agreement()
    return result


def run_for_a_user(case: Case, alone: bool = False) -> Result:
    """As `run_case`, but a crash in evaluation is reported beside the verdict on training."""
    __tracebackhide__ = True
    crash = None
    while True:
        try:
            result = run_case(case, alone=alone, evaluation_crash=crash)
            if not result.verdict.findings:
                return result
            known = fitting(read_ledgers(built_in_files()), case, result.backend, result.verdict)
            result = dataclasses.replace(result, known=known)
            return located(result, alone=alone, evaluation_crash=crash)
        except ProcessRaisedException as error:
            if reason := said_by_a_rank(error, CannotJudge):
                raise CannotJudge(reason + _offer_of_help(case)) from None
            if crash or not (crash := said_by_a_rank(error, EvaluationCrashed)):
                error.args = (f"{error}{_known_crash(case, error)}{_offer_of_help(case)}",)
                raise
        except (RankDied, RanksTimedOut) as error:
            error.args = (f"{error}{_known_crash(case, error)}",)
            raise


def _known_crash(case: Case, error: BaseException) -> str:
    known = fitting_crash(read_ledgers(built_in_files()), case, resolve_backend(), error)
    return "".join(f"\nfits the known bug {bug}" for bug in known)


def _offer_of_help(case: Case) -> str:
    mended = dataclasses.replace(case, unmended=False)
    given = engine_class(case.engine).help(mended, traits_of(*case.model_key))
    if case.unmended and given:
        return f"\nWith --mend we help the engine: {'; '.join(given)}"
    return ""


def make_case(
    model: str,
    engine: str,
    options: Options,
    *,
    engine_config: str | os.PathLike[str] | None = None,
    mend: bool = False,
    **settings: Any,
) -> Case:
    """Fills in the model's own optimizer, and the highest precision that the engine has.

    Unless asked to `mend` it, the engine runs as a user gets it.
    """
    adapter = engine_class(engine)
    settings = {name: value for name, value in settings.items() if value is not None}
    settings["options"] = adapter.options_from(options)
    config = settings.get("model_config", ())
    if isinstance(config, Mapping):
        config = [
            f"{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in config.items()
        ]
    settings["model_config"] = tuple(config)
    no_sync = settings.pop("no_sync", False)  # which may need a config's accumulation
    outline = Case(model=model, engine=engine, **settings)
    # A config may shard more than the flags say.
    traits = traits_if_it_fits(outline, stage=None if engine_config is None else 3)
    if engine_config is not None:
        path = os.fspath(engine_config)
        try:
            settings = adapter.read_config(path, settings, settings["options"], traits.elements)
        except UsageError as error:
            raise BrokenFile(str(error)) from None

    modes = {name: adapter.axes[name][0] for name in adapter.mode_axes}
    settings["options"] = modes | settings["options"]
    settings["optimizer"] = settings.get("optimizer") or traits.own_optimizer
    if traits.compiled in adapter.compiles and not settings.get("dropout"):
        settings.setdefault("compile", traits.compiled)
    precisions = [settings.pop("precision")] if "precision" in settings else PRECISIONS
    cases = [
        Case(model=model, engine=engine, precision=precision, no_sync=no_sync, **settings)
        for precision in precisions
    ]
    if mend:
        cases = [adapter.fitted(case, traits) for case in cases]
    else:
        cases = [_unmended(adapter, case, traits) for case in cases]
    return next((case for case in cases if not refusal_of(adapter, case, traits)), cases[-1])


def _unmended(adapter: type[Engine], case: Case, traits: ModelTraits) -> Case:
    """Only a case that is then another one says so in its id."""
    bare = dataclasses.replace(case, unmended=True)
    return bare if adapter.help(bare, traits) != adapter.help(case, traits) else case


def patience_for(case: Case) -> float:
    """The timeout that the user set, or else one that grows with the case."""
    if rank_settings.timeout is not Settings().timeout:  # an equal one was set all the same
        return rank_settings.timeout
    steps = case.steps if case.check == "numerics" else 10
    work = traits_of(*case.model_key).elements * steps * case.accumulate
    size = max(work * case.most_ranks / WORK_IN_A_TIMEOUT, steps * case.accumulate / 100)
    return rank_settings.timeout * max(1.0, size)


def describe_config(case: Case) -> str:
    assert case.engine_config
    own = [f"{name} {spell(value)}" for name, value in case.options.items() if value is not False]
    own += [case.precision, f"accumulation {case.accumulate}", f"clipping {case.clip or 'off'}"]
    changes = [f"changed: {change}" for change in case.engine_config.changes]
    return "\n  ".join([f"{case.engine_config} gives {', '.join(own)}", *changes])
