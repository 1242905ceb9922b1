"""Writes the docs' page on what the full tier covers: `python -m harness.matrix.page FILE`."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from components_to_test.registry import non_distributed_component_funcs
from harness.case import CHECKS, Case, spell
from harness.engines.catalog import BUILT_IN, declarations_of
from harness.engines.trainers import TRAINERS
from harness.ledger.bugs import Bug, concerning
from harness.ledger.files import built_in_files, read_ledgers
from harness.ledger.releases import measured
from harness.matrix.mode import plainest_backend
from harness.matrix.reasons import ChosenCase, Purpose
from harness.matrix.space import Setting
from harness.matrix.tiers import choose_cases
from harness.workload.probing import traits_of

INTRODUCTION = """\
# Coverage and known bugs

`make docs` writes this page from the engines and the [ledger](known-bugs.md).

In an engine's table, a cell counts the cases of the full tier that run an option's value under a
check. In brackets are those of them that must show a known bug, with the releases in
`ci/constraints.txt`, on CPU ranks or, where a case needs a GPU, on emulated GPUs. The first value
of an option is its default.
The bugs of meshes and parallel linears are [listed separately](matrix.md#tensor-parallel-layouts).

This table counts the same cases by [why the tier has them](matrix.md#why-a-case-is-there).
"""


def full_tiers() -> dict[str, list[ChosenCase]]:
    models = {name: traits_of(name) for name in non_distributed_component_funcs.names()}
    return {name: choose_cases(declarations_of(name), models, "full") for name in BUILT_IN}


def page(tiers: Mapping[str, Sequence[ChosenCase]]) -> str:
    """`tiers` has the full tier of each built-in engine."""
    bugs = read_ledgers(built_in_files())
    lines = [INTRODUCTION, *_purpose_table(tiers), ""]
    for name, chosen in tiers.items():
        engine_bugs = [bug for bug in bugs if name in bug.engines]
        pinned_bugs = [bug for bug in engine_bugs if not bug.other_releases]
        cases = [case for case, _ in chosen]
        lines += [f"## {name}", "", *_option_table(name, cases, pinned_bugs), ""]
        if engine_bugs:
            lines += [*_bug_table(engine_bugs), ""]
    trainer_bugs = [bug for bug in bugs if TRAINERS.keys() & bug.engines]
    lines += ["## [Trainers](matrix.md#trainers)", "", *_bug_table(trainer_bugs), ""]
    return "\n".join(lines)


def _row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def _header(*titles: str) -> list[str]:
    return [_row(*titles), _row(*("---" for _ in titles))]


def _purpose_table(tiers: Mapping[str, Sequence[ChosenCase]]) -> Iterator[str]:
    def counts(chosen: Sequence[ChosenCase]) -> list[str]:
        by_purpose = Counter(reason.purpose for _, reason in chosen)
        return [str(by_purpose[purpose]) for purpose in Purpose] + [str(len(chosen))]

    yield from _header("engine", *(purpose.value for purpose in Purpose), "all")
    for name, chosen in tiers.items():
        yield _row(f"[{name}](#{name})", *counts(chosen))
    yield _row("all", *counts([choice for chosen in tiers.values() for choice in chosen]))


def _option_table(name: str, cases: Sequence[Case], bugs: Sequence[Bug]) -> Iterator[str]:
    engine = declarations_of(name)
    # Both count by check and option value. None stands for any option value.
    all_cases: Counter[tuple[str, Setting | None]] = Counter()
    with_a_bug: Counter[tuple[str, Setting | None]] = Counter()
    for case in cases:
        keys = [(case.check, setting) for setting in (None, *engine.options_of(case).items())]
        all_cases.update(keys)
        backend = plainest_backend(engine, case)
        if any(bug.must_show(case, backend) for bug in concerning(bugs, case, backend)):
            with_a_bug.update(keys)

    def cells(setting: Setting | None) -> Iterator[str]:
        for check in CHECKS:
            total, known = all_cases[check, setting], with_a_bug[check, setting]
            yield f"{total} ({known})" if known else str(total)

    yield from _header("option", "value", *CHECKS)
    yield _row("all cases", "", *cells(None))
    for option, values in engine.axes.items():
        for index, value in enumerate(values):
            yield _row("" if index else f"`{option}`", spell(value), *cells((option, value)))


def _bug_table(bugs: Sequence[Bug]) -> Iterator[str]:
    yield from _header("known bug", "releases", "cause", "evidence")
    for bug in bugs:
        evidence = []
        if bug.reproducer:
            evidence.append(f"[reproducer](../suites/reproducers/{bug.reproducer})")
        if bug.link:
            evidence.append(f"[report]({bug.link})")
        yield _row(f"{bug.title} (`{bug.id}`)", _releases(bug), bug.cause, ", ".join(evidence))


def _releases(bug: Bug) -> str:
    measurements = measured(bug.id)
    if len(measurements.seen) > 1:
        return f"{bug.its_library}: {measurements}"
    bounds = sorted(map(str, bug.versions), key=lambda bound: bound[0] == "<")
    return f"`{bug.its_library}{','.join(bounds)}`"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(full_tiers()), encoding="utf-8")
