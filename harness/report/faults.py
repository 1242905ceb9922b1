"""The faults that a report shows for a result."""

from collections.abc import Iterator

from harness.judge.verdict import Measure
from harness.results.faults import Fault
from harness.results.record import Record, Standing


def is_wrong(measure: Measure) -> bool:
    return not measure.error <= measure.bound < float("inf")


def faults_of(record: Record) -> list[Fault]:
    """Those that no known bug explains come first."""
    if record.outcome is not Standing.DIVERGES:
        return []
    faults = list(record.faults)
    faults += _measured(record, but={fault.quantity for fault in faults})
    # What was wrong before an evaluation pass is no second fault after it.
    wrong = {(f.quantity, f.is_known) for f in faults if (f.step, f.situation) == (1, "training")}
    shown = (
        f
        for f in faults
        if f.details or f.situation != "after evaluating" or (f.quantity, f.is_known) not in wrong
    )
    return sorted(shown, key=lambda fault: fault.is_known)


def _measured(record: Record, but: set[str]) -> Iterator[Fault]:
    """Those of `assert_agrees`, and those that a printed verdict had no room for."""
    for quantity in record.findings:
        steps = (m.step for m in record.measures if m.quantity == quantity and is_wrong(m))
        # A wrong shape has no measure, and its message says it best.
        if quantity not in but and (step := min(steps, default=None)) is not None:
            symptom = next((s for s in record.symptoms if s.quantity == quantity), None)
            if symptom:
                yield Fault(quantity, symptom.situation, step, cause=symptom.cause)
            else:
                yield Fault(quantity, "", step)
