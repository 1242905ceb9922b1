"""Random cases that meet no known bug, on seeds that no tier uses. All must agree."""

import math
import random
import sys
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.running import Run, share, verdicts_of
from components_to_test.registry import non_distributed_component_funcs
from harness.case import Case
from harness.engines.catalog import BUILT_IN, engine_class
from harness.judge.verdict import Outcome
from harness.ledger.bugs import concerning
from harness.matrix.isolated import slow_features_of
from harness.matrix.mode import ROUTE_AXES, Avoid, Mode, modes_of
from harness.workload.probing import traits_of

AXES = {"world_size": range(1, 9), "seed": range(100, 200)}
ROUTES = {**ROUTE_AXES, "resume_world_size": (1, 2, 3, 4)}
ROUTED_SHARE = 0.4


def _correct_case(mode: Mode, draw: random.Random, single_share: float) -> Case | None:
    """A slow value is drawn less often, in proportion to its time."""
    costs = {**mode.costs, "world_size": {size: max(size - 1, 1) ** 1.5 for size in range(1, 9)}}
    costs["world_size"] = {**costs["world_size"], 1: 4}  # which is quick, but shards nothing
    single = draw.choice(slow_features_of(mode)) if draw.random() < single_share else {}
    fixed = {axis: [value] for axis, value in single.items()}
    space = mode.space({**AXES, **fixed}, avoid=Avoid.ALL_BUGS)
    row = {
        axis: draw.choices(values, [1 / costs.get(axis, {}).get(v, 1) for v in values])[0]
        for axis, values in space.axes.items()
    }
    found = space.nearest(row, {"world_size": row["world_size"]})
    if found is None:
        return None
    for axis, values in ROUTES.items() if found["check"] == "checkpoint" else ():
        routed = found | {axis: draw.choice(values)}
        if draw.random() < ROUTED_SHARE and not space.refusal(routed):
            later = mode.case(routed).transferred
            found = found if later and concerning(mode.bugs, later, "gloo") else routed
    return mode.case(found)


def _correct_cases(engine: str, count: int, single_share: float) -> list[Case]:
    models = {name: traits_of(name) for name in non_distributed_component_funcs.names()}
    modes = [replace(mode, runs_on="gloo") for mode in modes_of(engine_class(engine), models)]
    modes, draw = [mode for mode in modes if mode.space().plainest()], random.Random(engine)
    cases: dict[str, Case] = {}
    while modes and len(cases) < count:
        if case := _correct_case(draw.choice(modes), draw, single_share):
            cases[case.id] = case
    return list(cases.values())


def measure(count: int, single_share: float) -> Iterator[tuple[str, str, str]]:
    """That share of the cases has one of the settings or models that the matrix tries singly."""
    for_each = math.ceil(count / len(BUILT_IN))
    cases = [case for engine in BUILT_IN for case in _correct_cases(engine, for_each, single_share)]
    verdicts = verdicts_of([Run(case) for case in cases])
    agreeing = [verdict for verdict in verdicts if verdict and verdict.outcome is Outcome.AGREES]
    for case, verdict in zip(cases, verdicts, strict=True):
        if verdict and verdict.outcome is not Outcome.AGREES:
            print(f"alarm: {case.command}", *verdict.lines(), sep="\n  ", file=sys.stderr)
    loose = [verdict.loose_close for verdict in agreeing if verdict.loose_close is not None]
    judged = len(cases) - verdicts.count(None)
    engines = {case.engine for case in cases}
    sizes = sorted({case.world_size for case in cases})
    yield (
        f"alarms: {len(engines)} engines, world sizes {', '.join(map(str, sizes))}",
        share(judged - len(agreeing), judged),
        f"{share(loose.count(False), len(loose))} numerics runs",
    )
    yield "runs that crashed", share(len(cases) - judged, len(cases)), ""
    closest = max(verdict.closest for verdict in agreeing)
    yield "the closest that a correct run came to its bound", f"{closest:.2f}", ""
