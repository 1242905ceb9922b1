"""One case, from what a user says of it."""

import os
from typing import Any

from harness.case import PRECISIONS, Case, Options, require_known, spell
from harness.checks.memory import traits_if_it_fits
from harness.checks.result import Result
from harness.checks.runner import run_case
from harness.engines.catalog import engine_class
from harness.engines.protocol import refusal_of
from harness.ranks import settings as rank_settings
from harness.ranks.config import BACKENDS, Settings
from harness.workload.probing import traits_of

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
    resume_world_size, full_size and engine_config. Without a `backend`, the run's own holds.
    """
    __tracebackhide__ = True
    require_known("backend", backend := backend or rank_settings.backend, BACKENDS)
    with rank_settings.overridden(backend=backend):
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
    traits = traits_if_it_fits(outline)
    if engine_config is not None:
        path = os.fspath(engine_config)
        settings = adapter.read_config(path, settings, settings["options"], traits.elements)

    modes = {name: adapter.axes[name][0] for name in adapter.mode_axes}
    settings["options"] = modes | settings["options"]
    settings["optimizer"] = settings.get("optimizer") or traits.own_optimizer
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
