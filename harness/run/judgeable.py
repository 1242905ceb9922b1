"""The models that no engine can be held to, and why."""

from harness.case import OWN, Case
from harness.judge.verdict import CannotJudge, shortlist
from harness.workload.traits import REMEMBERS, ModelTraits

NO_FAULT = "That is no fault of the engine's."


def require_judgeable(case: Case, traits: ModelTraits) -> None:
    __tracebackhide__ = True
    if not traits.repeatable:
        raise CannotJudge(
            f"{case.model} differs from itself run to run: from one seed, and with dropout off, it "
            f"gives two losses for one batch, or two gradients. {NO_FAULT} "
            "Look for random numbers, or a clock, in its builder and its passes."
        )
    if traits.rewrites:
        raise CannotJudge(
            f"{case.model} changes {shortlist(traits.rewrites)} in its own forward pass, so the "
            f"optimizer's step cannot be told from that. {NO_FAULT} Check it without the "
            "clipping, max_norm or moving average that does so."
        )
    if traits.remembers and (case.check != "numerics" or case.recompute):
        raise CannotJudge(f"{case.model} {REMEMBERS}")
    if case.optimizer == OWN and traits.optimizer_fault:
        raise CannotJudge(
            f"{case.model} does not train with its own optimizer in plain torch: "
            f"{traits.optimizer_fault}. Return a class or a function that takes the parameters, or "
            "give --optimizer adamw, adam or sgd."
        )
