"""How a case that failed before, and still fails, has changed."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from harness.results.record import Record, Standing
from harness.results.symptoms import shows_all

# A known bug's error is far above rounding, so another machine gives it to within a few percent.
CHANGED_BY = 1.25
_CRASH = re.compile(r"raised \w+|killed by SIG\w+|did not finish")


class Difference(NamedTuple):
    words: str
    is_worse: bool


def differences(before: Record, after: Record) -> Iterator[Difference]:
    if before.outcome is not after.outcome:
        yield Difference(f"before: {before.outcome.value}; now: {after.outcome.value}", True)
        return
    if before.lists_doubts:
        earlier = {doubt.partition(":")[0] for doubt in before.doubts}
        new = (doubt for doubt in after.doubts if doubt.partition(":")[0] not in earlier)
        yield from (Difference(f"no longer checked: {doubt}", True) for doubt in new)
    if after.outcome is Standing.CRASHES and (was := _crash(before)) != _crash(after):
        yield Difference(f"before: {was}; now: {_crash(after)}", True)
    old_errors, new_errors = _errors(before), _errors(after)
    resized = set()
    for key in dict.fromkeys([*new_errors, *old_errors]):
        old, now = old_errors.get(key, 0.0), new_errors.get(key, 0.0)
        if now > CHANGED_BY * old or old > CHANGED_BY * now:
            resized.add(key[0])
            sizes = (f"off by {error:.3g}" if error else "right" for error in (old, now))
            yield Difference("{} at step {} was {}, and is {}".format(*key, *sizes), now > old)
    if not before.symptoms:  # then nothing is known of its kind
        return
    for symptom in after.symptoms:
        if symptom.quantity not in resized and not shows_all(before.symptoms, [symptom]):
            yield Difference(f"of another kind: {symptom}", True)


def _crash(record: Record) -> str:
    """Without what changes from run to run, such as ranks, paths and sizes."""
    found = _CRASH.search(record.message)
    return found[0] if found else "a crash"


def _errors(record: Record) -> dict[tuple[str, int], float]:
    """Of what is out of bounds, by quantity and step."""
    errors: dict[tuple[str, int], float] = defaultdict(float)
    for measure in record.measures:
        if not measure.error <= measure.bound:
            key, error = (measure.quantity, measure.step), measure.error
            errors[key] = math.hypot(errors[key], math.inf if math.isnan(error) else error)
    return errors
