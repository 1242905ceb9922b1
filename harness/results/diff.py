"""What changed from one set of results to another."""

import enum
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from harness.results.drift import distance, drift_of
from harness.results.record import Record, Standing

_WHY = ("first bad:", "because:")


class Kind(enum.Enum):
    NEWLY_DIVERGES = "newly diverges"
    NEWLY_FAILS = "newly fails"
    NO_LONGER_RUNS = "no longer runs"
    DRIFTED = "drifted"
    FIXED = "fixed"


REGRESSIONS = (Kind.NEWLY_DIVERGES, Kind.NEWLY_FAILS, Kind.NO_LONGER_RUNS)


class Change(NamedTuple):
    kind: Kind
    name: str
    details: list[str]


class Diff:
    def __init__(self, before: Sequence[Record], after: Sequence[Record]) -> None:
        self.changes: list[Change] = []
        self._others: Counter[str] = Counter()
        self._agreeing: defaultdict[str, list[Record]] = defaultdict(list)
        for record in (*before, *after):
            if record.outcome is Standing.AGREES:
                self._agreeing[record.id].append(record)
        earlier, later = ({record.key: record for record in side} for side in (before, after))
        self._versions = dict.fromkeys(
            f"{library} {old} -> {new}" + f" [{key[0]}]" * bool(key[0])
            for key in sorted(earlier.keys() & later.keys())
            for library, old, new in _changed_versions(earlier[key], later[key])
        )
        self._devices = dict.fromkeys(
            f"{old} -> {new}" + f" [{key[0]}]" * bool(key[0])
            for key in sorted(earlier.keys() & later.keys())
            if (old := earlier[key].devices) != (new := later[key].devices) and old and new
        )
        for key in sorted(earlier.keys() | later.keys()):
            if key in later and later[key].ran:
                self._compare(earlier.get(key), later[key])
            elif key in earlier and earlier[key].ran:
                self._lost(earlier[key], later.get(key))
            elif key in later and later[key].outcome is Standing.UNFINISHED:
                self._add(Kind.NEWLY_FAILS, later[key], "the run was killed in it")
            else:
                self._others["not run"] += 1

    @property
    def has_regression(self) -> bool:
        return any(change.kind in REGRESSIONS for change in self.changes)

    def lines(self) -> Iterator[str]:
        if self._versions:
            yield f"versions: {', '.join(self._versions)}"
        yield from (f"ranks: {change}" for change in self._devices)
        for kind in Kind:
            if changes := [change for change in self.changes if change.kind is kind]:
                yield f"{kind.value} ({len(changes)}):"
            for change in changes:
                yield f"  {change.name}"
                yield from (f"      {detail}" for detail in change.details)
        counts = Counter(change.kind.value for change in self.changes) + self._others
        tally = ", ".join(f"{count} {label}" for label, count in counts.items())
        yield f"{'REGRESSION' if self.has_regression else 'no regression'}: {tally}"

    def _add(self, kind: Kind, record: Record, *details: str) -> None:
        self.changes.append(Change(kind, record.name, [text for text in details if text]))

    def _lost(self, before: Record, after: Record | None) -> None:
        if after is None and not before.devices:  # a row or a module that failed as a whole
            self._others["no longer failing as a whole"] += 1
            return
        why = "it has no result" if after is None else after.message or "the run was killed in it"
        self._add(Kind.NO_LONGER_RUNS, before, why.splitlines()[0])

    def _compare(self, before: Record | None, after: Record) -> None:
        before = before if before and before.ran else None
        if after.is_sound and before is None:
            self._others["new"] += 1
        elif after.is_sound and before and not before.is_sound:
            stale = "; the ledger still expects it" * after.stale_ledger
            self._add(Kind.FIXED, after, f"before: {before.outcome.value}{stale}")
        elif after.is_sound and before and (drift := drift_of(before, after)):
            self._add(Kind.DRIFTED, after, str(drift), *self._next_steps(before, after, "--drift"))
        elif after.is_sound and before:
            self._others["rounded otherwise" if distance(before, after) > 0 else "unchanged"] += 1
        elif _is_worse(before, after):
            kind = Kind.NEWLY_DIVERGES if after.outcome is Standing.DIVERGES else Kind.NEWLY_FAILS
            known = after.known and f"known: {after.known}"
            self._add(kind, after, _reason(after), known, *self._next_steps(before, after))
        else:
            self._others["as the ledger says" if after.known else "still failing"] += 1

    def _next_steps(self, before: Record | None, after: Record, *flags: str) -> list[str]:
        if not after.command:
            return []
        if after.outcome not in (Standing.DIVERGES, Standing.AGREES):
            return [f"repeat: {after.command}"]
        arguments = shlex.split(after.command)[2:]
        # Without a good run of its own, any row in which the case agrees gives a good end.
        own = [before] if before and before.outcome is Standing.AGREES else []
        for good in own or self._agreeing[after.id]:
            bisections = [
                ["--releases", library, "--good", _public(old), "--bad", _public(new), *flags]
                for library, old, new in _changed_versions(good, after)
                if _is_older(old, new)
            ]
            if bisections:
                commands = (["shardcheck", "bisect", *b, "--", *arguments] for b in bisections)
                return [f"bisect: {shlex.join(command)}" for command in commands]
        over_commits = ["--repo", "PATH", "--good", "COMMIT", "--bad", "HEAD", *flags]
        return [
            f"repeat: {after.command}",
            "no older release is known to agree, so bisect the commits that changed:",
            f"bisect: {shlex.join(['shardcheck', 'bisect', *over_commits, '--', *arguments])}",
        ]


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


def _changed_versions(before: Record, after: Record) -> Iterator[tuple[str, str, str]]:
    for library, new in after.versions.items():
        if (old := before.versions.get(library, new)) != new:
            yield library, old, new


def _is_older(old: str, new: str) -> bool:
    try:
        return Version(_public(old)) < Version(_public(new))
    except InvalidVersion:
        return False


def _public(version: str) -> str:
    return version.partition("+")[0]
