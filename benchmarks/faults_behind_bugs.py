"""Faults planted in cases that the ledger excuses."""

import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks.fault_runs import applying
from benchmarks.running import share
from components_to_test.registry import non_distributed_component_funcs
from harness.case import Case
from harness.engines.catalog import BUILT_IN, engine_class
from harness.engines.protocol import Job
from harness.ledger.bugs import explain, facts_of
from harness.matrix.tiers import cases_of
from harness.run.runner import run_case, start_imports
from harness.workload.objective import Batch
from harness.workload.probing import traits_of


class Fault(NamedTuple):
    """The loss is weighted otherwise than the judge is told."""

    where: str  # "" for everywhere, or "one replica", or "one micro-batch"
    step: int | None  # or at every one
    factor: float


KINDS = [
    ("", -1.0),
    ("", 0.0),
    ("", 2.0),
    ("", 0.75),
    ("one replica", 0.0),
    ("one micro-batch", 0.0),
]


class Faulty:
    """Stands for an engine's class, and builds the real engine with the fault in its loss."""

    def __init__(self, name: str, fault: Fault) -> None:
        self._name, self._fault = name, fault

    def __reduce__(self) -> Any:
        return Faulty, (self._name, self._fault)

    def __getattr__(self, name: str) -> Any:
        return getattr(engine_class(self._name), name)

    def __call__(self, job: Job) -> Any:
        engine, fault = engine_class(self._name)(job), self._fault
        step, of_output = engine.step, job.objective.of_output
        steps_taken = losses = 0

        def counted_step(micro_batches: Sequence[Batch]) -> float | None:
            nonlocal steps_taken, losses
            steps_taken, losses = steps_taken + 1, 0
            return step(micro_batches)

        def weighted(output: Any, label: Any) -> Any:
            nonlocal losses
            losses += 1
            here = {"": True, "one replica": engine.placement.data_rank == 0}
            hit = fault.step in (steps_taken, None) and here.get(fault.where, losses == 1)
            return of_output(output, label) * (fault.factor if hit else 1.0)

        vars(engine).update(step=counted_step)
        vars(job.objective).update(of_output=weighted)
        return engine


def excused_steps(case: Case) -> list[int]:
    """At which the engine's own gradient is wrong."""
    findings = run_case(case).verdict.findings
    return sorted({m.step for f in findings if f.quantity == "gradient" for m in f.marks})


def is_caught(case: Case, fault: Fault) -> bool:
    faulty: Any = Faulty(case.engine, fault)
    explanation = explain(
        run_case(case, faulty).verdict, applying(case), [], facts_of(case, "gloo")
    )
    return bool(explanation.unexplained or explanation.doubts)


def _excused_cases() -> Iterator[Case]:
    """Of the full tier on CPU ranks, where no crash is expected."""
    models = {name: traits_of(name) for name in non_distributed_component_funcs.names()}
    for engine in map(engine_class, BUILT_IN):
        for case in cases_of(engine, models, "full"):
            bugs = applying(case)
            is_excused = any(bug.must_show(case, "gloo") for bug in bugs)
            runs = not engine.needs_gpu(case) and not any(bug.crash for bug in bugs)
            if is_excused and runs and case.judge == "calibrated":
                yield case


def measure(runs: int) -> Iterator[tuple[str, str, str]]:
    draw = random.Random(0)
    cases = sorted(
        draw.sample(list(_excused_cases()), runs), key=lambda c: (c.engine, c.world_size)
    )
    start_imports(cases)
    at_every_step: list[bool] = []
    in_an_excused_step: list[bool] = []
    for case in cases:
        where, factor = draw.choice(KINDS)
        faults = [(Fault(where, None, factor), at_every_step)]
        if excused := excused_steps(case):
            faults.append((Fault(where, draw.choice(excused), factor), in_an_excused_step))
        for fault, outcomes in faults:
            outcomes.append(is_caught(case, fault))
            if not outcomes[-1]:
                print(f"missed: {fault} in {case.id}", file=sys.stderr)
    title = "faults caught in cases that the ledger excuses"
    yield title, share(sum(at_every_step), len(at_every_step)), ""
    title = "the same, planted only in one step whose gradient a known bug makes wrong"
    yield title, share(sum(in_an_excused_step), len(in_an_excused_step)), ""
