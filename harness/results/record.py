"""What is stored of one test or case."""

import dataclasses
import enum
import math
import platform
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from harness.judge.verdict import Measure

FORMAT = 1
SIGNIFICANT_DIGITS = 6


class Standing(enum.Enum):
    """The worst first."""

    DIVERGES = "diverges"
    CRASHES = "crashes"  # or hangs
    FAILS = "fails"  # a test that is no case
    CANNOT_JUDGE = "cannot judge"
    UNFINISHED = "unfinished"  # the run was killed in it
    SKIPPED = "skipped"
    AGREES = "agrees"
    PASSES = "passes"  # a test that is no case


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


@dataclass(frozen=True, kw_only=True)
class Record:
    id: str  # a case's own, or else pytest's
    outcome: Standing
    row: str = ""  # which tells environments apart in one set of results
    known: str = ""  # the ledger's entries, or the xfail, that expect this outcome
    stale_ledger: bool = False  # an entry expects a failure that did not come
    message: str = ""
    case: dict[str, Any] = field(default_factory=dict)
    command: str = ""  # that repeats the case
    findings: tuple[str, ...] = ()  # the quantities that are wrong
    measures: tuple[Measure, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    backend: str = ""
    devices: str = ""
    stand_ins: tuple[str, ...] = ()
    python: str = field(default_factory=platform.python_version)
    time: str = field(default_factory=_now)

    @property
    def key(self) -> tuple[str, str]:
        return self.row, self.id

    @property
    def name(self) -> str:
        return f"{self.id} [{self.row}]" if self.row else self.id

    @property
    def is_sound(self) -> bool:
        return self.outcome in (Standing.AGREES, Standing.PASSES)

    @property
    def ran(self) -> bool:
        return self.outcome not in (Standing.SKIPPED, Standing.UNFINISHED)

    @property
    def severity(self) -> tuple[bool, int]:
        return not (self.is_sound or self.known), -list(Standing).index(self.outcome)

    def to_json(self) -> dict[str, Any]:
        measures = [[*m[:3], _number(m.error), _number(m.bound)] for m in self.measures]
        return {"format": FORMAT, **vars(self), "outcome": self.outcome.value, "measures": measures}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Record":
        values = {f.name: stored[f.name] for f in dataclasses.fields(cls) if f.name in stored}
        values["outcome"] = Standing(stored["outcome"])
        values["measures"] = [
            Measure(quantity, tensor, step, float(error), float(bound))
            for quantity, tensor, step, error, bound in stored.get("measures", ())
        ]
        values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
        return cls(**values)


def _number(value: float) -> float | str:
    """JSON has no inf and no NaN."""
    return float(f"{value:.{SIGNIFICANT_DIGITS}g}") if math.isfinite(value) else str(value)
