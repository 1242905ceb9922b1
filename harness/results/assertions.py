"""What a call of `assert_agrees` leaves in its test's result."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from harness import notes
from harness.causes import Cause
from harness.judge.verdict import Measure
from harness.results.record import Record
from harness.results.symptoms import Symptom, cause_from_json, cause_to_json

NOTE = "assertion"


class Assertion(NamedTuple):
    """One call, on one rank."""

    rank: int
    name: str
    sizes: list[tuple[str, float, float]]  # by tensor, the error and its bound
    diverges: bool
    cause: Cause | None
    agreement: str = ""  # in words, if it agrees
    caught: float = 0.0  # the relative error that those words say would have been caught

    def announce(self) -> None:
        notes.add(NOTE, json.dumps(self._asdict() | {"cause": cause_to_json(self.cause)}))

    @classmethod
    def heard(cls, note: str) -> "Assertion":
        fields = json.loads(note)
        return cls(**fields | {"cause": cause_from_json(fields["cause"])})


def with_assertions(record: Record, assertions: Sequence[Assertion]) -> Record:
    """A call's number among those of its name is its step.

    In a test that passes, a divergence was expected, and is left out. Its message has the
    loosest agreement of each name.
    """
    calls: Counter[tuple[int, str]] = Counter()
    worst: dict[tuple[str, str, int], Measure] = {}
    symptoms: dict[str, Symptom] = {}
    for call in assertions:
        calls[call.rank, call.name] += 1
        if call.diverges and record.is_sound:
            continue
        if call.diverges:
            symptoms.setdefault(call.name, Symptom.of(call.name, "assert_agrees", call.cause))
        for tensor, error, bound in call.sizes:
            new = Measure(call.name, tensor, calls[call.rank, call.name], error, bound)
            old = worst.setdefault(new[:3], new)
            if new.error * old.bound > old.error * new.bound:
                worst[new[:3]] = new
    by_looseness = sorted(assertions, key=lambda call: call.caught)
    agreements = {call.name: call.agreement for call in by_looseness if call.agreement}
    if record.is_sound and agreements:
        lines = [record.message, *sorted(agreements.values())]
        record = replace(record, message="\n".join(lines).strip())
    return replace(
        record,
        measures=(*record.measures, *worst.values()),
        symptoms=(*record.symptoms, *symptoms.values()),
        findings=(*record.findings, *symptoms),
    )
