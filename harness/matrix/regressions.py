"""Cases that exist for a known bug, so that the full tier notices when it is fixed or comes back.

Many bugs need three or more settings at once, which pairs reach only by luck. For each entry of
the ledger that no other case must show, the plainest case that does is found from the entry's
conditions. An engine lists in `pinned` the cases that cannot be found in this way, such as those of
bugs that its present release has fixed, or that need values from outside the arrays.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from harness.case import Case
from harness.engines.rules import Condition
from harness.ledger.bugs import SWITCHED_AXES, Bug, concerning
from harness.matrix.isolated import slow_feature_cases
from harness.matrix.mode import ROUTE_AXES, Mode, plainest_backend
from harness.matrix.reasons import ChosenCase, Purpose, Reason
from harness.matrix.space import Axes, Row, Space

_PINNED = Reason(Purpose.REGRESSION, "the engine's declarations list it in `pinned`")


def regression_cases(
    modes: Sequence[Mode], families: Sequence[Sequence[Mode]], others: Sequence[Case]
) -> list[ChosenCase]:
    """Returns what one engine's known bugs need beside `others`, the rest of its full tier."""
    engine = modes[0].engine
    chosen = [ChosenCase(case, _PINNED) for case in engine.pinned if case.model in modes[0].models]
    cases = [*others, *(case for case, _ in chosen)]

    # Each family is searched on its own backend, and all modes for the bugs that only GPUs have.
    searches = [(family, family[0].backend) for family in families]
    searches.append((modes, "emulated"))
    for searched_modes, backend in searches:
        added = list(_for_bugs_not_shown(searched_modes, cases, backend))
        chosen += added
        cases += [case for case, _ in added]
    chosen += _for_bugs_of_slow_features(families, cases)
    return chosen


def _for_bugs_not_shown(
    modes: Sequence[Mode], cases: Sequence[Case], backend: str
) -> Iterator[ChosenCase]:
    engine, bugs = modes[0].engine, modes[0].bugs
    cases_by_bug: dict[str, list[Case]] = {bug.id: [] for bug in bugs}
    for case in cases:
        if backend == "gloo" and engine.needs_gpu(case):
            continue
        met = concerning(bugs, case, backend)
        crashes = [bug for bug in met if bug.crash]
        for bug in crashes or met:  # a crash leaves the other bugs no time to show
            cases_by_bug[bug.id].append(case)

    for bug in bugs:
        meeting = cases_by_bug[bug.id]
        if any(bug.must_show(case, backend) for case in meeting):
            continue
        found = _plainest_case(modes, bug, backend, must_show=True)
        if found is None and not meeting:
            # A race, or the data, decides whether this bug shows. Give it the chance.
            found = _plainest_case(modes, bug, backend, must_show=False)
        if found is not None:
            yield ChosenCase(found, _reason_for(bug, backend))


def _for_bugs_of_slow_features(
    families: Sequence[Sequence[Mode]], cases: Sequence[Case]
) -> Iterator[ChosenCase]:
    """Takes a case from the nightly tier for each bug that needs a feature outside the arrays."""
    engine, unmet = families[0][0].engine, families[0][0].bugs
    for case in cases:
        for backend in ("gloo", "emulated"):
            met = {bug.id for bug in concerning(unmet, case, backend)}
            unmet = [bug for bug in unmet if bug.id not in met]
    if not unmet:
        return
    nightly = [case for family in families for case, _ in slow_feature_cases(family, "nightly")]
    for bug in unmet:
        for case in nightly:
            backend = plainest_backend(engine, case)
            if bug.concerns(case, backend):
                yield ChosenCase(case, _reason_for(bug, backend))
                break


def _reason_for(bug: Bug, backend: str) -> Reason:
    return Reason(Purpose.REGRESSION, f"it is there to show {bug.id} on the {backend} backend")


def _plainest_case(
    modes: Sequence[Mode], bug: Bug, backend: str, *, must_show: bool
) -> Case | None:
    """Finds a case that meets this bug and no other crash, in the first mode that has one."""
    other_crashes = [other for other in modes[0].crashes if other is not bug]
    meets_bug = bug.must_show if must_show else bug.concerns

    def refusal(mode: Mode, row: Row) -> str | None:
        if reason := mode.refusal(row):
            return reason
        case = mode.case(row)
        if crashes := concerning(other_crashes, case, backend):
            return crashes[0].id
        return None if meets_bug(case, backend) else "it does not meet the bug"

    for mode in modes:
        for condition in bug.when:
            axes = _axes_within(mode, condition)
            if not all(axes.values()):
                continue
            if row := Space(axes, functools.partial(refusal, mode)).plainest():
                return mode.case(row)
    return None


def _axes_within(mode: Mode, condition: Condition) -> Axes:
    """Narrows the mode's axes to the values that a condition of the ledger allows."""

    def is_allowed(axis: str, value: Any) -> bool:
        facts = {**mode.options, axis: value is not None if axis in SWITCHED_AXES else value}
        if axis == "model":
            facts |= vars(mode.models[value])
        return all(facts[key] in allowed for key, allowed in condition.items() if key in facts)

    axes = dict(mode.possible)
    for axis, values in ROUTE_AXES.items():
        if axis in condition:
            axes[axis] = values
            axes["check"] = ("checkpoint",)
    return {
        axis: [value for value in values if is_allowed(axis, value)]
        for axis, values in axes.items()
    }
