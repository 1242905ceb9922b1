"""Exact comparisons of saved, loaded and resumed state."""

from collections.abc import Iterable, Sequence

from harness.causes import Cause
from harness.causes.checkpoints import (
    file_not_the_live_state,
    missing_from_checkpoint,
    unknown_name_in_checkpoint,
)
from harness.judge.snapshot import ParameterLayout
from harness.judge.tensors import Dtypes, Tensors, exact, holds, identical
from harness.judge.trace import Figure


def any_rank_figures(
    quantity: str, actual: Tensors, names: Iterable[str], by_rank: Sequence[Tensors], cause: Cause
) -> list[Figure]:
    """Each tensor must be what some rank held."""

    def held(name: str) -> bool:
        return any(identical(actual.get(name), own[name]) for own in by_rank if name in own)

    return [holds(quantity, name, held(name), cause) for name in names]


def saved_model_figures(
    saved: Tensors,
    plain_names: Sequence[str],
    masters: Tensors,
    layout: ParameterLayout,
    buffers_by_rank: Sequence[Tensors],
    working_dtypes: Dtypes,
) -> list[Figure]:
    """A saved state dict has the plain model's names, and the masters or the working weights."""
    cause = file_not_the_live_state()
    figures = [
        holds("saved names", name, False, missing_from_checkpoint(name))
        for name in plain_names
        if name not in saved
    ]
    for name in saved:
        if name not in plain_names:
            figures.append(holds("saved names", name, False, unknown_name_in_checkpoint(name)))
        elif name in layout.first_names:
            master = masters[layout.first_names[name]]
            expected = master if identical(saved[name], master) else master.to(working_dtypes(name))
            figures += exact("saved weights", saved, {name: expected}, cause)
        else:
            figures += any_rank_figures("saved buffers", saved, [name], buffers_by_rank, cause)
    return figures
