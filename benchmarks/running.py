"""Runs many cases side by side, keeping those that can share warm ranks together."""

import itertools
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from harness.case import Case
from harness.engines.protocol import Engine
from harness.judge.verdict import Verdict
from harness.run.runner import run_case, start_imports

CASES_AT_A_TIME = 2


class Run(NamedTuple):
    case: Case
    engine: type[Engine] | None = None  # if not the one that the case names


def verdicts_of(runs: Sequence[Run]) -> list[Verdict | None]:
    """In the order of `runs`. One that crashed has none, and its error is printed."""

    def ranks_of(index: int) -> tuple[str, int]:
        return runs[index].case.engine, runs[index].case.world_size

    verdicts: list[Verdict | None] = [None] * len(runs)

    def run_all(indices: list[int]) -> None:
        for index in indices:
            try:
                verdicts[index] = run_case(*runs[index], loose_beside=True).verdict
            except Exception as error:
                print(f"crashed: {runs[index].case.command}\n{error}", file=sys.stderr)

    start_imports(run.case for run in runs)
    groups = itertools.groupby(sorted(range(len(runs)), key=ranks_of), ranks_of)
    with ThreadPoolExecutor(CASES_AT_A_TIME) as pool:
        list(pool.map(run_all, [list(group) for _, group in groups]))
    return verdicts


def share(count: int, total: int) -> str:
    return f"{count:,} of {total:,}"
