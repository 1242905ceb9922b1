"""Runs `shardcheck check` on one version after another, and keeps each verdict on disk."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import harness
from harness.bisect.history import History, Unusable
from harness.results.record import Record, Standing
from harness.results.store import SUFFIX, read_results

# Not -m, which would put the current folder, maybe the user's checkout, before the version tried.
_CHECK = """
import sys
sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]
from harness.cli.main import main
sys.exit(main())
"""


class Trial(NamedTuple):
    record: Record | None  # None where the case reached no verdict
    output: str = ""
    status: int = 0
    resumed: bool = False


class Trials:
    def __init__(self, history: History, words: list[str], folder: Path) -> None:
        self._history, self._words, self._folder = history, words, folder

    def of(self, version: str) -> Trial:
        kept = self._folder / version
        if kept.exists():
            return Trial(read_results(kept)[0], resumed=True)
        try:
            setup = self._history.set_up(version, self._words)
        except Unusable as error:
            return Trial(None, str(error))
        results = self._folder / "running"
        shutil.rmtree(results, ignore_errors=True)
        path = [*map(str, setup.python_path), *filter(None, [os.environ.get("PYTHONPATH")])]
        installation = str(Path(harness.__file__).parents[1])
        done = subprocess.run(
            [
                sys.executable,
                "-c",
                _CHECK,
                installation,
                "check",
                *setup.words,
                "--results",
                results,
            ],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        record = read_results(results)[0] if any(results.glob(f"*{SUFFIX}")) else None
        if record is None or record.outcome not in (Standing.AGREES, Standing.DIVERGES):
            return Trial(None, (record and record.message) or done.stdout, done.returncode)
        if reason := self._history.mismatch(version, record.versions):
            return Trial(None, reason)
        results.rename(kept)  # only verdicts are kept: what failed may work the next time
        return Trial(record, setup.note)
