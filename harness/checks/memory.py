"""Refuses a case that would not fit the machine's memory, before its model has run."""

from harness.case import Case
from harness.judge.verdict import CannotJudge
from harness.ranks.nodes import nodes
from harness.workload.finding import is_built_in
from harness.workload.probing import traits_of
from harness.workload.size import BYTES_AN_ELEMENT_A_RANK, TooLarge, available_bytes
from harness.workload.traits import ModelTraits

GIB = 2**30
BYTES_A_RANK = GIB // 2
BYTES_A_FORKED_RANK = GIB // 8  # with a tiny model, whose libraries it shares with its peers


def traits_if_it_fits(case: Case) -> ModelTraits:
    free, ranks = available_bytes(), -(-case.most_ranks // nodes.count)
    a_rank = BYTES_A_FORKED_RANK if is_built_in(case.model) else BYTES_A_RANK
    if ranks * a_rank > free:
        raise CannotJudge(
            f"{ranks} ranks need about {ranks * a_rank / GIB:,.1f} GiB of memory before any model, "
            f"and {free / GIB:,.1f} GiB are available. Use fewer ranks."
        )
    if is_built_in(case.model):
        return traits_of(case.model)
    check = "checkpoint" if case.judge == "loose" else case.check  # it keeps a second optimizer
    an_element = BYTES_AN_ELEMENT_A_RANK[check]
    most_elements = max((free // ranks - BYTES_A_RANK) // an_element, 1)
    try:
        traits = traits_of(case.model, case.full_size, most_elements)
        if (elements := traits.elements) <= most_elements:
            return traits
    except TooLarge as error:
        elements = error.elements
    needed = ranks * (BYTES_A_RANK + an_element * elements)
    shrink = "leave out --full-size" if case.full_size else "build it smaller"
    raise CannotJudge(
        f"{case.model} is too large for this machine: with its {elements:,} parameters, the "
        f"{case.check} check on {ranks} rank{'s' * (ranks > 1)} needs about "
        f"{needed / GIB:,.1f} GiB of memory, and {free / GIB:,.1f} GiB are available. "
        f"Use fewer ranks, or {shrink}."
    )
