"""Writes the docs' page on what the full tier covers: `python -m harness.matrix.page FILE`."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from components_to_test.registry import non_distributed_component_funcs
from harness.case import CHECKS, Case, OptionValue, spell
from harness.engines.catalog import BUILT_IN, declarations_of
from harness.engines.trainers import TRAINERS
from harness.ledger.bugs import Bug
from harness.ledger.files import built_in_files, read_ledgers
from harness.ledger.releases import measured
from harness.matrix.mode import plainest_backend
from harness.matrix.tiers import cases_of
from harness.workload.probing import traits_of

INTRODUCTION = """\
# Coverage and known bugs

`make docs` writes this page from the engines and the [ledger](known-bugs.md).

A cell counts the cases of the full tier that run an option's value under a check. In brackets
are those of them that must show a known bug, with the releases in `ci/constraints.txt`, on CPU
ranks or, where a case needs a GPU, on emulated GPUs. The first value of an option is its default.
The bugs of meshes and parallel linears are [listed separately](matrix.md#tensor-parallel-layouts).
"""


def page() -> str:
    models = {name: traits_of(name) for name in non_distributed_component_funcs.names()}
    bugs = read_ledgers(built_in_files())
    lines = [INTRODUCTION]
    for name in BUILT_IN:
        own_bugs = [bug for bug in bugs if name in bug.engines]
        pinned_bugs = [bug for bug in own_bugs if not bug.other_releases]
        cases = cases_of(declarations_of(name), models, "full")
        lines += [f"## {name}", "", *_option_table(name, cases, pinned_bugs), ""]
        if own_bugs:
            lines += [*_bug_table(own_bugs), ""]
    of_trainers = [bug for bug in bugs if TRAINERS.keys() & bug.engines]
    lines += ["## [Trainers](matrix.md#trainers)", "", *_bug_table(of_trainers), ""]
    return "\n".join(lines)


def _row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def _option_table(name: str, cases: Sequence[Case], bugs: Sequence[Bug]) -> Iterator[str]:
    engine = declarations_of(name)
    facts = [
        (
            case.check,
            engine.options_of(case),
            any(bug.must_show(case, plainest_backend(engine, case)) for bug in bugs),
        )
        for case in cases
    ]

    def cells(option: str | None, value: OptionValue | None) -> Iterator[str]:
        for wanted in CHECKS:
            known = [
                has_bug
                for check, options, has_bug in facts
                if check == wanted and (option is None or options[option] == value)
            ]
            yield f"{len(known)} ({sum(known)})" if any(known) else str(len(known))

    yield _row("option", "value", *CHECKS)
    yield _row(*["---"] * (2 + len(CHECKS)))
    yield _row("all cases", "", *cells(None, None))
    for option, values in engine.axes.items():
        for index, value in enumerate(values):
            yield _row("" if index else f"`{option}`", spell(value), *cells(option, value))


def _bug_table(bugs: Sequence[Bug]) -> Iterator[str]:
    yield _row("known bug", "releases", "cause", "evidence")
    yield _row(*["---"] * 4)
    for bug in bugs:
        evidence = [f"[reproducer](../suites/reproducers/{bug.reproducer})"] * bool(bug.reproducer)
        evidence += [f"[report]({bug.link})"] * bool(bug.link)
        yield _row(f"{bug.title} (`{bug.id}`)", _releases(bug), bug.cause, ", ".join(evidence))


def _releases(bug: Bug) -> str:
    if len((own := measured(bug.id)).seen) > 1:
        return f"{bug.its_library}: {own}"
    bounds = sorted(map(str, bug.versions), key=lambda bound: bound[0] == "<")
    return f"`{bug.its_library}{','.join(bounds)}`"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8")
