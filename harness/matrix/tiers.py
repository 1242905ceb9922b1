"""Puts together the cases of the smoke, full and nightly tiers for one engine."""

from collections.abc import Mapping, Sequence

from harness.case import Case
from harness.engines.declarations import Declarations
from harness.ledger.bugs import concerning
from harness.matrix.arrays import FamilyArrays
from harness.matrix.isolated import options_alone, slow_feature_cases
from harness.matrix.mode import Mode, families_of, modes_of, plainest_backend
from harness.matrix.reasons import ChosenCase
from harness.matrix.regressions import regression_cases
from harness.workload.traits import ModelTraits


def choose_cases(
    engine: type[Declarations], models: Mapping[str, ModelTraits], tier: str
) -> list[ChosenCase]:
    """Returns a tier's cases with their reasons, in the order in which they should run.

    Each tier adds to the one below it. A case that is chosen twice keeps its first reason.
    """
    modes = list(modes_of(engine, models))
    if not modes:
        return []
    families = list(families_of(modes))
    arrays = [FamilyArrays(family) for family in families]

    chosen: list[ChosenCase] = []
    for family, family_arrays in zip(families, arrays, strict=True):
        chosen += family_arrays.smoke_cases()
        chosen += slow_feature_cases(family, "smoke")

    if tier in ("full", "nightly"):
        for family, family_arrays in zip(families, arrays, strict=True):
            chosen += family_arrays.grow_to_full()
            chosen += slow_feature_cases(family, "full")
            for mode in family:
                chosen += options_alone(mode)
        chosen += regression_cases(modes, families, others=[case for case, _ in chosen])

    if tier == "nightly":
        for family, family_arrays in zip(families, arrays, strict=True):
            chosen += family_arrays.grow_to_nightly()
            chosen += slow_feature_cases(family, "nightly")

    return _in_running_order(chosen, modes[0])


def cases_of(
    engine: type[Declarations], models: Mapping[str, ModelTraits], tier: str
) -> list[Case]:
    """Returns the cases of `choose_cases` without their reasons."""
    return [case for case, _ in choose_cases(engine, models, tier)]


def _in_running_order(chosen: Sequence[ChosenCase], mode: Mode) -> list[ChosenCase]:
    """Drops duplicates, and groups the cases that can share warm ranks.

    A crash ends its ranks, so a case that is known to crash comes last in its group.
    """
    engine = mode.engine
    by_id: dict[str, ChosenCase] = {}
    for choice in chosen:
        by_id.setdefault(choice.case.id, choice)

    def place(choice: ChosenCase) -> tuple[tuple[str, ...], str, int, bool]:
        case = choice.case
        crashes = bool(concerning(mode.crashes, case, plainest_backend(engine, case)))
        return engine.preload_for(case), engine.pool_for(case), case.world_size, crashes

    return sorted(by_id.values(), key=place)
