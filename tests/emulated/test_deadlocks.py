"""Calls that do not fit each other get an error that names each rank's."""

import pytest
import torch
import torch.distributed as dist

from harness.emulated.deadlocks import Meeting, Pending, Waiting, diagnosis, should_run_ahead


def ones(count, dtype=torch.float32):
    return torch.ones(count, dtype=dtype, device="cuda")


MISMATCHES = {
    "kind": (
        lambda rank: dist.broadcast(ones(2), 0) if rank else dist.all_reduce(ones(2)),
        "all_reduce of 2 float32",
        "broadcast of 2 float32",
    ),
    "size": (lambda rank: dist.all_reduce(ones(2 + rank)), "2 float32", "3 float32"),
    "dtype": (
        lambda rank: dist.all_reduce(ones(2, torch.int32 if rank else torch.float32)),
        "2 float32",
        "2 int32",
    ),
    "reduction": (
        lambda rank: dist.all_reduce(ones(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM),
        "SUM",
        "MAX",
    ),
    "root": (lambda rank: dist.broadcast(ones(2), rank), "from rank 0", "from rank 1"),
    "barrier": (
        lambda rank: dist.barrier() if rank else dist.all_reduce(ones(2), async_op=True).wait(),
        "all_reduce",
        "barrier",
    ),
    "transfer": (
        lambda rank: dist.recv(ones(3), 0) if rank else dist.send(ones(2), 1),
        "send of 2 float32 to rank 1",
        "recv of 3 float32 from rank 0",
    ),
    "splits": (
        lambda rank: dist.all_to_all_single(ones(3), ones(3), [1, 2], [1, 2]),
        "all_to_all",
        "all_to_all",
    ),
}


@pytest.mark.parametrize("name", MISMATCHES)
@pytest.mark.dist(world_size=2)
def test_a_mismatch_names_each_call_and_leaves_the_group_usable(dist_env, name):
    action, first, second = MISMATCHES[name]
    place = r"at \S*test_deadlocks.py:\d+"
    words = rf"rank 0 called .*{first}.* {place}\n  rank 1 called .*{second}.* {place}"
    with pytest.raises(dist.DistBackendError, match=words):
        action(dist_env.rank)
    dist.all_reduce(total := ones(1))
    assert total.item() == 2


@pytest.mark.dist(world_size=2)
def test_two_blocking_sends_are_an_error_on_both_ranks_by_the_receive(dist_env):
    def exchange():
        dist.send(ones(1), 1 - dist_env.rank)
        dist.recv(ones(1), 1 - dist_env.rank)

    words = (
        "rank 0 is in send of 1 float32 to rank 1(?s:.*)rank 1 is in send of 1 float32 to rank 0"
    )
    with pytest.raises(dist.DistBackendError, match=words):
        exchange()


@pytest.mark.dist(world_size=3)
def test_a_ring_that_sends_first_names_all_its_ranks(dist_env):
    words = "rank 0 is in send(?s:.*)rank 1 is in send(?s:.*)rank 2 is in send"
    with pytest.raises(dist.DistBackendError, match=words):
        dist.isend(ones(1), (dist_env.rank + 1) % 3)


@pytest.mark.dist(world_size=2)
def test_a_rank_can_send_to_itself_in_a_batch(dist_env):
    received, rank = ones(2), dist_env.rank
    batch = [dist.P2POp(dist.isend, ones(2) * 3, rank), dist.P2POp(dist.irecv, received, rank)]
    dist.batch_isend_irecv(batch)[0].wait()
    assert received.tolist() == [3, 3]


def waiting(*channels, can_run_ahead=False, finished=()):
    """A rank that has made one call on each channel, all on one stream, and waits for the last."""
    pending = [
        Pending(task, [*range(task)], Meeting(channel, 0, (0, 1)), f"a call on {channel}")
        for task, channel in enumerate(channels)
    ]
    issued = dict.fromkeys([*channels, *finished], 1)
    return Waiting(pending, issued, [len(channels) - 1], can_run_ahead, "here")


@pytest.mark.parametrize(
    ("peer", "is_deadlock"),
    [
        (waiting("b", "a"), True),
        (waiting("b", "a", can_run_ahead=True), True),
        (waiting("b"), True),
        (waiting("b", can_run_ahead=True), False),
        (waiting("a", "b"), False),
        (waiting("b", finished=["a"]), False),
        (None, False),
    ],
)
def test_only_a_certain_deadlock_is_one(peer, is_deadlock):
    ranks = {0: waiting("a", "b")} | ({1: Waiting.from_json(peer.to_json())} if peer else {})
    assert (diagnosis(0, ranks) is not None) == is_deadlock


def test_the_rank_that_has_issued_least_runs_ahead():
    ranks = {0: waiting("a", "b", can_run_ahead=True), 1: waiting("b", can_run_ahead=True)}
    assert [should_run_ahead(rank, ranks) for rank in ranks] == [False, True]
