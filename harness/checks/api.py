"""One case, from what a user says of it."""

from typing import Any

from harness.case import PRECISIONS, Case, Options, require_known, spell
from harness.checks.result import Result
from harness.checks.runner import run_case
from harness.engines.catalog import engine_class
from harness.engines.protocol import refusal_of
from harness.workload.model import find_model
from harness.workload.traits import traits_of


def check(model: str, engine: str, *, options: Options | None = None, **settings: Any) -> Result:
    """Trains `model` under `engine` beside DDP, and raises `Divergence` if they differ.

    `options` are the engine's own, such as ``{"stage": 2}``. `settings` are those of
    `shardcheck check`: check, precision, world_size, accumulate, no_sync, clip, recompute,
    optimizer, two_groups, schedule, seed, judge, checkpoint_form, resume and resume_world_size.
    """
    __tracebackhide__ = True
    result = run_case(make_case(model, engine, options or {}, **settings))
    result.require_agreement()
    return result


def make_case(
    model: str,
    engine: str,
    options: Options,
    *,
    precision: str | None = None,
    optimizer: str | None = None,
    **settings: Any,
) -> Case:
    """Fills in the model's own optimizer, and the highest precision that the engine has."""
    adapter = engine_class(engine)
    chosen = {name: adapter.axes[name][0] for name in adapter.mode_axes}
    for name, value in options.items():
        require_known(f"{engine} option", name, adapter.axes)
        values = {spell(valid).lower(): valid for valid in adapter.axes[name]}
        require_known(f"value of {name}", spell(value).lower(), values)
        chosen[name] = values[spell(value).lower()]

    optimizer = optimizer or find_model(model).optimizer
    cases = [
        Case(
            model=model,
            engine=engine,
            options=chosen,
            precision=candidate,
            optimizer=optimizer,
            **settings,
        )
        for candidate in ([precision] if precision else PRECISIONS)
    ]
    traits = traits_of(model)
    return next((case for case in cases if not refusal_of(adapter, case, traits)), cases[-1])
