"""What is stored of one test or case."""

import dataclasses
import enum
import functools
import math
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, TypeVar, get_origin, get_type_hints

from harness.judge.verdict import Finding, Measure
from harness.masking import masked
from harness.results.faults import Fault
from harness.results.known_bugs import KnownBug
from harness.results.run import Run
from harness.results.symptoms import Symptom

FORMAT = 3
WHOLE_RUN, WHOLE_ROW = "the run as a whole", "the row as a whole"
SIGNIFICANT_DIGITS = 6
# Of a case that was run without the options that its releases lack: in a failure, and in a skip.
RAN_WITHOUT = "It was run without what is"
REST_AGREES, REST_IS_KNOWN = (
    f"without that, the case {how}" for how in ("agrees", "meets a known bug")
)

T = TypeVar("T")


class Standing(enum.Enum):
    """The worst first."""

    DAMAGED = "damaged"  # a file that cannot be read; never stored
    DIVERGES = "diverges"
    CRASHES = "crashes"  # or hangs
    FAILS = "fails"  # a test that is no case
    CANNOT_JUDGE = "cannot judge"
    UNFINISHED = "unfinished"  # the run was killed in it
    SKIPPED = "skipped"
    AGREES = "agrees"
    PASSES = "passes"  # a test that is no case


def model_id(model: str) -> str:
    """Of a model that does not load, and so has no case."""
    return f"the model {model}"


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


@dataclass(frozen=True, kw_only=True)
class Record:
    id: str  # a case's own, or else pytest's
    outcome: Standing
    typed_id: str = ""  # the case's id with its files as they were typed, where that differs
    row: str = ""  # which tells environments apart in one set of results
    known: str = ""  # the ledger's entries, or the xfail, that expect this outcome
    bugs: tuple[KnownBug, ...] = ()  # those entries, where a user's own ledger was read
    fits: tuple[str, ...] = ()  # entries that it looks like, which excuses nothing
    stale_ledger: bool = False  # an entry expects a failure that did not come
    message: str = ""
    case: dict[str, Any] = field(default_factory=dict)
    command: str = ""  # that repeats the case
    findings: tuple[str, ...] = ()  # the quantities that are wrong
    symptoms: tuple[Symptom, ...] = ()
    faults: tuple[Fault, ...] = ()  # where and how large each of the symptoms is
    first_module: tuple[str, ...] = ()  # its name, and what is wrong with it
    doubts: tuple[str, ...] = ()  # what the run could not check
    lists_doubts: bool = True  # or else nothing is known of its doubts; never stored
    measures: tuple[Measure, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    backend: str = ""
    devices: str = ""
    host: str = ""
    stand_ins: tuple[str, ...] = ()
    repository: str = ""  # the top folder of the one under test
    commit: str = ""
    uncommitted: bool = False  # its tracked files differed from that commit
    python: str = field(default_factory=platform.python_version)
    time: str = field(default_factory=_now)
    run: Run = field(default_factory=Run)
    left_over: bool = False  # from a run before the one that counts; never stored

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
    def is_damaged(self) -> bool:
        return self.outcome is Standing.DAMAGED

    @property
    def is_of_a_whole(self) -> bool:
        """Of a run, a row, a module or a model, which has a record only while it fails."""
        return not self.devices

    @property
    def severity(self) -> tuple[bool, int]:
        return not (self.is_sound or self.known), -list(Standing).index(self.outcome)

    def with_findings(self, findings: Sequence[Finding]) -> "Record":
        return dataclasses.replace(
            self,
            findings=tuple(dict.fromkeys(finding.quantity for finding in findings)),
            symptoms=tuple(Symptom.of(f.quantity, f.situation, f.diagnosis) for f in findings),
            faults=tuple(map(Fault.of, findings)),
        )

    def without_secrets(self) -> "Record":
        """Masks the fields that can hold a user's command or output."""

        def mask(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: mask(each) for key, each in value.items()}
            if type(value) in (list, tuple):
                return type(value)(map(mask, value))
            return masked(value, self.command) if value and isinstance(value, str) else value

        @functools.cache
        def mask_cause(text: str) -> str:
            # A cause may hold a bare value, which only the message shows to be a secret.
            return text and masked(text, self.command, self.message)

        names = ("id", "typed_id", "known", "message", "case", "command", "doubts", "first_module")
        return dataclasses.replace(
            self,
            symptoms=tuple(symptom.masked_with(mask_cause) for symptom in self.symptoms),
            faults=tuple(fault._replace(cause=mask_cause(fault.cause)) for fault in self.faults),
            **{name: mask(getattr(self, name)) for name in names},
        )

    def to_json(self) -> dict[str, Any]:
        measures = [[*m[:3], _number(m.error), _number(m.bound)] for m in self.measures]
        run = {name: value for name, value in vars(self.run).items() if name != "arrays"}
        stored = {
            "format": FORMAT,
            **vars(self),
            "outcome": self.outcome.value,
            "measures": measures,
            "run": run,
            "symptoms": [symptom.to_json() for symptom in self.symptoms],
            "faults": [fault.to_json() for fault in self.faults],
        }
        del stored["left_over"], stored["lists_doubts"]
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Record":
        """Takes today's format only. `migrated` brings an earlier one up to it."""
        values = {f.name: stored[f.name] for f in dataclasses.fields(cls) if f.name in stored}
        values["outcome"] = Standing(stored["outcome"])
        values["measures"] = [  # a night has millions, with the same few names
            Measure(sys.intern(quantity), sys.intern(tensor), int(step), float(error), float(bound))
            for quantity, tensor, step, error, bound in stored.get("measures", ())
        ]
        values["symptoms"] = list(map(Symptom.from_json, stored.get("symptoms", ())))
        values["faults"] = [Fault.from_json(each) for each in stored.get("faults", ())]
        values["bugs"] = [KnownBug(*map(str, each)) for each in stored.get("bugs", ())]
        values["run"] = _built(Run, dict(stored.get("run", {})))
        record = _built(cls, values)
        texts = [*record.versions.values(), *record.findings, *record.doubts, *record.run.checked]
        texts += [*record.fits, *record.first_module, *record.stand_ins]
        if not all(isinstance(text, str) for text in [*texts, record.case.get("model", "")]):
            raise TypeError("a name or a version is no string")
        return record


def changed_versions(before: Record, after: Record) -> Iterator[tuple[str, str, str]]:
    for library, new in after.versions.items():
        if (old := before.versions.get(library, new)) != new:
            yield library, old, new


def _built(kind: Callable[..., T], stored: dict[str, Any]) -> T:
    """A value of the wrong type is refused here, where its file can still be named."""
    values = {name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()}
    for name, expected in _types_of(kind).items():
        if name in values and not isinstance(values[name], expected):
            raise TypeError(f"{name} is no {expected.__name__}")
    return kind(**values)


@functools.cache
def _types_of(kind: Any) -> dict[str, type]:
    return {name: get_origin(hint) or hint for name, hint in get_type_hints(kind).items()}


def _number(value: float) -> float | str:
    """JSON has no inf and no NaN."""
    return float(f"{value:.{SIGNIFICANT_DIGITS}g}") if math.isfinite(value) else str(value)
