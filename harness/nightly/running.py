"""Runs one row: the user's own tests, and then our suites."""

import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.nightly.environments import BrokenRow, Environment, environment_of
from harness.nightly.rows import Row
from harness.results.record import WHOLE_ROW, Record, Standing
from harness.results.run import Run, new_run_id
from harness.results.store import SUFFIX, Store

_PASSED, _TESTS_FAILED = 0, 1  # pytest's statuses
_COMMANDS = {
    "tests": ("-m", "pytest", "-p", "pytest_shardcheck", "--dist-store-all"),
    "suites": ("-m", "harness", "run", "--dist-tier=nightly"),
}


def run_row(row: Row, folder: Path, results: Path, arguments: Sequence[str]) -> bool:
    """Whether all passed. What breaks the whole row is stored as a result of its own."""
    # Apart from pytest's, whose results it would otherwise succeed.
    store = Store(results / "row", Run(id=new_run_id()))
    whole = Record(id=WHOLE_ROW, row=row.name, outcome=Standing.UNFINISHED)
    store.put(whole)  # which stays if the night is cut off
    passed, problems = _run_parts(row, folder, results, arguments)
    if problems:
        message = "\n".join(problems)
        print(f"the row {row.name} is broken: {message}", flush=True)
        store.put(replace(whole, outcome=Standing.FAILS, message=message))
        return False
    store.remove(whole)
    return passed


def _run_parts(
    row: Row, folder: Path, results: Path, arguments: Sequence[str]
) -> tuple[bool, list[str]]:
    """Whether their tests passed, and why any part could not run."""
    try:
        environment = environment_of(row, folder)
    except BrokenRow as error:
        return False, [str(error)]
    passed, problems = True, []
    for part, own in (("tests", row.tests), ("suites", row.suites)):
        if own is None:
            continue
        stored = [f"--dist-results={results / part}", f"--dist-row={row.name}"]
        words = [*_COMMANDS[part], *stored, *own, *arguments]
        try:
            passed &= _passes(environment, words, results / part)
        except BrokenRow as error:
            problems.append(str(error))
    return passed, problems


def _passes(environment: Environment, words: Sequence[str], results: Path) -> bool:
    command = [environment.python, *words]
    try:
        status = subprocess.run(command, env=environment.variables).returncode
    except OSError as error:
        raise BrokenRow(f"{shlex.join(command)}: {error}") from None
    if status not in (_PASSED, _TESTS_FAILED) or not any(results.rglob(f"*{SUFFIX}")):
        raise BrokenRow(f"pytest ended with status {status}: {shlex.join(command)}")
    return status == _PASSED
