"""Collects the figures of a comparison, and has the judge decide on them."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable

from harness.emulated.race import Race
from harness.judge.decide import decide
from harness.judge.trace import Figure, Moment, Trace
from harness.judge.verdict import Verdict
from harness.scripts.recording import Step

# Within a step, a fault in one of these may bring about those after it.
ORDER = (
    *("weights", "optimizer state", "replicas", "initial weights", "samples", "working weights"),
    *("gradient", "gradient norm", "learning rate", "hyperparameters", "update", "race"),
)


class Sheet:
    def __init__(self, prefix: str = "", ranks: int = 1) -> None:
        """`prefix` is left off the names of tensors."""
        self._prefix, self._traces = prefix, [Trace(rank) for rank in range(ranks)]
        self._unjudged: defaultdict[tuple[str, str], set[int]] = defaultdict(set)

    def add(self, step: Step, figure: Figure, ranks: Iterable[int] = ()) -> None:
        """`ranks` are those that it is wrong on, if it is."""
        figure = figure._replace(tensor=figure.tensor.removeprefix(self._prefix))
        for rank in list(ranks) or [0]:
            self._traces += map(Trace, range(len(self._traces), rank + 1))
            self._traces[rank].figures.append((Moment(step.number, step.situation), [figure]))

    def add_race(self, step: Step, race: Race) -> None:
        self._traces[0].races.append((Moment(step.number, step.situation), race))

    def require(self, quantity: str, names: Iterable[str]) -> None:
        self._traces[0].required |= {(quantity, name.removeprefix(self._prefix)) for name in names}

    def note(self, text: str) -> None:
        self._traces[0].notes.append(text)

    def doubt(self, text: str) -> None:
        self._traces[0].doubts.append(text)

    @property
    def has_doubts(self) -> bool:
        return bool(self._traces[0].doubts)

    def has_fault_in(self, quantity: str) -> bool:
        figures = (f for trace in self._traces for _, own in trace.figures for f in own)
        own = (figure for figure in figures if figure.quantity == quantity)
        return any(not f.error <= f.bound for f in own)

    def leave_out(self, what: str, why: str = "", step: Step | None = None) -> None:
        self._unjudged[what, why] |= {step.number} if step else set()

    def verdict(self) -> Verdict:
        if self._traces[0].doubts:  # which say why, where "never compared" would not
            self._traces[0].required = set()
        verdict = decide(self._traces)
        doubts = tuple(dict.fromkeys(self._traces[0].doubts)) or verdict.doubts
        findings = sorted(verdict.findings, key=lambda f: (f.step, ORDER.index(f.quantity)))
        unjudged = tuple(
            ", ".join(filter(None, (what + _at(steps), why)))
            for (what, why), steps in self._unjudged.items()
        )
        return dataclasses.replace(
            verdict, findings=tuple(findings), doubts=doubts, unjudged=unjudged
        )


def _at(steps: set[int]) -> str:
    return f" at step{'s' * (len(steps) > 1)} {', '.join(map(str, sorted(steps)))}" * bool(steps)
