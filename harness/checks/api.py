"""One case, from what a user says of it."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from harness.case import PRECISIONS, Case, Options, UsageError, require_known, spell
from harness.checks.memory import require_room
from harness.checks.result import Result
from harness.checks.runner import run_case
from harness.engines.catalog import engine_class
from harness.engines.protocol import refusal_of
from harness.judge.verdict import CannotJudge
from harness.ranks import settings as rank_settings
from harness.ranks.config import Settings
from harness.workload.model import find_model
from harness.workload.traits import traits_of
from harness.workload.user_files import described

T = TypeVar("T")

# What the usual timeout allows for: a model's elements times its passes on all ranks.
WORK_IN_A_TIMEOUT = 10**8


def check(model: str, engine: str, *, options: Options | None = None, **settings: Any) -> Result:
    """Trains `model` under `engine` beside DDP, and raises `Divergence` if they differ.

    `options` are the engine's own, such as ``{"stage": 2}``. `settings` are those of
    `shardcheck check`: check, precision, world_size, accumulate, no_sync, clip, recompute,
    optimizer, two_groups, schedule, seed, steps, judge, checkpoint_form, resume,
    resume_world_size, full_size and engine_config.
    """
    __tracebackhide__ = True
    case = make_case(model, engine, options or {}, **settings)
    if case.engine_config:
        print(describe_config(case))
    with rank_settings.overridden(timeout=patience_for(case)):
        result = run_case(case)
    result.require_agreement()
    return result


def make_case(
    model: str,
    engine: str,
    options: Options,
    *,
    engine_config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Case:
    """Fills in the model's own optimizer, and the highest precision that the engine has."""
    adapter = engine_class(engine)
    settings = {name: value for name, value in settings.items() if value is not None}
    settings["options"] = _checked(engine, options)
    no_sync = settings.pop("no_sync", False)  # which may need a config's accumulation
    outline = Case(model=model, engine=engine, **settings)
    found = _tried(model, lambda: find_model(model, outline.full_size))
    elements = _tried(model, lambda: require_room(outline, found))
    if engine_config is not None:
        elements = elements or traits_of(model).elements
        path = os.fspath(engine_config)
        settings = adapter.read_config(path, settings, settings["options"], elements)
    traits = _tried(model, lambda: traits_of(model, outline.full_size))

    modes = {name: adapter.axes[name][0] for name in adapter.mode_axes}
    settings["options"] = modes | settings["options"]
    settings["optimizer"] = settings.get("optimizer") or found.optimizer
    precisions = [settings.pop("precision")] if "precision" in settings else PRECISIONS
    cases = [
        Case(model=model, engine=engine, precision=precision, no_sync=no_sync, **settings)
        for precision in precisions
    ]
    cases = [adapter.fitted(case, traits) for case in cases]
    return next((case for case in cases if not refusal_of(adapter, case, traits)), cases[-1])


def _checked(engine: str, options: Options) -> Options:
    adapter, chosen = engine_class(engine), {}
    for name, value in options.items():
        require_known(f"{engine} option", name, adapter.axes)
        values = {spell(valid).lower(): valid for valid in adapter.axes[name]}
        require_known(f"value of {name}", spell(value).lower(), values)
        chosen[name] = values[spell(value).lower()]
    return chosen


def _tried(model: str, probe: Callable[[], T]) -> T:
    """Says that a failure in the model's own code came before any engine did."""
    try:
        return probe()
    except (UsageError, CannotJudge):
        raise
    except (Exception, SystemExit) as error:
        hint = ". Its tiny config may be at fault: try --full-size" * model.startswith("hf:")
        raise CannotJudge(
            f"{model} does not train in plain torch, without any engine: {described(error)}{hint}"
        ) from error


def patience_for(case: Case) -> float:
    """The timeout that the user set, or else one that grows with the case."""
    if rank_settings.timeout != Settings().timeout:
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
