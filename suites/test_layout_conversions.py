"""Every conversion between layouts on a 2x2 mesh, forward and backward."""

import math

import pytest
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from harness import DistEnv, Divergence
from suites.layouts import all_layouts, coordinates, part_of, require_equal
from suites.meshes import (
    colossalai_mesh,
    colossalai_spec,
    on_colossalai_mesh,
    on_torch_mesh,
    redistributed,
    torch_mesh,
    torch_placements,
    xfail_if_left_out,
)
from suites.requirements import needs


def numbered(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """No two elements are equal, so any that is misplaced shows."""
    return torch.arange(1.0, math.prod(shape) + 1, device=device).reshape(shape)


def expected_conversions(whole: Tensor, source: str, rank: int) -> dict[str, Tensor]:
    """The value under each target, and what the output gradient `-whole` becomes at the source."""
    expected = {}
    for target in all_layouts(whole.ndim):
        expected[f"to {target}"] = part_of(whole, target, rank)
        expected[f"gradient from {target}"] = part_of(-whole, source, rank)
    return expected


@needs("colossalai")
@on_colossalai_mesh
@pytest.mark.parametrize("source", all_layouts(3))
def test_colossalai(dist_env: DistEnv, source: str) -> None:
    from colossalai.tensor.d_tensor import init_as_dtensor, redistribute

    mesh = colossalai_mesh(dist_env)
    whole = numbered((4, 8, 12), dist_env.device)
    results: dict[str, Tensor] = {}
    for target in all_layouts(whole.ndim):
        part = part_of(whole, source, dist_env.rank).requires_grad_()
        sharded = init_as_dtensor(part, mesh, colossalai_spec(source), whole.shape)
        converted = redistribute(sharded, mesh, colossalai_spec(target))
        (gradient,) = torch.autograd.grad(converted, part, part_of(-whole, target, dist_env.rank))
        results |= {f"to {target}": converted, f"gradient from {target}": gradient}
    require_equal(results, expected_conversions(whole, source, dist_env.rank))


@needs("colossalai")
@on_colossalai_mesh
def test_colossalai_refuses_uneven_sizes(dist_env: DistEnv) -> None:
    from colossalai.tensor.d_tensor import distribute_tensor
    from colossalai.tensor.d_tensor.misc import ShardingNotDivisibleError

    mesh = colossalai_mesh(dist_env)
    for layout in set(all_layouts(2)) - {"RR"}:
        with pytest.raises(ShardingNotDivisibleError):
            distribute_tensor(numbered((5, 3), dist_env.device), mesh, colossalai_spec(layout))


@needs("colossalai")
@on_colossalai_mesh
@pytest.mark.xfail(
    raises=Divergence,
    strict=True,
    reason="LayoutConverter reuses the process groups of an earlier conversion; "
    "see suites/reproducers/colossalai_layout_cache.py",
)
def test_colossalai_shards_over_one_group_after_another(dist_env: DistEnv) -> None:
    from colossalai.tensor.d_tensor import shard_rowwise

    mesh = colossalai_mesh(dist_env)
    whole = numbered((4, 8), dist_env.device)
    require_equal(
        {f"S{axis}R": shard_rowwise(whole, mesh.get_process_group(axis)) for axis in (0, 1)},
        {f"S{axis}R": part_of(whole, f"S{axis}R", dist_env.rank) for axis in (0, 1)},
    )


# A layout, and the mesh axes that it leaves free and along which a sum is still pending.
DTENSOR_SOURCES = [
    pytest.param(layout, pending, id=layout + (f"-partial{pending}" if pending else ""))
    for layout in all_layouts(2)
    for pending in ("", "0", "1", "01")
    if not set(pending) & set(layout)
]


@on_torch_mesh
@pytest.mark.parametrize(("source", "pending"), DTENSOR_SOURCES)
@pytest.mark.parametrize("shape", [(4, 8), (5, 3), (1, 2)], ids=["even", "uneven", "empty-shards"])
def test_dtensor(dist_env: DistEnv, shape: tuple[int, ...], source: str, pending: str) -> None:
    mesh = torch_mesh(dist_env.device)
    whole = numbered(shape, dist_env.device)
    placements = torch_placements(source)
    summand = whole
    for axis in map(int, pending):
        placements[axis] = Partial()
        summand = summand * (3, -2)[coordinates(dist_env.rank)[axis]]  # unequal, and adding up to 1

    results: dict[str, Tensor] = {}
    for target in all_layouts(whole.ndim):
        part = part_of(summand, source, dist_env.rank).requires_grad_()
        sharded = DTensor.from_local(
            part, mesh, placements, shape=whole.shape, stride=whole.stride()
        )
        converted = redistributed(sharded, target).to_local()
        (gradient,) = torch.autograd.grad(converted, part, part_of(-whole, target, dist_env.rank))
        results |= {f"to {target}": converted, f"gradient from {target}": gradient}
    require_equal(results, expected_conversions(whole, source, dist_env.rank))
    xfail_if_left_out(sharded, all_layouts(whole.ndim))
