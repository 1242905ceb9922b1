"""A pytest run as one verdict: it fails if a test does, and passes if some did and none failed."""

from collections.abc import Sequence

from harness.results.record import WHOLE_RUN, Record, Standing

PASSED = "passed"  # under which a verdict's `case` lists those tests
_FAILURES = (Standing.DIVERGES, Standing.CRASHES, Standing.FAILS, Standing.UNFINISHED)
_LINES_SHOWN = 12


def summed_up(records: Sequence[Record]) -> Record:
    """Its outcome is `cannot judge` after a collection error, or if no test came to a verdict."""
    tests = [record for record in records if not record.is_of_a_whole]
    failed = [t for t in tests if t.stale_ledger or (t.outcome in _FAILURES and not t.known)]
    passed = [test.id for test in tests if test.is_sound]
    uncollected = [r for r in records if r.is_of_a_whole and not r.id.startswith(WHOLE_RUN)]
    if uncollected:
        outcome = Standing.CANNOT_JUDGE
        message = f"{uncollected[0].id} cannot be collected: {_errors(uncollected[0])}"
    elif failed:
        outcome = Standing.FAILS
        more = f", and {len(failed) - 1} more" if len(failed) > 1 else ""
        message = f"{failed[0].id} fails{more}\n{_errors(failed[0])}"
    elif passed:
        outcome, message = Standing.PASSES, f"{len(passed)} passed"
    else:
        outcome = Standing.CANNOT_JUDGE
        message = next((f"{t.id}: {t.outcome.value}: {_errors(t)}" for t in tests), "")
    return Record(
        id="pytest",
        outcome=outcome,
        message=message,
        case={PASSED: passed},
        findings=tuple(test.id for test in failed),
        measures=tuple(m._replace(tensor=f"{t.id} {m.tensor}") for t in tests for m in t.measures),
        versions={library: v for test in tests for library, v in test.versions.items()},
    )


def _errors(record: Record) -> str:
    lines = record.message.splitlines() or ["pytest died in it"]
    errors = [line[1:] for line in lines if line.startswith("E ")] or lines
    return "\n".join(errors[-_LINES_SHOWN:])
