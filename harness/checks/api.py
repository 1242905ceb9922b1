"""One case, from what a user says of it."""

import dataclasses
import os
from typing import Any

from torch.multiprocessing import ProcessRaisedException

from harness.case import PRECISIONS, Case, Options, UsageError, require_known, spell
from harness.checks.endings import EvaluationCrashed, said_by_a_rank
from harness.checks.memory import traits_if_it_fits
from harness.checks.result import Result
from harness.checks.runner import run_case
from harness.engines.catalog import engine_class
from harness.engines.protocol import Engine, refusal_of
from harness.judge.verdict import CannotJudge, cannot_replay
from harness.ranks import settings as rank_settings
from harness.ranks.config import BACKENDS, Settings
from harness.workload.probing import traits_of
from harness.workload.traits import ModelTraits
from harness.workload.user_files import BrokenFile

# What the usual timeout allows for: a model's elements times its passes on all ranks.
WORK_IN_A_TIMEOUT = 10**8


def check(
    model: str,
    engine: str,
    *,
    options: Options | None = None,
    backend: str | None = None,
    **settings: Any,
) -> Result:
    """Trains `model` under `engine` beside DDP, and raises `Divergence` if they differ.

    `options` are the engine's own, such as ``{"stage": 2}``. `settings` are those of
    `shardcheck check`: check, precision, world_size, accumulate, no_sync, clip, recompute,
    optimizer, two_groups, schedule, seed, steps, judge, checkpoint_form, resume,
    resume_world_size, full_size, engine_config and mend. Without a `backend`, the run's own holds.
    """
    __tracebackhide__ = True
    require_known("backend", backend := backend or rank_settings.backend, BACKENDS)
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
            return run_case(case, alone=alone, evaluation_crash=crash)
        except ProcessRaisedException as error:
            if reason := said_by_a_rank(error, CannotJudge):
                raise CannotJudge(reason + _offer_of_help(case)) from None
            if crash or not (crash := said_by_a_rank(error, EvaluationCrashed)):
                error.args = (f"{error}{_offer_of_help(case)}",)
                raise


def _offer_of_help(case: Case) -> str:
    mended = dataclasses.replace(case, unmended=False)
    given = engine_class(case.engine).help(mended, traits_of(case.model, case.full_size))
    return f"\nWith --mend we help the engine: {'; '.join(given)}" * bool(case.unmended and given)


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
    settings["options"] = _checked(engine, options)
    no_sync = settings.pop("no_sync", False)  # which may need a config's accumulation
    outline = Case(model=model, engine=engine, **settings)
    traits = traits_if_it_fits(outline)
    if engine_config is not None:
        path = os.fspath(engine_config)
        try:
            settings = adapter.read_config(path, settings, settings["options"], traits.elements)
        except UsageError as error:
            raise BrokenFile(str(error)) from None

    modes = {name: adapter.axes[name][0] for name in adapter.mode_axes}
    settings["options"] = modes | settings["options"]
    if not settings.get("optimizer") and traits.foreign_optimizer:
        raise cannot_replay(f"{model} trains with {traits.foreign_optimizer}")
    settings["optimizer"] = settings.get("optimizer") or traits.own_optimizer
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


def _checked(engine: str, options: Options) -> Options:
    adapter, chosen = engine_class(engine), {}
    for name, value in options.items():
        require_known(f"{engine} option", name, adapter.axes)
        values = {spell(valid).lower(): valid for valid in adapter.axes[name]}
        require_known(f"value of {name}", spell(value).lower(), values)
        chosen[name] = values[spell(value).lower()]
    return chosen


def patience_for(case: Case) -> float:
    """The timeout that the user set, or else one that grows with the case."""
    if rank_settings.timeout is not Settings().timeout:  # an equal one was set all the same
        return rank_settings.timeout
    steps = case.steps if case.check == "numerics" else 10
    work = traits_of(case.model, case.full_size).elements * steps * case.accumulate
    size = max(work * case.most_ranks / WORK_IN_A_TIMEOUT, steps * case.accumulate / 100)
    return rank_settings.timeout * max(1.0, size)


def describe_config(case: Case) -> str:
    assert case.engine_config
    own = [f"{name} {spell(value)}" for name, value in case.options.items() if value is not False]
    own += [case.precision, f"accumulation {case.accumulate}", f"clipping {case.clip or 'off'}"]
    changes = [f"changed: {change}" for change in case.engine_config.changes]
    return "\n  ".join([f"{case.engine_config} gives {', '.join(own)}", *changes])
