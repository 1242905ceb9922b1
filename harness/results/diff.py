"""What changed from one set of results to another."""

import enum
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.masking import how_to_supply
from harness.results.arrays import dropped_ids
from harness.results.drift import distance, drift_of
from harness.results.failures import Difference, differences
from harness.results.next_steps import next_steps
from harness.results.pairing import Test, tests_of
from harness.results.record import (
    RAN_WITHOUT,
    REST_AGREES,
    REST_IS_KNOWN,
    WHOLE_RUN,
    Record,
    Standing,
    changed_versions,
)

_WHY = ("first bad:", "because:", "likely cause:")


class Kind(enum.Enum):
    NEWLY_DIVERGES = "newly diverges"
    NEWLY_FAILS = "newly fails"
    NO_LONGER_RUNS = "no longer runs"
    WORSE = "fails worse than before"
    FAILS_LESS = "fails less than before"
    DRIFTED = "drifted"
    FIXED = "fixed"
    DAMAGED = "cannot be read"


REGRESSIONS = (Kind.NEWLY_DIVERGES, Kind.NEWLY_FAILS, Kind.NO_LONGER_RUNS, Kind.WORSE)
DIFFERENCES_SHOWN = 4
DROPPED = "no longer in the matrix"


class Change(NamedTuple):
    kind: Kind
    name: str
    details: list[str]
    record: Record  # the later one, or the earlier if there is no later
    before: Record | None


class Diff:
    def __init__(self, before: Sequence[Record], after: Sequence[Record]) -> None:
        self.changes: list[Change] = []
        self._others: Counter[str] = Counter()
        self._sound: defaultdict[str, list[Record]] = defaultdict(list)
        self._versions: dict[str, None] = {}
        self._devices: dict[str, None] = {}
        for record in (*before, *after):
            if record.is_sound:
                self._sound[record.id].append(record)
        before_runs, after_runs = ({r.run.id for r in side} for side in (before, after))
        self._copied_runs = before_runs - {""} if after_runs - before_runs else set()
        self._backends = {record.backend for record in (*before, *after)} - {""}
        self._dropped = {
            (row, name)
            for row in {record.row for record in after}
            for name in dropped_ids(
                *([r for r in side if r.row == row] for side in (before, after))
            )
        }
        for record in {r.id: r for r in (*before, *after) if r.is_damaged}.values():
            self._add(Kind.DAMAGED, record, record.message)
        for test in tests_of(*([r for r in side if not r.is_damaged] for side in (before, after))):
            self._judge(test)

    @property
    def has_damage(self) -> bool:
        return any(change.kind is Kind.DAMAGED for change in self.changes)

    @property
    def has_regression(self) -> bool:
        return any(change.kind in REGRESSIONS for change in self.changes)

    def circumstances(self) -> Iterator[str]:
        """What differs between the two, beside their results."""
        if self._versions:
            yield f"versions: {', '.join(self._versions)}"
        yield from (f"ranks: {change}" for change in self._devices)
        if count := self._others[DROPPED]:
            yield f"matrix: shardcheck's own choice of cases changed, and dropped {count}"

    def lines(self) -> Iterator[str]:
        yield from self.circumstances()
        for kind in Kind:
            if changes := [change for change in self.changes if change.kind is kind]:
                yield f"{kind.value} ({len(changes)}):"
            for change in changes:
                yield f"  {change.name}"
                yield from (f"      {detail}" for detail in change.details)
        counts = Counter(change.kind.value for change in self.changes) + self._others
        tally = ", ".join(f"{count} {label}" for label, count in counts.items())
        ending = "INCOMPLETE" if self.has_damage else "no regression"
        yield f"{'REGRESSION' if self.has_regression else ending}: {tally}"

    def _add(self, kind: Kind, record: Record, *details: str, before: Record | None = None) -> None:
        backend = f" on {record.backend}" if record.backend and len(self._backends) > 1 else ""
        said = [text for text in details if text]
        self.changes.append(Change(kind, record.name + backend, said, record, before))

    def _judge(self, test: Test) -> None:
        left_over = [record for record in test.after if record.left_over]
        for before, after in test.pairs():
            if before and after:
                self._note_environments(before, after)
            # Even twice running, such a run has checked too little.
            if after and after.id.startswith(WHOLE_RUN):
                self._add(Kind.NEWLY_FAILS, after, after.message or "it was killed, or still runs")
            elif after and after.run.id in self._copied_runs:
                self._others["not run again"] += 1
            elif after and after.ran:
                self._compare(before, after)
            elif before and before.ran:
                self._lost(before, after or (left_over.pop(0) if left_over else None))
            elif after and after.outcome is Standing.UNFINISHED:
                self._add(Kind.NEWLY_FAILS, after, "the run was killed in it")
            else:
                self._others["not run"] += 1
        for record in left_over:
            self._left_over(test.before, record)

    def _note_environments(self, before: Record, after: Record) -> None:
        row = f" [{after.row}]" if after.row else ""
        for library, old, new in changed_versions(before, after):
            self._versions[f"{library} {old} -> {new}{row}"] = None
        if before.devices and after.devices and before.devices != after.devices:
            self._devices[f"{before.devices} -> {after.devices}{row}"] = None

    def _lost(self, before: Record, after: Record | None) -> None:
        if after is None and before.is_of_a_whole:
            self._others["no longer failing as a whole"] += 1
            return
        if before.key in self._dropped and (after is None or after.left_over):
            self._others[DROPPED] += 1
            return
        if after and not after.left_over and _both_lack_the_same(before, after):
            for words, kind in ((REST_AGREES, Kind.FIXED), (REST_IS_KNOWN, Kind.FAILS_LESS)):
                if words in after.message:
                    was = f"before: {before.outcome.value}"
                    return self._add(kind, after, was, after.message, before=before)
        if after and after.left_over:
            why = f"the latest run left it out; in {_run_of(after)}: {after.outcome.value}"
        else:
            why = (after.message or "the run was killed in it") if after else "it has no result"
        self._add(Kind.NO_LONGER_RUNS, before, why.splitlines()[0], before=before)
        if after:  # it keeps the name under which it ran
            self.changes[-1] = self.changes[-1]._replace(record=after)

    def _left_over(self, before: list[Record], record: Record) -> None:
        """It vouches for nothing. But a run that did not repeat a failure has not cleared it."""
        ran: list[Record | None] = [old for old in before if old.ran]
        if record.is_sound or not all(_is_worse(old, record) for old in ran or [None]):
            self._others["left over from earlier runs"] += 1
            return
        versions = ", ".join(map(" ".join, record.versions.items()))
        where = f"in {_run_of(record)}, with {versions}, which no later run has repeated"
        self._add(_kind_of_failure(record), record, _reason(record), where)

    def _compare(self, before: Record | None, after: Record) -> None:
        before = before if before and before.ran else None
        add = functools.partial(self._add, before=before)
        if after.is_sound and before is None:
            self._others["new"] += 1
        elif after.is_sound and before and not before.is_sound:
            stale = "; the ledger still expects it" if after.stale_ledger else ""
            add(Kind.FIXED, after, f"before: {before.outcome.value}{stale}")
        elif after.is_sound and before and (drift := drift_of(before, after)):
            add(Kind.DRIFTED, after, str(drift), *self._next_steps(before, after, "--drift"))
        elif after.is_sound and before:
            self._others["rounded otherwise" if distance(before, after) > 0 else "unchanged"] += 1
        elif _is_worse(before, after):
            kind = _kind_of_failure(after)
            known = after.known and f"known: {after.known}"
            add(kind, after, _reason(after), known, *self._next_steps(before, after))
        elif before and (changes := sorted(differences(before, after), key=_is_no_worse)):
            kind = Kind.WORSE if changes[0].is_worse else Kind.FAILS_LESS
            words = [change.words for change in changes[:DIFFERENCES_SHOWN]]
            known = after.known and f"known: {after.known}"
            repeat = after.command and f"repeat: {after.command}"
            add(kind, after, *words, known, repeat, *how_to_supply(after.command))
        else:
            self._others["as the ledger says" if after.known else "still failing"] += 1

    def _next_steps(self, before: Record | None, after: Record, *flags: str) -> list[str]:
        # Without a good run of its own, any row in which it is sound gives a good end.
        own = [before] if before and before.is_sound else []
        return next_steps(after, own or self._sound[after.id], *flags)


