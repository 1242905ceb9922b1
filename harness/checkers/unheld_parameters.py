"""A parameter that gets a gradient must be in some optimizer."""

from collections.abc import Iterator

from harness.causes import scripts as causes
from harness.checkers.base import Checker, Compared, Need, Note, Result
from harness.events.records import model_prefix
from harness.events.steps import Step
from harness.judge.tensors import holds
from harness.judge.verdict import shortlist


class UnheldParameters(Checker):
    subject = "whether an optimizer holds each parameter"
    events = (Step,)
    needs = (Need.RECORDING,)  # a second optimizer may take its first step much later

    def feed(self, step: Step) -> Iterator[Result]:
        if step.is_skipped:
            return
        with_gradient = {name for began in step.began.values() for name in began.with_gradient}
        unheld = sorted(with_gradient - self.context.run.trained)
        holds_other_tensors = any(event.strays for event in step.stepped)
        meant = set() if holds_other_tensors or not unheld else self._meant_to_rest(unheld)
        if meant:
            yield Note(f"no optimizer holds {shortlist(tuple(unheld))}, which have a gradient")
        cause = causes.in_no_optimizer(holds_other_tensors)
        for name in unheld:
            if name not in meant:
                yield Compared(step.moment, holds("update", name, False, cause), step.ranks)

    def _meant_to_rest(self, names: list[str]) -> set[str]:
        if self.context.offers(Need.BASELINE):
            return set(names) - self.context.baseline.run.trained
        # A teacher is a model that is not trained at all, beside one that is.
        trained_models = {model_prefix(name) for name in self.context.run.trained}
        return {n for n in names if trained_models and model_prefix(n) not in trained_models}
