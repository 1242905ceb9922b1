"""The driver of `check`: from what its ranks sent back, through the checkers, to a verdict."""

import dataclasses
from collections.abc import Sequence

from harness.checkers.base import Context, Result
from harness.checkers.feeding import add_to_traces, run_checkers, unjudged_in
from harness.checkers.registry import CHECKERS
from harness.events import log
from harness.events.records import StateRead
from harness.events.steps import State
from harness.judge.decide import decide
from harness.judge.trace import Trace
from harness.judge.verdict import Verdict


def verdict_of_traces(traces: Sequence[Trace]) -> Verdict:
    """What needs a check's tensors has been compared on its ranks. The checkers get digests."""
    results = _run_checkers(list(traces))
    if earlier := [trace.earlier for trace in traces if trace.earlier]:
        results += _run_checkers(earlier)
    return dataclasses.replace(decide(traces), unjudged=unjudged_in(results))


def _run_checkers(traces: list[Trace]) -> list[Result]:
    """Adds their results to the traces."""
    by_moment = zip(*(trace.events for trace in traces), strict=False)
    states = (State.of([log.decode(event, StateRead) for event in events]) for events in by_moment)
    results = run_checkers(CHECKERS, states, Context())
    add_to_traces(results, traces)
    return results
