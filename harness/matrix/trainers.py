"""The cases of the libraries that own the training loop. Each starts processes anew.

They are too slow for covering arrays, so they are listed by hand.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from harness.case import Case, Options
from harness.engines.trainers import TRAINERS

MODEL = "padded_text"
# Each is run under every strategy. All have padded batches, and accumulate.
_SITUATIONS: tuple[dict[str, Any], ...] = (
    {"precision": "bf16"},
    {"options": {"short_last_step": True}},
    {"check": "checkpoint"},
)


def _case(engine: str, strategy: str, options: Options | None = None, **settings: Any) -> Case:
    options = {"strategy": strategy, **(options or {})}
    return Case(model=MODEL, engine=engine, options=options, accumulate=2, **settings)


def trainer_cases(tier: str) -> list[Case]:
    cases = [_case("accelerate", "ddp")]
    if tier in ("full", "nightly"):
        cases.append(_case("trainer", "ddp", options={"average_tokens": False}))
        cases.append(_case("lightning-trainer", "ddp", check="checkpoint"))
    if tier == "nightly":
        cases += _under_every_strategy()
    return list({case.id: case for case in cases}.values())


def _under_every_strategy() -> Iterator[Case]:
    for engine, trainer in TRAINERS.items():
        for strategy, settings in itertools.product(trainer.axes["strategy"], _SITUATIONS):
            yield _case(engine, str(strategy), **settings)
        for strategy in ("ddp", "deepspeed2"):
            yield _case(engine, strategy, precision="fp16")
