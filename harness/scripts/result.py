"""The verdict on a command, and the form in which it is stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from harness.judge.verdict import Outcome
from harness.ledger.bugs import Bug
from harness.ledger.fitting import fitting_script
from harness.results.record import Record, Standing
from harness.run.result import Judged
from harness.scripts.comparison import Comparison

_VERBS = {
    Outcome.AGREES: ("agrees with its baseline", "agrees, as far as shows without a baseline"),
    Outcome.DIVERGES: ("diverges from its baseline", "diverges"),
    Outcome.CANNOT_JUDGE: ("cannot be judged",) * 2,
}
_DEVICES = {
    "gloo": "gloo on CPU (no GPU was used)",
    "emulated": "emulated GPUs (no GPU was used)",
    "nccl": "nccl on GPUs",
}


@dataclass(frozen=True, kw_only=True)
class ScriptResult(Judged):
    comparison: Comparison
    steps: int
    ranks: int
    engine: str
    precision: str
    # For each layout that ran, what the ledger calls it. `engine` is only for people to read.
    engine_settings: tuple[Mapping[str, Any], ...] = ()
    launches: tuple[str, ...] = ()  # what each of them ran
    trainer: str = ""
    uses_tf32: bool = False
    # Lines for --baseline: one process, and then plain data parallelism if the gradient needed it.
    derived_baselines: tuple[str, ...] = ()
    is_a_copy: bool = False  # of the result of the node that has judged

    @property
    def has_a_baseline(self) -> bool:
        is_written = self.comparison.wants_a_baseline and self.comparison.baseline is not None
        return is_written or bool(self.derived_baselines)

    @property
    def headline(self) -> str:
        verb = _VERBS[self.verdict.outcome][not self.has_a_baseline]
        name = self.comparison.name or self.comparison.masked(self.comparison.command)
        return f"{name} {verb} (it ran {', then '.join(self.launches)})"

    @property
    def setting(self) -> str:
        steps, ranks = (
            f"{self.steps} step{'s' * (self.steps != 1)}",
            f"{self.ranks} rank{'s' * (self.ranks > 1)}",
        )
        precision = f"{self.precision} with TF32" if self.uses_tf32 else self.precision
        return f"{steps} of {self.engine} in {precision} on {ranks}; {super().setting}"

    def __str__(self) -> str:
        titles = ("derived baseline", "and for the gradient")
        lines = zip(titles, self.derived_baselines, strict=False)
        derived = "".join(f"\n  {title}: {line}" for title, line in lines)
        verdict, ran_with, rest = super().__str__().rpartition("\n  ran with: ")
        return self.comparison.masked(verdict + derived + ran_with + rest)

    def with_known_bugs(self, bugs: Sequence[Bug]) -> "ScriptResult":
        known = fitting_script(
            bugs,
            self.verdict,
            facts={"precision": self.precision, "world_size": self.ranks, "backend": self.backend},
            engine_settings=self.engine_settings,
            trainer=self.trainer,
            versions=self.versions,
        )
        return replace(self, known=known)

    def record(self) -> Record:
        outline = record_of_comparison(self.comparison, Standing.UNFINISHED, self.backend)
        outline.case.update(engine=self.engine, precision=self.precision)
        return self.filled_in(outline)


def record_of_comparison(
    comparison: Comparison, outcome: Standing, backend: str, message: str = ""
) -> Record:
    """For one that reached no verdict."""
    command = comparison.masked(comparison.command)
    words = command.replace("'", " ").split() or [command]
    model = PurePath(next((word for word in words if word.endswith((".py", ".sh"))), words[0])).name
    asked = {
        "command": command,
        "baseline": comparison.baseline and comparison.masked(comparison.baseline),
        "steps": comparison.steps,
    }
    return Record(
        id=comparison.id,
        outcome=outcome,
        message=message,
        case={"check": "compare", "engine": "script", "model": model, **asked},
        command=comparison.repeat,
        backend=backend,
        devices=_DEVICES[backend],
    )
