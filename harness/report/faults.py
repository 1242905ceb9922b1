"""A result's faults, also where it was stored without them."""

import re
from collections.abc import Iterator

from harness.judge.verdict import Measure
from harness.results.faults import Fault
from harness.results.record import Record, Standing

# As earlier releases printed a verdict, which is all that they stored of these.
_FIRST = re.compile(
    r"^  first bad: (.+) at step (\d+) \((.+)\), seen on ranks? (\d+(?:, \d+)*)$", re.M
)
_ALSO = re.compile(r"^  also: (.+)$", re.M)
_HEADLINE = re.compile(r"(?:^|, )(.+?) at step (\d+) \((.+?)\)")
_CAUSE = re.compile(r"^  likely cause: (.+)$", re.M)
_MODULE = re.compile(r"^  first module: (.+)\n +(.+)$", re.M)


def is_wrong(measure: Measure) -> bool:
    return not measure.error <= measure.bound < float("inf")


def faults_of(record: Record) -> list[Fault]:
    """Those that no known bug explains come first."""
    if record.outcome is not Standing.DIVERGES:
        return []
    faults = list(record.faults or _printed(record))
    faults += _measured(record, but={fault.quantity for fault in faults})
    # What was wrong before an evaluation pass is no second fault after it.
    wrong = {(f.quantity, f.is_known) for f in faults if (f.step, f.situation) == (1, "training")}
    own = (
        f
        for f in faults
        if f.details or f.situation != "after evaluating" or (f.quantity, f.is_known) not in wrong
    )
    return sorted(own, key=lambda fault: fault.is_known)


def first_module_of(record: Record) -> tuple[str, ...]:
    printed = _MODULE.search(record.message)
    return record.first_module or (printed.groups() if printed else ())


def _printed(record: Record) -> Iterator[Fault]:
    if not (first := _FIRST.search(record.message)):
        return
    cause, ranks = _CAUSE.search(record.message), tuple(map(int, first[4].split(", ")))
    has_size = "\n  error: " in record.message
    yield Fault(first[1], first[3], int(first[2]), cause[1] if cause else "", ranks, has_size)
    causes = {(symptom.quantity, symptom.situation): symptom.cause for symptom in record.symptoms}
    for line in _ALSO.findall(record.message):
        for quantity, step, situation in _HEADLINE.findall(line):
            yield Fault(quantity, situation, int(step), causes.get((quantity, situation), ""))


def _measured(record: Record, but: set[str]) -> Iterator[Fault]:
    """Those of `assert_agrees`, and those that a printed verdict had no room for."""
    for quantity in record.findings:
        steps = (m.step for m in record.measures if m.quantity == quantity and is_wrong(m))
        # A wrong shape has no measure, and its message says it best.
        if quantity not in but and (step := min(steps, default=None)) is not None:
            own = (symptom for symptom in record.symptoms if symptom.quantity == quantity)
            _, situation, cause = next(own, (quantity, "", ""))
            yield Fault(quantity, situation, step, cause)
