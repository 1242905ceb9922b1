"""What NCCL computes, and what it refuses."""

import pytest
import torch
import torch.distributed as dist

on_two_ranks, on_three_ranks = pytest.mark.dist(world_size=2), pytest.mark.dist(world_size=3)
RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))


def own(env, *shape):
    return torch.full(shape, env.rank + 1.0, device=env.device)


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
def test_all_to_all_splits_within_a_row_before_torch_2_14(dist_env):
    sent = torch.arange(3.0, device="cuda")[None] + 10 * dist_env.rank
    received = torch.empty_like(sent)
    if torch.__version__ >= (2, 14):
        with pytest.raises(RuntimeError, match="does not divide equally"):
            dist.all_to_all_single(received, sent)
    else:
        dist.all_to_all_single(received, sent)
        assert (received - dist_env.rank).tolist() == [[0, 10, 20]]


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
def test_a_cpu_tensor_is_refused_unless_the_group_has_gloo_too(dist_env):
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    both = dist.new_group(backend="cpu:gloo,cuda:nccl")
    for values in (torch.ones(1), torch.ones(1).cuda()):
        dist.all_reduce(values, group=both)
        assert values.item() == 3


@on_two_ranks
def test_a_bf16_premultiplied_sum_is_zero_before_torch_2_14(dist_env):
    values = own(dist_env, 2).bfloat16()
    dist.all_reduce(values, dist._make_nccl_premul_sum(0.5))
    assert values.tolist() == [0 if RELEASE < (2, 14) else 1.5] * 2


@pytest.mark.dist(world_size=1)
def test_one_rank_leaves_the_last_element_unscaled_before_torch_2_12(dist_env):
    values = own(dist_env, 8192 + 5)  # three blocks of 2,732, and one over
    dist.all_reduce(values, dist._make_nccl_premul_sum(0.5))
    assert values[-2:].tolist() == [0.5, 1 if RELEASE < (2, 12) else 0.5]


@on_two_ranks
def test_reduce_scatter_reads_memory_and_not_the_tensor(dist_env):
    transposed, share = torch.arange(4.0, device=dist_env.device).view(2, 2).t(), own(dist_env, 2)
    dist.reduce_scatter_tensor(share, transposed)
    assert share.tolist() == [[0, 2], [4, 6]][dist_env.rank]


@on_two_ranks
def test_a_list_of_even_parts_is_copied_as_tensors(dist_env):
    columns = torch.zeros(2, 2, device=dist_env.device)
    future = dist.all_gather([*columns.t()], own(dist_env, 2), async_op=True).get_future()
    assert future.wait()[0].tolist() == [[1, 1], [2, 2]]
    assert columns.tolist() == [[1, 2], [1, 2]]


@on_two_ranks
def test_ranks_with_different_memory_formats_mix_up_their_elements(dist_env):
    values = torch.arange(4.0, device=dist_env.device).view(1, 2, 1, 2)
    if dist_env.rank == 1:
        values = values.contiguous(memory_format=torch.channels_last)
    dist.all_reduce(values)
    assert values.flatten().tolist() == [0, 3, 3, 6]


@pytest.mark.skipif(RELEASE >= (2, 15), reason="torch refuses it from 2.15")
@on_two_ranks
def test_a_send_takes_the_order_of_memory(dist_env):
    values = torch.arange(4.0, device=dist_env.device).view(2, 2)
    if dist_env.rank == 0:
        dist.send(values.t(), 1)
    else:
        dist.recv(values.zero_(), 0)
        assert values.tolist() == [[0, 1], [2, 3]]


@on_three_ranks
def test_a_handle_may_be_dropped_or_waited_for_twice(dist_env):
    rank, received = dist_env.rank, own(dist_env, 1)
    dist.barrier()
    if rank == 0:
        dist.isend(own(dist_env, 1), 2)
    if rank == 2:
        handle = dist.irecv(received, 0)
        handle.wait()
        handle.wait()
        assert received.item() == 1


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="cuda")


def peer():
    return 1 - dist.get_rank()


REFUSED = {
    "gaps": (lambda: dist.all_reduce(ones(4)[::2]), "must be contiguous"),
    "a transposed broadcast": (lambda: dist.broadcast(ones(2, 2).t(), 0), "must be contiguous"),
    "a transposed all-gather": (
        lambda: dist.all_gather_into_tensor(ones(4, 2), ones(2, 2).t()),
        "must be contiguous",
    ),
    "a send with gaps": (lambda: dist.send(ones(8)[::2], peer()), "and dense|must be contiguous"),
    "int16": (lambda: dist.broadcast(ones(2, dtype=torch.int16), 0), "(?i)not supported|unsupp"),
    "an average of bools": (
        lambda: dist.all_reduce(ones(2, dtype=torch.bool), dist.ReduceOp.AVG),
        "AVG with boolean",
    ),
    "a bitwise and": (lambda: dist.all_reduce(ones(2).int(), dist.ReduceOp.BAND), "BAND"),
    "premultiplied integers": (
        lambda: dist.all_reduce(ones(2).int(), dist._make_nccl_premul_sum(2.0)),
        "PreMulSum Data type",
    ),
    "a share of the wrong size": (
        lambda: dist.reduce_scatter_tensor(ones(3), ones(4)),
        "world.size",
    ),
    "splits that leave out a row": (
        lambda: dist.all_to_all_single(ones(3), ones(3), [1, 1], [1, 1]),
        "Split sizes doesn't match",
    ),
    "a split without a device_id": (
        lambda: dist.split_group(split_ranks=[[0, 1]]),
        "No device associated with the default pg",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
@on_two_ranks
def test_it_refuses(name):
    action, words = REFUSED[name]
    with pytest.raises((RuntimeError, TypeError, ValueError), match=words):
        action()
