"""A verdict, with what it was reached on."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from harness.case import Case
from harness.judge.verdict import CannotJudge, Divergence, Outcome, Verdict
from harness.masking import how_to_supply, masked
from harness.ranks.devices import EMULATED_GPUS, stand_ins_title
from harness.results.record import Record, Standing
from harness.status import Status

_VERBS = {
    Outcome.AGREES: "agrees with DDP",
    Outcome.DIVERGES: "diverges from DDP",
    Outcome.CANNOT_JUDGE: "cannot be judged",
}
_STATUSES = {
    Outcome.AGREES: Status.OK,
    Outcome.DIVERGES: Status.DIVERGES,
    Outcome.CANNOT_JUDGE: Status.CANNOT_JUDGE,
}
_PLACES = {"nccl": "NCCL on GPUs", "gloo": "gloo on CPU, no GPU", "emulated": EMULATED_GPUS}

# Each is told of every verdict in this process.
listeners: list[Callable[[Record], None]] = []


def announce(record: Callable[[], Record]) -> None:
    for listener in listeners:
        listener(record())


@dataclass(frozen=True, kw_only=True)
class Judged:
    """What the results of `check` and of `compare` share."""

    verdict: Verdict
    backend: str
    versions: dict[str, str]  # by library
    stand_ins: tuple[str, ...]
    command: str  # that repeats it
    shares_gpus: bool = False
    known: tuple[str, ...] = ()  # the ledger's entries that it fits

    @property
    def headline(self) -> str:
        raise NotImplementedError

    @property
    def setting(self) -> str:
        where = _PLACES[self.backend]
        if self.shares_gpus:
            where += ", with ranks that share a GPU"
        versions = ", ".join(f"{library} {version}" for library, version in self.versions.items())
        title = stand_ins_title(self.backend)
        stand_ins = f"; {title} for {'; '.join(self.stand_ins)}" if self.stand_ins else ""
        return f"{where}; {versions}{stand_ins}"

    @property
    def status(self) -> Status:
        return _STATUSES[self.verdict.outcome]

    def __str__(self) -> str:
        known = (f"fits the known bug {bug}" for bug in self.known)
        lines = [*self.verdict.lines(), *known, f"ran with: {self.setting}"]
        if self.verdict.outcome is not Outcome.AGREES:
            lines += [f"repeat: {self.command}", *how_to_supply(masked(self.command))]
        return masked("\n  ".join([self.headline, *lines]), self.command)

    def require_agreement(self) -> None:
        __tracebackhide__ = True
        if self.verdict.outcome is Outcome.DIVERGES:
            raise Divergence(str(self))
        if self.verdict.outcome is Outcome.CANNOT_JUDGE:
            raise CannotJudge(str(self))

    def filled_in(self, outline: Record) -> Record:
        return dataclasses.replace(
            outline.with_findings(self.verdict.findings),
            outcome=Standing(self.verdict.outcome.value),
            message=str(self),
            first_module=self.verdict.first_module or (),
            fits=self.known,
            doubts=self.verdict.doubts,
            measures=self.verdict.measures,
            versions=self.versions,
            devices=outline.devices + ("; but here ranks shared a GPU" if self.shares_gpus else ""),
            stand_ins=self.stand_ins,
        )


@dataclass(frozen=True, kw_only=True)
class Result(Judged):
    case: Case

    @property
    def headline(self) -> str:
        return f"{self.case.id} {_VERBS[self.verdict.outcome]}"
