"""Works out, from a DTensor's placements, which of its elements this rank holds."""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from harness.engines.layout_protocol import is_instance
from harness.judge.slices import Region


class _Cut(NamedTuple):
    """What one dimension of a mesh does to a tensor."""

    dimension: int  # of the tensor
    ranks: int
    place: int  # of this rank among them
    # A strided shard first splits the dimension into so many blocks, and takes a part of each.
    blocks: int


def is_dtensor(tensor: Any) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def spec_of(tensor: Any) -> Any:
    """The mesh, placements and whole shape of a DTensor, and None for a plain tensor.

    DDP turns a DTensor into a plain parameter, and notes on it what it was.
    """
    return tensor._spec if is_dtensor(tensor) else getattr(tensor, "_st_info", None)


def is_shard(placement: Any) -> bool:
    """`Placement.is_shard` leaves strided shards out."""
    return hasattr(placement, "dim")


def region_of(tensor: Any, fsdp_axes: Collection[int] = ()) -> Region:
    """Of a DTensor's local part, or of a whole tensor."""
    spec = spec_of(tensor)
    return Region.whole(tensor.shape) if spec is None else region_in(spec, fsdp_axes)


def region_in(spec: Any, fsdp_axes: Collection[int] = ()) -> Region:
    """`fsdp_axes` are the mesh's dimensions along which FSDP2 has cut this rank's shard again."""
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:  # the tensor lives on other ranks
        return Region.whole(spec.shape).part(0, 0)
    cuts: list[_Cut] = []
    for axis, placement in reversed(list(enumerate(spec.placements))):
        if not is_shard(placement):
            continue
        dimension, blocks = placement.dim % len(spec.shape), getattr(placement, "split_factor", 1)
        cut = _Cut(dimension, spec.mesh.size(axis), coordinate[axis], blocks)
        later_shards = math.prod(other.ranks for other in cuts if other.dimension == dimension)
        # Placements apply from left to right. A shard of the later ones' shards is written as a
        # strided one, which is exact only if all are even. So it is cut last, as it really was.
        if axis in fsdp_axes or blocks == later_shards:
            cuts.append(cut._replace(blocks=1))
        else:
            cuts.insert(0, cut)
    return _region(tuple(spec.shape), tuple(cuts))


@functools.lru_cache(maxsize=4096)
def _region(shape: tuple[int, ...], cuts: tuple[_Cut, ...]) -> Region:
    kept: dict[int, list[range]] = {}
    for cut in cuts:
        runs = kept.get(cut.dimension, [range(shape[cut.dimension])])
        blocks = (_chunk(runs, cut.blocks, block) for block in range(cut.blocks))
        kept[cut.dimension] = [
            run for block in blocks for run in _chunk(block, cut.ranks, cut.place)
        ]
    return Region.box(shape, {dimension: runs or [range(0)] for dimension, runs in kept.items()})


def _chunk(runs: Sequence[range], chunks: int, index: int) -> list[range]:
    """As `torch.chunk` cuts the indices that these runs list. The last chunks may be empty."""
    starts = [0, *itertools.accumulate(map(len, runs))]
    size = math.ceil(starts[-1] / chunks)
    first, end = index * size, (index + 1) * size
    parts = (
        run[max(first - start, 0) : max(end - start, 0)]
        for run, start in zip(runs, starts, strict=False)
    )
    return [part for part in parts if part]


def ranks_along(mesh: Any, axes: Collection[int]) -> tuple[int, ...]:
    """This rank and those that differ from it only along these dimensions of the mesh."""
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return ()
    place = tuple(slice(None) if axis in axes else index for axis, index in enumerate(coordinate))
    return tuple(mesh.mesh[place].reshape(-1).tolist())
