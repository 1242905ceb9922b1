"""What a call of `assert_agrees` leaves in its test's result."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from harness.judge.verdict import Measure
from harness.ranks import notes
from harness.results.record import Record, Symptom

NOTE = "assertion"


class Assertion(NamedTuple):
    """One call, on one rank."""

    rank: int
    name: str
    sizes: list[tuple[str, float, float]]  # by tensor, the error and its bound
    diverges: bool
    cause: str
    agreement: str = ""  # in words, if it agrees
    caught: float = 0.0  # the relative error that those words say would have been caught

    def announce(self) -> None:
        notes.add(NOTE, json.dumps(self))

    @classmethod
    def heard(cls, note: str) -> "Assertion":
        return cls(*json.loads(note))


def with_assertions(record: Record, assertions: Sequence[Assertion]) -> Record:
    """A call's number among those of its name is its step.

    In a test that passes, a divergence was expected, and is left out. Its message has the
    loosest agreement of each name.
    """
    calls: Counter[tuple[int, str]] = Counter()
    worst: dict[tuple[str, str, int], Measure] = {}
    symptoms: dict[str, Symptom] = {}
    for each in assertions:
        calls[each.rank, each.name] += 1
        if each.diverges and record.is_sound:
            continue
        if each.diverges:
            symptoms.setdefault(each.name, Symptom(each.name, "assert_agrees", each.cause))
        for tensor, error, bound in each.sizes:
            new = Measure(each.name, tensor, calls[each.rank, each.name], error, bound)
            old = worst.setdefault(new[:3], new)
            if new.error * old.bound > old.error * new.bound:
                worst[new[:3]] = new
    by_looseness = sorted(assertions, key=lambda each: each.caught)
    agreements = {each.name: each.agreement for each in by_looseness if each.agreement}
    if record.is_sound and agreements:
        lines = [record.message, *sorted(agreements.values())]
        record = replace(record, message="\n".join(lines).strip())
    return replace(
        record,
        measures=(*record.measures, *worst.values()),
        symptoms=(*record.symptoms, *symptoms.values()),
        findings=(*record.findings, *symptoms),
    )
