"""Runs `check`, `compare` or pytest on one version after another, and keeps the verdicts."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import harness
from harness.bisect.history import History, Unusable
from harness.bisect.pytest_runs import summed_up
from harness.results.files import write_whole
from harness.results.record import Record, Standing
from harness.results.store import SUFFIX, read_results

SECONDS_TO_END = 30
_NOTE = "note.txt"
# Not -m, which would put the current folder, maybe the user's checkout, before the version tried.
_CHECK = """
import sys
sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]
if sys.argv[1] == "pytest":
    del sys.argv[1]
    from pytest import main
else:
    from harness.cli.main import main
sys.exit(main())
"""
_VERDICTS = (Standing.AGREES, Standing.DIVERGES, Standing.PASSES, Standing.FAILS)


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
        if (earlier := self._record_in(kept)) and not earlier.is_damaged:
            return Trial(earlier, (kept / _NOTE).read_text(encoding="utf-8"), resumed=True)
        shutil.rmtree(kept, ignore_errors=True)
        try:
            setup = self._history.set_up(version, self._words)
        except Unusable as error:
            return Trial(None, str(error))
        results = self._folder / "running"
        shutil.rmtree(results, ignore_errors=True)
        path = [*map(str, setup.python_path), *filter(None, [os.environ.get("PYTHONPATH")])]
        installation = str(Path(harness.__file__).parents[1])
        command = [sys.executable, "-c", _CHECK, installation, *_storing(setup.words, results)]
        status, output = _run(command, path, setup.folder)
        record = self._record_in(results)
        if record is None or record.outcome not in _VERDICTS or (record.is_sound and status):
            record = None if record and record.is_sound else record  # pytest stopped early
            return Trial(None, (record and record.message) or output, status)
        if reason := self._history.mismatch(version, record.versions):
            return Trial(None, reason)
        write_whole(results / _NOTE, setup.note)
        results.rename(kept)  # only verdicts are kept: what failed may work the next time
        return Trial(record, setup.note)

    def _record_in(self, folder: Path) -> Record | None:
        if not any(folder.rglob(f"*{SUFFIX}")):
            return None
        records = read_results(folder)
        damaged = [record for record in records if record.is_damaged]
        return summed_up(records) if self._words[0] == "pytest" and not damaged else records[-1]


def _storing(words: list[str], results: Path) -> list[str]:
    command, *arguments = words
    if command != "pytest":
        return [command, "--results", str(results), *arguments]
    own = ["-p", "pytest_shardcheck", f"--dist-results={results}", "--dist-store-all"]
    return [command, *own, "-o", f"cache_dir={results / 'cache'}", *arguments]


def _run(command: list[str], python_path: list[str], folder: Path | None) -> tuple[int, str]:
    with subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(python_path)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as check:
        try:
            output = check.communicate()[0]
        except KeyboardInterrupt:
            check.terminate()  # killed at once, it would leave its scratch folder
            with contextlib.suppress(subprocess.TimeoutExpired):
                check.communicate(timeout=SECONDS_TO_END)
            raise
        finally:
            check.kill()
    return check.returncode, output
