"""Runs a case with or without one site, and remembers what came of it."""

import json
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.removed_waits.interception import Orders, engine_under
from benchmarks.removed_waits.sites import Line, Site, lines_of, site_at
from harness.case import Case
from harness.run.runner import run_case


class Trial(NamedTuple):
    races: dict[str, str]  # each one's summary, by its two places
    crash: str  # the end of the error, if the run crashed or hung
    reached: list[Site]
    passed_through: list[Site]  # these call a `wait` of the engine's own, which reached a site


def _run(case: Case, removed: Site | None) -> Trial:
    lines = frozenset(Line(removed.file, n) for n in lines_of(removed)) if removed else frozenset()
    races, crash = {}, ""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as log:
        engine = engine_under(Orders(case.engine, Path(log.name), lines))
        try:
            findings = run_case(case, engine, announces=False).verdict.findings
            races = {" and ".join(f.race.places): f.cause for f in findings if f.race}
        except Exception as error:
            crash = f"{type(error).__name__}: {str(error).strip()[-500:]}"
        rows = [] if removed else [json.loads(row) for row in log]
    reached = {site_at(Line(file, number)) for file, number, is_direct in rows if is_direct}
    passed = {site_at(Line(file, number)) for file, number, is_direct in rows if not is_direct}
    return Trial(races, crash, sorted(reached), sorted(passed))


class Trials:
    """With a `file`, a trial that an earlier command has made is not made again."""

    def __init__(self, file: Path | None) -> None:
        self._file, self._lock = file, threading.Lock()
        self._known: dict[tuple[str, Site | None], Trial] = {}
        for row in file.read_text("utf-8").splitlines() if file and file.exists() else ():
            case_id, removed, (races, crash, *lists) = json.loads(row)
            reached, passed = ([Site(*site) for site in sites] for sites in lists)
            self._known[case_id, removed and Site(*removed)] = Trial(races, crash, reached, passed)

    def of(self, case: Case, removed: Site | None = None) -> Trial:
        if (case.id, removed) not in self._known:
            start = time.monotonic()
            trial = self._known[case.id, removed] = _run(case, removed)
            ending = "crashed" if trial.crash else f"{len(trial.races)} races"
            seconds = time.monotonic() - start
            with self._lock:
                print(f"{seconds:.1f} s, {ending}: {case.id} without {removed}", file=sys.stderr)
                if self._file:
                    with self._file.open("a", encoding="utf-8") as file:
                        file.write(json.dumps([case.id, removed, trial]) + "\n")
        return self._known[case.id, removed]
