"""Builds one row's environment and runs the suites in it."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

import pytest

from harness.nightly.rows import Row
from harness.results.record import Record, Standing
from harness.results.run import Run, new_run_id
from harness.results.store import SUFFIX, Store

INSTALL_TIMEOUT = 3600
LINES_KEPT = 40
WHOLE_ROW = "the row as a whole"


class BrokenRow(Exception):
    """It could not be installed, or pytest did not come to its end."""


def run_row(row: Row, environment: Path, results: Path, arguments: Sequence[str]) -> bool:
    """Whether all passed. What breaks the whole row is stored as a result of its own."""
    # Apart from pytest's, whose results it would otherwise succeed.
    store = Store(results / "row", Run(id=new_run_id()))
    try:
        python = _built(row, environment)
        stored = ["--dist-results", str(results), "--dist-row", row.name]
        command = [python, "-m", "pytest", "-m", "dist", "suites", *stored, *row.pytest, *arguments]
        status = subprocess.run(command, env=_variables(environment)).returncode
        ended = status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        if not ended or not any(results.rglob(f"*{SUFFIX}")):
            raise BrokenRow(f"pytest ended with status {status}: {shlex.join(command)}")
    except BrokenRow as error:
        print(f"the row {row.name} is broken: {error}", flush=True)
        store.put(Record(id=WHOLE_ROW, row=row.name, outcome=Standing.FAILS, message=str(error)))
        return False
    return status == pytest.ExitCode.OK


def _built(row: Row, environment: Path) -> str:
    """pip runs every night, so that --upgrade finds new releases. A changed row starts afresh."""
    python, recipe = str(environment / "bin" / "python"), environment / "row.txt"
    wanted = repr((row.python, row.install))
    if not recipe.exists() or recipe.read_text() != wanted:
        _call([row.python, "-m", "venv", "--clear", str(environment)], environment)
        recipe.write_text(wanted)
    for arguments in row.install:
        print(f"pip install {shlex.join(arguments)}", flush=True)
        _call([python, "-m", "pip", "install", "--quiet", "--no-input", *arguments], environment)
    return python


def _variables(environment: Path) -> dict[str, str]:
    """Nothing of the caller's Python reaches the row, nor the caller's pins."""
    own = ("PYTHONPATH", "PIP_CONSTRAINT")
    inherited = {name: value for name, value in os.environ.items() if name not in own}
    path = os.pathsep.join([str(environment / "bin"), os.environ.get("PATH", "")])
    return inherited | {"PATH": path, "DS_BUILD_OPS": "0"}


def _call(command: list[str], environment: Path) -> None:
    try:
        done = subprocess.run(
            command,
            env=_variables(environment),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=INSTALL_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BrokenRow(f"{shlex.join(command)}: {error}") from None
    if done.returncode:
        last = done.stdout.strip().splitlines()[-LINES_KEPT:]
        raise BrokenRow("\n".join([f"{shlex.join(command)} failed:", *last]))