def _both_lack_the_same(failed: Record, skipped: Record) -> bool:
    """Then the same rest of the case has run in both. Their reasons differ in the release alone."""
    reasons = failed.message.partition(RAN_WITHOUT)[2], skipped.message.rpartition(";")[0]
    before, after = (
        re.sub(r"(?<= )\d\S*", "", text.strip().partition("\n")[0]) for text in reasons
    )
    return bool(before) and before == after


def _is_no_worse(difference: Difference) -> bool:
    return not difference.is_worse


def _is_worse(before: Record | None, after: Record) -> bool:
    if before is None:
        return not after.known
    if before.is_sound:
        return True
    further = before.outcome is not after.outcome or set(after.findings) - set(before.findings)
    return not after.known and bool(further or (before.known and not after.stale_ledger))


def _reason(record: Record) -> str:
    lines = [line.strip() for line in record.message.splitlines() if line.strip()]
    errors = [line.removeprefix("E").strip() for line in lines if line.startswith("E ")]
    why = [line for line in errors or lines if line.startswith(_WHY)] or errors[:1] or lines[-1:]
    return ": ".join([record.outcome.value, *why[:1]])


def _kind_of_failure(record: Record) -> Kind:
    return Kind.NEWLY_DIVERGES if record.outcome is Standing.DIVERGES else Kind.NEWLY_FAILS


def _run_of(record: Record) -> str:
    return record.run.id or f"the run of {record.time}"
