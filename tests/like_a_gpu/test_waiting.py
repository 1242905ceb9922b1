"""Who waits for whom. A real GPU is held up by a long kernel, so that unfinished work shows."""

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessRaisedException

from harness.ranks import RanksTimedOut, run_on_ranks, settings

SLOW_CYCLES = 400_000_000  # a fifth of a second


def slow_work():
    """On the current stream. Returns an event at its end."""
    torch.cuda._sleep(SLOW_CYCLES)
    torch.ones(1, device="cuda")
    return torch.cuda.current_stream().record_event()


ACTIONS = {
    "item": (True, lambda t, pinned: t[0].item()),
    "a copy to the CPU": (True, lambda t, pinned: t.cpu()),
    "a copy from the CPU": (True, lambda t, pinned: t.copy_(pinned)),
    "a tensor from a list": (True, lambda t, pinned: torch.tensor([1.0], device="cuda")),
    "non_blocking to pageable": (True, lambda t, pinned: torch.ones(4).copy_(t, non_blocking=True)),
    "nonzero": (True, lambda t, pinned: t.nonzero()),
    "equal": (True, lambda t, pinned: torch.equal(t, t + 1)),
    "a mask": (True, lambda t, pinned: t[t > 0]),
    "repeats": (True, lambda t, pinned: t.repeat_interleave(t.long())),
    "a barrier": (True, lambda t, pinned: dist.barrier()),
    "a kernel": (False, lambda t, pinned: t + 1),
    "indices": (False, lambda t, pinned: t[t.long()]),
    "a masked number": (False, lambda t, pinned: t.__setitem__(t > 1, 1.0)),
    "counted repeats": (False, lambda t, pinned: t.repeat_interleave(t.long(), output_size=4)),
    "non_blocking to pinned": (False, lambda t, pinned: pinned.copy_(t, non_blocking=True)),
    "non_blocking from pinned": (False, lambda t, pinned: t.copy_(pinned, non_blocking=True)),
    "a collective": (False, lambda t, pinned: dist.broadcast(t, 0)),
    "wait": (False, lambda t, pinned: dist.broadcast(t, 0, async_op=True).wait()),
}


@pytest.mark.parametrize("name", ACTIONS)
@pytest.mark.dist(world_size=1)
def test_whether_the_host_waits_for_the_stream(name):
    waits, action = ACTIONS[name]
    tensors = torch.ones(4, device="cuda"), torch.ones(4).pin_memory()
    action(*tensors)  # loading a kernel for the first time waits for the device
    torch.cuda.synchronize()
    ended = slow_work()
    action(*tensors)
    assert ended.query() == waits
    torch.cuda.synchronize()


def two_groups():
    groups = dist.new_group(), dist.new_group()
    for group in groups:
        dist.all_reduce(torch.ones(1, device="cuda"), group=group)
    torch.ones(1, device="cuda").mul_(2).item()  # so that the kernels are loaded
    return groups


@pytest.mark.parametrize("same_group", [True, False])
@pytest.mark.dist(world_size=2)
def test_a_collective_follows_those_of_its_own_group_on_other_streams(same_group):
    groups, first, second = two_groups(), *(torch.ones(1, device="cuda") for _ in range(2))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        ended = slow_work()
        dist.all_reduce(first, group=groups[0])
    dist.all_reduce(second, group=groups[0 if same_group else 1])
    second.item()
    assert ended.query() == same_group
    torch.cuda.synchronize()


def in_own_order(env):
    """Two groups, each with a tensor, which the ranks take in opposite orders."""
    pairs = [
        (group, torch.full((2,), n + 1.0, device="cuda")) for n, group in enumerate(two_groups())
    ]
    torch.cuda.synchronize()
    return pairs[::-1] if env.rank else pairs


def totals(pairs):
    torch.cuda.synchronize()
    return sorted(tensor[0].item() for _, tensor in pairs)


def asynchronous_in_opposite_orders(env):
    pairs = in_own_order(env)
    for handle in [dist.all_reduce(tensor, group=group, async_op=True) for group, tensor in pairs]:
        handle.wait()
    return totals(pairs)


def opposite_orders_on_two_streams(env):
    pairs = in_own_order(env)
    for group, tensor in pairs:
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(tensor, group=group)
            tensor.copy_(tensor.mul_(2) * 0.5)  # kernels, queued behind a collective that waits
    return totals(pairs)


def a_collective_before_and_after_a_gloo_barrier(env):
    pairs, on_the_cpu = in_own_order(env), dist.new_group(backend="gloo")
    if env.rank == 1:
        dist.barrier(on_the_cpu)
    for group, tensor in pairs[::-1] if env.rank else pairs:
        handle = dist.all_reduce(tensor, group=group, async_op=True)
    if env.rank == 0:
        dist.barrier(on_the_cpu)
    handle.wait()
    return totals(pairs)


def both_send_first_in_a_batch(env):
    sent, received = (
        torch.full((2**20,), 2.0 + 2 * env.rank, device="cuda"),
        torch.empty(2**20).cuda(),
    )
    dist.barrier()
    batch = [
        dist.P2POp(dist.isend, sent, 1 - env.rank),
        dist.P2POp(dist.irecv, received, 1 - env.rank),
    ]
    for handle in dist.batch_isend_irecv(batch):
        handle.wait()
    return sorted([sent[0].item(), received[0].item()])


FINISH = [
    asynchronous_in_opposite_orders,
    opposite_orders_on_two_streams,
    a_collective_before_and_after_a_gloo_barrier,
    both_send_first_in_a_batch,
]


@pytest.mark.parametrize("program", FINISH)
def test_it_finishes(program):
    assert run_on_ranks(program, world_size=2) == [[2, 4]] * 2


def opposite_orders_on_one_stream(env):
    for group, tensor in in_own_order(env):
        dist.all_reduce(tensor, group=group)


def opposite_first_calls(env):
    groups = dist.new_group(), dist.new_group()
    for group in groups[::-1] if env.rank else groups:
        dist.all_reduce(torch.ones(1, device="cuda"), group=group, async_op=True)


def both_send_first(env):
    # They connect in both directions first. Otherwise NCCL's socket transport would take the
    # peer's request to send for its address, and raise an internal error.
    for call in (dist.recv, dist.send) if env.rank else (dist.send, dist.recv):
        call(torch.ones(1, device="cuda"), 1 - env.rank)
    sent = torch.ones(2**24, device="cuda")
    handles = dist.isend(sent, 1 - env.rank), dist.irecv(torch.empty_like(sent), 1 - env.rank)
    for handle in handles:
        handle.wait()


@pytest.mark.parametrize(
    "program", [opposite_orders_on_one_stream, opposite_first_calls, both_send_first]
)
def test_it_never_finishes(program):
    """NCCL hangs. The emulation says at once that it would."""
    run_on_ranks(asynchronous_in_opposite_orders, world_size=2)  # so that the ranks are up
    is_real = settings.backend == "nccl"
    error, words = (
        (RanksTimedOut, "did not finish") if is_real else (ProcessRaisedException, "deadlock")
    )
    with pytest.raises(error, match=words):
        run_on_ranks(program, world_size=2, timeout=8 if is_real else 60)


@pytest.mark.dist(world_size=1)
def test_events_give_their_time_only_once_they_have_finished():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    slow_work()
    end.record()
    with pytest.raises(RuntimeError, match=r"must be completed|not ready"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) > 0
