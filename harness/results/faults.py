"""A finding as it is stored: where one quantity first went wrong, and by how much."""

from typing import Any, NamedTuple

from harness.judge.verdict import Finding

#: The situation of a race in a test that is no case, and so has no steps.
IN_A_TEST = "in a test"


class Fault(NamedTuple):
    quantity: str
    situation: str
    step: int
    cause: str = ""
    ranks: tuple[int, ...] = ()
    has_size: bool = True  # a yes or no is measured as an error of 1, which means nothing
    is_known: bool = False  # the ledger explains it, in a case that has a new one too
    details: tuple[tuple[str, str], ...] = ()  # of a race, each with its label

    @classmethod
    def of(cls, finding: Finding) -> "Fault":
        has_size = (finding.error, finding.bound) != (1, 0) or any(
            mark.size is not None for mark in finding.marks
        )
        where = finding.quantity, finding.situation, finding.step
        details = tuple(finding.race.details.items()) if finding.race else ()
        return cls(*where, finding.cause, finding.ranks, has_size, details=details)

    def to_json(self) -> dict[str, Any]:
        return self._asdict()

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Fault":
        return cls(
            quantity=str(stored["quantity"]),
            situation=str(stored["situation"]),
            step=int(stored["step"]),
            cause=str(stored["cause"]),
            ranks=tuple(map(int, stored["ranks"])),
            has_size=bool(stored["has_size"]),
            is_known=bool(stored["is_known"]),
            details=tuple((str(label), str(text)) for label, text in stored.get("details", ())),
        )
