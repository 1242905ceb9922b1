"""Layouts on the mesh [[0, 1], [2, 3]], and what each rank must hold under one.

A layout has one entry for each tensor dimension: R is replicated, S0 and S1 are split along that
mesh axis, and S01 along axis 0 and then axis 1. Plain torch, so that no library grades itself.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import product

import torch
from torch import Tensor

from harness import Divergence

MESH_SHAPE = (2, 2)


def entries(layout: str) -> list[str]:
    return re.findall(r"R|S\d+", layout)


def mesh_axes(layout: str) -> list[list[int]]:
    """For each tensor dimension, the mesh axes that split it."""
    return [[int(axis) for axis in entry[1:]] for entry in entries(layout)]


def all_layouts(dimensions: int) -> list[str]:
    """Every layout that uses each mesh axis at most once."""
    candidates = map("".join, product(["R", "S0", "S1", "S01"], repeat=dimensions))
    return [layout for layout in candidates if layout.count("0") < 2 and layout.count("1") < 2]


def coordinates(rank: int) -> tuple[int, int]:
    return divmod(rank, MESH_SHAPE[1])


def part_of(whole: Tensor, layout: str, rank: int) -> Tensor:
    """A copy of the rank's part. Of an odd size, the first half gets the extra element."""
    part = whole.detach()
    for dimension, axes in enumerate(mesh_axes(layout)):
        for axis in axes:
            part = part.tensor_split(MESH_SHAPE[axis], dimension)[coordinates(rank)[axis]]
    return part.clone(memory_format=torch.contiguous_format)


def require_equal(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Raise a `Divergence` that names every tensor that is not exactly as expected.

    Call it after the last collective, so that a rank which raises leaves no other waiting.
    """
    assert expected, "nothing to compare"
    assert actual.keys() == expected.keys(), f"got {list(actual)}, expected {list(expected)}"
    differences = [
        f"{name}: {_difference(actual[name], tensor)}"
        for name, tensor in expected.items()
        if not torch.equal(actual[name], tensor)
    ]
    if differences:
        raise Divergence("\n".join(["not this rank's part of the unsharded result", *differences]))


def _difference(actual: Tensor, expected: Tensor) -> str:
    if actual.shape != expected.shape:
        return f"shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
    wrong = (actual != expected).nonzero()
    first = tuple(wrong[0].tolist())
    return (
        f"{len(wrong)} of {expected.numel()} elements differ; "
        f"at {first}, {actual[first].item():g} for {expected[first].item():g}"
    )


def small_integers(shape: Sequence[int], seed: int, device: torch.device) -> Tensor:
    """The same on every rank. Sums and products of these never round, in any order."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-9, 10, tuple(shape), generator=generator).to(device, torch.float32)
