"""A verdict, with what it was reached on."""

from dataclasses import dataclass

from harness.case import Case
from harness.judge.verdict import CannotJudge, Divergence, Outcome, Verdict
from harness.ranks.devices import EMULATED_GPUS, stand_ins_title

_VERBS = {
    Outcome.AGREES: "agrees with DDP",
    Outcome.DIVERGES: "diverges from DDP",
    Outcome.CANNOT_JUDGE: "cannot be judged",
}
_PLACES = {"nccl": "NCCL on GPUs", "gloo": "gloo on CPU, no GPU", "emulated": EMULATED_GPUS}


@dataclass(frozen=True)
class Result:
    case: Case
    verdict: Verdict
    backend: str
    versions: dict[str, str]  # by library
    stand_ins: tuple[str, ...]
    command: str  # that repeats it
    shares_gpus: bool = False

    def __str__(self) -> str:
        where = _PLACES[self.backend] + ", with ranks that share a GPU" * self.shares_gpus
        versions = ", ".join(f"{library} {version}" for library, version in self.versions.items())
        title = stand_ins_title(self.backend)
        stand_ins = f"; {title} for {'; '.join(self.stand_ins)}" if self.stand_ins else ""
        lines = [*self.verdict.lines(), f"ran with: {where}; {versions}{stand_ins}"]
        if self.verdict.outcome is not Outcome.AGREES:
            lines.append(f"repeat: {self.command}")
        return "\n  ".join([f"{self.case.id} {_VERBS[self.verdict.outcome]}", *lines])

    def require_agreement(self) -> None:
        __tracebackhide__ = True
        if self.verdict.outcome is Outcome.DIVERGES:
            raise Divergence(str(self))
        if self.verdict.outcome is Outcome.CANNOT_JUDGE:
            raise CannotJudge(str(self))
