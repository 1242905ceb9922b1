"""Joins the pieces of tensors that ranks hold into whole tensors, in one exchange."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.engines.all_ranks import PICKLED_ELEMENTS, from_all_ranks


class Piece(NamedTuple):
    name: str  # the parameter's
    key: str  # which of the parameter's tensors: "exp_avg", for one
    start: int  # in the flattened whole
    values: Any  # a flat tensor, or a number that holds for the whole, such as a step count


def exchange(pieces: list[Piece], group: Any = None) -> list[list[Piece]]:
    """The pieces of each rank of the group."""
    # Pickling costs by the tensor, so the small pieces travel as one tensor for each dtype.
    apart = []
    by_dtype: dict[torch.dtype, list[Piece]] = {}
    for piece in pieces:
        if isinstance(piece.values, Tensor) and len(piece.values) <= PICKLED_ELEMENTS:
            by_dtype.setdefault(piece.values.dtype, []).append(piece)
        else:
            apart.append(piece)
    bundles = [
        (
            [piece[:3] for piece in alike],
            [len(piece.values) for piece in alike],
            torch.cat([piece.values.cpu() for piece in alike]),
        )
        for alike in by_dtype.values()
    ]
    received = from_all_ranks((apart, bundles), group)
    for unpacked, bundles in received:
        for labels, sizes, flat in bundles:
            for (name, key, start), values in zip(labels, flat.split(sizes), strict=True):
                unpacked.append(Piece(name, key, start, values))
    return [unpacked for unpacked, _ in received]


def join(
    pieces: list[Piece], shapes: Mapping[str, torch.Size], device: torch.device
) -> dict[str, dict[str, Any]]:
    """Whole tensors by name and key. Padding is dropped, and what no piece covers is zero."""
    whole: dict[str, dict[str, Any]] = {}
    for name, key, start, values in pieces:
        entry = whole.setdefault(name, {})
        if not isinstance(values, Tensor):
            entry[key] = values
            continue
        if key not in entry:
            entry[key] = torch.zeros(shapes[name], dtype=values.dtype, device=device)
        target = entry[key].view(-1)[start : start + len(values)]
        target.copy_(values[: len(target)])
    return whole
