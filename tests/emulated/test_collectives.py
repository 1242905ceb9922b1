"""The `nccl` groups of emulated GPUs."""

import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from harness import spawn

on_three_ranks = pytest.mark.dist(world_size=3)


@on_three_ranks
def test_each_rank_has_a_gpu_of_its_own(dist_env):
    assert dist_env.device == torch.device("cuda", dist_env.rank)
    assert (dist.get_backend(), dist_env.backend, dist_env.emulated) == ("nccl", "nccl", True)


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


@pytest.mark.dist(world_size=2)
def test_further_groups_start_no_thread_that_polls(dist_env):
    def polling_threads():
        names = [file.read_text() for file in Path("/proc/self/task").glob("*/comm")]
        return names.count("gloo_tcp_loop\n")

    before = polling_threads()
    groups = [dist.new_group() for _ in range(5)]
    assert 0 < polling_threads() <= before
    dist.destroy_process_group(groups.pop(0))
    total = torch.ones(1, device="cuda")
    for group in groups:
        dist.all_reduce(total, group=group)
        dist.destroy_process_group(group)
    assert total.item() == 16


def join_again_and_again(rank, world_size, port):
    torch.cuda.set_device(rank)
    store = dist.TCPStore("127.0.0.1", port, world_size, is_master=rank == 0)
    total = torch.ones(1, device="cuda")
    for late_rank in (0, 1, 0):
        time.sleep(0.1 if rank == late_rank else 0)  # so that its peer could read an old address
        dist.init_process_group("nccl", store=store, rank=rank, world_size=world_size)
        dist.all_reduce(total)
        dist.destroy_process_group()
    return total.item()


def test_groups_may_follow_each_other_on_one_store():
    assert spawn(join_again_and_again, 2) == [8, 8]
