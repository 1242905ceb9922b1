"""The `nccl` groups of emulated GPUs."""

import pytest
import torch
import torch.distributed as dist

from harness import spawn

on_three_ranks = pytest.mark.dist(world_size=3)


def own(env, *shape):
    return torch.full(shape, env.rank + 1.0, device=env.device)


@on_three_ranks
def test_each_rank_has_a_gpu_of_its_own(dist_env):
    assert dist_env.device == torch.device("cuda", dist_env.rank)
    assert (dist.get_backend(), dist_env.backend, dist_env.emulated) == ("nccl", "nccl", True)


@pytest.mark.parametrize(("op", "expected"), [("SUM", 6), ("AVG", 2), ("MAX", 3), ("PRODUCT", 6)])
@on_three_ranks
def test_reductions(dist_env, op, expected):
    values, share = own(dist_env, 2), own(dist_env, 2)
    dist.all_reduce(values, getattr(dist.ReduceOp, op))
    dist.reduce_scatter_tensor(share, own(dist_env, 3, 2), getattr(dist.ReduceOp, op))
    assert [*values.tolist(), *share.tolist()] == pytest.approx([expected] * 4)


@on_three_ranks
def test_a_premultiplied_sum(dist_env):
    values = own(dist_env, 1)
    dist.all_reduce(values, dist._make_nccl_premul_sum(0.5))
    assert values.item() == 3


@on_three_ranks
def test_uneven_parts(dist_env):
    rank = dist_env.rank
    parts = [own(dist_env, size) for size in range(3)]
    dist.all_gather(parts, own(dist_env, rank))
    assert torch.cat(parts).tolist() == [2, 3, 3]
    share = own(dist_env, rank)
    dist.reduce_scatter(share, [part * (rank + 1) for part in parts])
    assert share.tolist() == [6 * (rank + 1)] * rank
    received = own(dist_env, 3 * rank)
    dist.all_to_all_single(received, own(dist_env, 3), [rank] * 3, [0, 1, 2])
    assert received.tolist() == sorted([1, 2, 3] * rank)


@on_three_ranks
def test_collectives_with_a_root(dist_env):
    is_root = dist_env.rank == 1
    value, parts = own(dist_env, 1), [own(dist_env, 1) for _ in range(3)] if is_root else None
    dist.gather(value, parts, dst=1)
    dist.scatter(value, parts[::-1] if is_root else None, src=1)
    assert value.item() == 3 - dist_env.rank
    dist.reduce(value, dst=1)
    assert value.item() == (6 if is_root else 3 - dist_env.rank)
    dist.broadcast(value, src=1)
    assert value.item() == 6


@on_three_ranks
def test_a_handle_may_be_dropped_or_waited_for_twice(dist_env):
    received = own(dist_env, 1)
    dist.isend(own(dist_env, 1), (dist_env.rank + 1) % 3)
    handle = dist.irecv(received, (dist_env.rank - 1) % 3)
    handle.wait()
    handle.wait()
    assert received.item() == (dist_env.rank - 1) % 3 + 1


@on_three_ranks
def test_a_cpu_tensor_is_refused_unless_the_group_has_gloo_too(dist_env):
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    both = dist.new_group(backend="cpu:gloo,cuda:nccl")
    for values in (torch.ones(1), torch.ones(1).cuda()):
        dist.all_reduce(values, group=both)
        assert values.item() == 3


@on_three_ranks
def test_a_tensor_with_gaps_is_refused(dist_env):
    with pytest.raises(ValueError, match="must be contiguous"):
        dist.all_reduce(own(dist_env, 4)[::2])


def reduce_on_the_first_gpu(rank, world_size, port):
    dist.init_process_group("nccl", f"tcp://127.0.0.1:{port}", rank=rank, world_size=world_size)
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU detected") as caught:
        dist.all_reduce(torch.ones(1).cuda())
    return str(caught.value)


def split_a_bound_group(rank, world_size, port):
    from torch.distributed.device_mesh import init_device_mesh

    device = torch.device("cuda", rank)
    address = f"tcp://127.0.0.1:{port}"
    dist.init_process_group("nccl", address, rank=rank, world_size=world_size, device_id=device)
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("outer", "inner"))
    value = torch.tensor(rank, device=device)
    dist.all_reduce(value, group=mesh.get_group("inner"))
    return value.item()


def test_two_ranks_on_one_gpu_are_refused():
    assert all("rank 0 and rank 1" in said for said in spawn(reduce_on_the_first_gpu, 2))


def test_a_mesh_over_a_group_that_is_bound_to_its_gpu():
    assert spawn(split_a_bound_group, 4) == [1, 1, 5, 5]
