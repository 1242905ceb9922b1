"""What a case's ranks import ahead. This imports no torch, so that they can begin before it."""

from harness.case import Case
from harness.engines.catalog import declarations_of
from harness.ranks import prestart
from harness.workload import PROBE_IMPORTS, TRANSFORMERS

RANK_IMPORTS = (*PROBE_IMPORTS, "harness.run.on_rank")


def for_the_matrix(engine_imports: tuple[str, ...] = ()) -> tuple[str, ...]:
    """What all engines share comes first, to be imported only once."""
    return (*RANK_IMPORTS, "harness.run.preloaded_models", *engine_imports)


def for_one_case(engine_imports: tuple[str, ...], is_transformer: bool = False) -> tuple[str, ...]:
    """The model's last, since it is known last."""
    model_imports = [TRANSFORMERS] if is_transformer else []
    return (*RANK_IMPORTS, *engine_imports, *model_imports)


def start_with_torch() -> None:
    prestart(PROBE_IMPORTS)
    prestart(RANK_IMPORTS)


def go_on_with_the_engine(case: Case, is_transformer: bool = False) -> None:
    prestart(for_one_case(declarations_of(case.engine).preload_for(case), is_transformer))
