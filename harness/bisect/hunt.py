"""One bisection: both ends first, then what lies between."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

from harness.bisect.history import History
from harness.bisect.pytest_runs import PASSED, summed_up
from harness.bisect.trials import Trial, Trials
from harness.case import UsageError
from harness.judge.verdict import CannotJudge
from harness.results.drift import distance
from harness.results.record import Record, Standing
from harness.results.symptoms import Symptom, shows_all
from harness.status import Status

_FILES = ("model", "engine", "engine_config")


class Hunt:
    """A version is bad if it diverges as the bad end does, or if a test fails in it.

    With `drift`, so is one that agrees, if its errors are nearer the bad end's.
    """

    def __init__(self, history: History, trials: Trials, drift: bool = False) -> None:
        self._history, self._trials, self._drift = history, trials, drift
        self._reference: Record | None = None
        self._whole_drift = 0.0
        self._records: dict[str, Record] = {}
        self._sought: tuple[Symptom, ...] = ()
        self._telling_tests: set[str] = set()  # a version is good only if these pass in it
        self.other_kinds: dict[str, tuple[Symptom, ...]] = {}  # by version

    def confirm_ends(self, stored: Sequence[Record] = ()) -> None:
        """`stored` holds the good end's result from an earlier run, to measure a drift from."""
        history = self._history
        good = self._end(history.good, "good")
        if not good.is_sound:
            name = history.describe(history.good)
            raise UsageError(f"the good end, {name}, {good.outcome.value}:\n{good.message}")
        self._reference = _counterpart(good, stored) if stored else good
        bad = self._end(history.bad, "bad")
        self._sought = bad.symptoms
        self._telling_tests = _passed(good) & (_passed(bad) if bad.is_sound else {*bad.findings})
        for symptom in self._sought:
            _say(f"  looking for: {symptom}")
        if not bad.is_sound and not self._drift:
            return
        if not self._drift:
            hint = "its errors differ, which --drift would follow"
            if not distance(good, bad) > 0:
                ran_with = ", ".join(map(" ".join, bad.versions.items()))
                hint = "it computes the same bits. Does the case use it?"
                hint = "do the tests import it?" if bad.outcome is Standing.PASSES else hint
                hint += f" It ran with {ran_with}"
            name = history.describe(history.bad)
            raise UsageError(f"the bad end, {name}, {bad.outcome.value}; {hint}")
        if not good.measures:
            raise UsageError("--drift follows what assert_agrees measures, and no test calls it")
        self._whole_drift = distance(self._reference, bad)
        _say(f"the bad end has drifted by {self._whole_drift:.3g} of the bounds")
        if bad.is_sound and not self._whole_drift > 0:
            raise UsageError("the bad end computes just what the good one does: there is no drift")
        if self._has_drifted(good):
            raise UsageError(
                f"here the good end is itself {distance(self._reference, good):.3g} of the bounds "
                "from its stored result, so something else has changed: leave out the folder"
            )

    def search(self) -> list[str]:
        return self._history.search(self._is_bad, _say)

    def verdict_of(self, version: str) -> str:
        """Without its command, which would not run that version, and may name a worktree."""
        message = self._records[version].message if version in self._records else ""
        return message.partition("\n  repeat: ")[0]

    def _end(self, version: str, which: str) -> Record:
        trial = self._try(version, f"the {which} end, ")
        if trial.record is None:
            kind = UsageError if trial.status == Status.WRONG_USAGE else CannotJudge
            name = self._history.describe(version)
            raise kind(f"the {which} end, {name}, gives no verdict:\n{trial.output.strip()}")
        return trial.record

    def _is_bad(self, version: str) -> bool | None:
        record = self._try(version).record
        if record is None:
            return None
        if record.is_sound:
            return None if self._telling_tests - _passed(record) else self._has_drifted(record)
        if self._is_another_kind(record):  # which may hide the one that is sought
            self.other_kinds[version] = record.symptoms
            return None
        return True

    def _is_another_kind(self, record: Record) -> bool:
        if record.outcome is Standing.FAILS:
            return False
        return not (self._sought and shows_all(record.symptoms, self._sought))

    def _has_drifted(self, record: Record) -> bool:
        if not self._drift or self._reference is None:
            return False
        return distance(self._reference, record) > self._whole_drift / 2

    def _try(self, version: str, title: str = "") -> Trial:
        _say(f"{title}{self._history.describe(version)}: ", end="")
        started = time.monotonic()
        trial = self._trials.of(version)
        took = (
            "from before the interruption"
            if trial.resumed
            else f"{time.monotonic() - started:.0f} s"
        )
        if trial.record is None:
            reason = (trial.output.strip().splitlines() or ["no output"])[-1].strip()
            _say(f"cannot be judged ({took}): {reason[:200]}")
            return trial
        record = self._records[version] = trial.record
        if title:
            remark = ""
        elif record.is_sound and (absent := sorted(self._telling_tests - _passed(record))):
            remark = f", but without {absent[0]}"
        elif record.is_sound:
            remark = ", but has drifted" if self._has_drifted(record) else ""
        else:
            remark = " in another way" if self._is_another_kind(record) else ""
        _say(f"{record.outcome.value}{remark} ({took}){trial.output}")
        return trial


def _passed(record: Record) -> set[str]:
    return set(record.case.get(PASSED, ()))


def _counterpart(good: Record, stored: Sequence[Record]) -> Record:
    if tests := _passed(good):
        by_fit = sorted(stored, key=lambda record: record.versions.items() <= good.versions.items())
        found = {record.id: record for record in by_fit if record.is_sound and record.id in tests}
        if not any(record.measures for record in found.values()):
            raise UsageError(f"the stored results hold no measures of {min(tests)}")
        return summed_up(list(found.values()))
    same = [record for record in stored if record.is_sound and _case_of(record) == _case_of(good)]
    if not same:
        raise UsageError(f"the stored results hold no agreeing run of {good.id}")
    return max(same, key=lambda record: record.versions == good.versions)


def _case_of(record: Record) -> dict[str, object]:
    """Without the folders of its files, which differ in a worktree."""
    files = {key: Path(record.case.get(key) or "").name for key in _FILES}
    lines = {
        key: re.sub(r"\S*/", "", record.case.get(key) or "") for key in ("command", "baseline")
    }
    return record.case | files | lines


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, flush=True)
