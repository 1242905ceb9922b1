"""Repeats a run up to its first wrong gradient or loss, to find the module in which it begins."""

import contextlib
import dataclasses
from typing import Any

from torch.multiprocessing import ProcessRaisedException

from harness.case import Case, UsageError
from harness.engines.protocol import Engine
from harness.judge.verdict import CannotJudge, Finding
from harness.ranks import RanksError
from harness.run.records import record_of_result
from harness.run.result import Result, announce
from harness.run.runner import run_case

# A second look must not cost the verdict of the first.
_FAILURES = (UsageError, CannotJudge, ProcessRaisedException, RanksError)


def located(result: Result, engine: type[Engine] | None = None, **how: Any) -> Result:
    """`engine` and `how` are as `run_case` got them."""
    case, sought = result.case, result.verdict.first_in_a_pass
    if sought is None or case.judge == "loose":
        return result

    def run(case: Case, sought: Finding | None = None) -> Result:
        return run_case(case, engine, sought=sought, announces=False, **how)

    found = None
    # Rounding can hide a small fault until later layers have enlarged it.
    if case.precision != "fp32" and case.check == "numerics" and not case.engine_config:
        precise = dataclasses.replace(case, precision="fp32")
        with contextlib.suppress(*_FAILURES):
            if again := run(precise).verdict.first_in_a_pass:
                found = run(precise, sought=again).verdict.first_module
                found = found and (found[0], f"{found[1]} (seen in fp32)")
    with contextlib.suppress(*_FAILURES):
        found = found or run(case, sought=sought).verdict.first_module
    if found is None:
        return result
    result = dataclasses.replace(
        result, verdict=dataclasses.replace(result.verdict, first_module=found)
    )
    announce(lambda: record_of_result(result))
    return result
