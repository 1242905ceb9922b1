"""Each program races without one call, and does not with it."""

import io
import random
import re

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

from harness.emulated import races
from harness.ranks import RacesFound, run_on_ranks

PROGRAMS = {}


def races_as(first, second, missing):
    def register(program):
        PROGRAMS[program.__name__] = program, first, second, missing
        return program

    return register


def ones(*shape):
    return torch.ones(shape, device="cuda")


def side_stream():
    """One that has waited for all so far."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream


def written_on(stream, tensor):
    with torch.cuda.stream(stream):
        return tensor.add_(1)


@races_as("add_ writes", "sum reads", "wait_stream")
def a_read_after_a_write(is_fixed):
    tensor, stream = ones(4), side_stream()
    written_on(stream, tensor)
    if is_fixed:
        torch.cuda.current_stream().wait_stream(stream)
    tensor.sum()


@races_as("batch_norm_gather_stats writes", "sum reads", "wait_stream")
def running_statistics_which_the_schema_does_not_mark(is_fixed):
    running, batch, stream = ones(4), ones(2, 4), side_stream()
    with torch.cuda.stream(stream):
        torch.batch_norm_gather_stats(batch, batch, batch, running, None, 0.1, 1e-5, 2)
    if is_fixed:
        torch.cuda.current_stream().wait_stream(stream)
    running.sum()


@races_as("add_ writes", "sum reads", "wait_stream")
def a_grouped_product_does_not_make_the_host_wait(is_fixed):
    tensor, rows, experts, ends = ones(4), ones(4, 4), ones(1, 4, 4), ones(1).int() * 4
    written_on(stream := side_stream(), tensor)
    with torch.cuda.stream(stream):
        torch._grouped_mm(rows, experts, ends)
    if is_fixed:
        torch.cuda.current_stream().wait_stream(stream)
    tensor.sum()


@races_as("add_ writes", "sum reads", "wait_stream")
def a_replay_that_does_not_wait_for_its_input(is_fixed):
    tensor, graph = ones(4), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor.sum()
    written_on(stream := side_stream(), tensor)
    if is_fixed:
        torch.cuda.current_stream().wait_stream(stream)
    graph.replay()


@races_as("add_ writes", "sum reads", "wait_stream")
def two_branches_of_a_graph(is_fixed):
    tensor = ones(4)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        written_on(stream := side_stream(), tensor)
        if is_fixed:
            torch.cuda.current_stream().wait_stream(stream)
        tensor.sum()
        torch.cuda.current_stream().wait_stream(stream)


@races_as("sum reads", "zero_ writes", "wait_stream")
def a_write_after_a_read(is_fixed):
    tensor, stream = ones(4), side_stream()
    with torch.cuda.stream(stream):
        tensor.sum()
    if is_fixed:
        stream.record_event().wait()
    tensor.zero_()


@races_as("add_ writes", "sum reads", "wait_stream")
def an_event_that_is_recorded_too_early(is_fixed):
    tensor, stream, event = ones(4), side_stream(), torch.cuda.Event()
    event.record(stream)
    written_on(stream, tensor)
    if is_fixed:
        event.record(stream)
    torch.cuda.current_stream().wait_event(event)
    tensor.sum()


@races_as("add_ writes", "sum reads", "wait_stream")
def a_wait_through_a_third_stream(is_fixed):
    tensor, stream, third = ones(4), side_stream(), side_stream()
    written_on(stream, tensor)
    if is_fixed:
        third.wait_stream(stream)
    third.synchronize()
    tensor.sum()


@races_as("add_ writes", "sum reads", "wait_stream")
def a_query_whose_answer_is_ignored(is_fixed):
    tensor, stream = ones(4), side_stream()
    written_on(stream, tensor)
    while not stream.query() and is_fixed:
        pass
    tensor.sum()


@races_as("add_ writes", "sum reads", "wait_stream")
def an_item_of_the_wrong_stream(is_fixed):
    tensor, other, stream = ones(4), ones(1), side_stream()
    written_on(stream, tensor)
    with torch.cuda.stream(stream if is_fixed else None):
        other.item()
    tensor.sum()


@races_as("add_ writes", "mul reads it during the backward", "wait_stream")
def a_backward_op_on_the_stream_of_its_forward(is_fixed):
    weight, factor, stream, other = ones(4).requires_grad_(), ones(4), side_stream(), side_stream()
    with torch.cuda.stream(stream):
        product = weight * factor
    other.wait_stream(stream)
    torch.cuda.current_stream().wait_stream(stream)
    written_on(other, factor.data)
    if is_fixed:
        stream.wait_stream(other)
    product.sum().backward()
    weight.grad.sum()  # autograd has made this stream wait


@races_as("all_reduce writes", "sum reads", r"wait\(\) on the handle of all_reduce")
def a_collective_that_is_not_waited_for(is_fixed):
    handle = dist.all_reduce(tensor := ones(4), async_op=True)
    if is_fixed:
        handle.wait()
    tensor.sum()


@races_as("all_reduce writes", "sum reads", r"wait\(\)")
def a_wait_on_another_stream(is_fixed):
    handle = dist.all_reduce(tensor := ones(4), async_op=True)
    with torch.cuda.stream(None if is_fixed else side_stream()):
        handle.wait()
    tensor.sum()


@races_as("all_reduce writes", "sum reads", r"wait\(\)")
def a_future_that_is_only_fetched(is_fixed):
    future = dist.all_reduce(tensor := ones(4), async_op=True).get_future()
    if is_fixed:
        future.wait()
    tensor.sum()


@races_as("div_ writes", "sum reads", "wait_stream")
def a_callback_that_is_not_waited_for(is_fixed):
    first = dist.all_reduce(tensor := ones(4), async_op=True).get_future()
    second = first.then(lambda done: done.value()[0].div_(2))
    (second if is_fixed else first).wait()
    tensor.sum()


@races_as("add_ writes", "all_reduce writes", "the stream that calls all_reduce")
def a_collective_of_what_another_stream_writes(is_fixed):
    tensor, stream = ones(4), side_stream()
    written_on(stream, tensor)
    with torch.cuda.stream(stream if is_fixed else None):
        handle = dist.all_reduce(tensor, async_op=True)
    handle.wait()


@races_as("all_reduce writes", "broadcast (reads|writes)", "before broadcast is called")
def two_groups_on_one_tensor(is_fixed):
    group, tensor = dist.new_group(), ones(4)
    handle = dist.all_reduce(tensor, async_op=True)
    if is_fixed:
        handle.wait()
    dist.broadcast(tensor, 0, group, async_op=True).wait()


@races_as("(send reads|recv writes)", "zero_ writes", r"wait\(\)")
def a_transfer(is_fixed):
    tensor = ones(4)
    handle = dist.irecv(tensor, 0) if dist.get_rank() else dist.isend(tensor, 1)
    if is_fixed:
        handle.wait()
    tensor.zero_()


@races_as("recv writes", "sum reads", r"wait\(\)")
def a_batch_of_transfers(is_fixed):
    received, peer = ones(4), 1 - dist.get_rank()
    batch = [dist.P2POp(dist.isend, ones(4), peer), dist.P2POp(dist.irecv, received, peer)]
    for handle in dist.batch_isend_irecv(batch) * is_fixed:
        handle.wait()
    received.sum()


@races_as("all_reduce writes", "sum reads", r"wait\(\)")
def coalesced_collectives(is_fixed):
    tensors = ones(4), ones(2)
    with dist._coalescing_manager(device=tensors[0].device, async_ops=True) as handles:
        for tensor in tensors:
            dist.all_reduce(tensor)
    if is_fixed:
        handles.wait()
    tensors[0].sum()


@races_as("sum reads", "it is freed", "record_stream")
def a_free_during_a_use(is_fixed):
    tensor, stream = ones(4), side_stream()
    with torch.cuda.stream(stream):
        tensor.sum()
    if is_fixed:
        tensor.record_stream(stream)
    del tensor
    ones(4)


@races_as("sum reads", "it is freed", "record_stream")
def a_wait_between_the_free_and_the_reuse(is_fixed):
    tensor, stream = ones(4), side_stream()
    with torch.cuda.stream(stream):
        tensor.sum()
    del tensor
    if is_fixed:
        torch.cuda.current_stream().wait_stream(stream)
    ones(4)


@races_as("all_gather reads", "it is freed", r"wait\(\) on the handle of all_gather")
def a_handle_keeps_a_tensor_but_not_its_storage(is_fixed):
    share = ones(2)
    dist.all_gather_into_tensor(ones(4), share, async_op=True)
    if not is_fixed:
        share.untyped_storage().resize_(0)
    del share
    ones(4)


@races_as("it is allocated", "fill_ writes", "wait_stream.*after the allocation")
def new_memory_that_its_last_tensor_still_uses(is_fixed):
    stream = side_stream()
    ones(4).sum()
    new = torch.empty(4, device="cuda")
    if is_fixed:
        stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        new.fill_(1)
    stream.synchronize()


HOST_READS = {
    "sum": torch.sum,
    "tolist": torch.Tensor.tolist,
    "torch.save": lambda tensor: torch.save(tensor, io.BytesIO()),
}
for _name, _read in HOST_READS.items():

    def a_download(is_fixed, read=_read):
        pinned = ones(4).to("cpu", non_blocking=True)
        if is_fixed:
            torch.cuda.current_stream().synchronize()
        read(pinned)

    a_download.__name__ += f" and {_name}"
    races_as("copy_ writes", f"{_name} reads", "synchronize")(a_download)


NUMPY_READS = {
    "a ufunc": lambda array: array + 1,
    "a function": lambda array: np.concatenate([array, array]),
    "an index": lambda array: array[3],
    "a loop": list,
    "a write": lambda array: array.__setitem__(3, 0),
    "bytes": lambda array: array.tobytes(),
    "a copy": lambda array: array.astype(int),
    "a view's list": lambda array: array.reshape(2, 2)[::-1, 1].tolist(),
}
for _name, _read in NUMPY_READS.items():

    def an_array_made_during_a_download(is_fixed, read=_read):
        pinned = torch.zeros(4).pin_memory()
        pinned[2:].copy_(ones(2), non_blocking=True)
        array = pinned.numpy()
        assert array[:2].sum() == np.reshape(array, (2, 2))[0, 1] == 0
        if is_fixed:
            torch.cuda.current_stream().synchronize()
        read(array)

    an_array_made_during_a_download.__name__ += f" and {_name}"
    races_as("copy_ writes", "NumPy reads", "synchronize")(an_array_made_during_a_download)


@races_as("copy_ reads", "zero_ writes", "synchronize")
def an_upload_whose_source_is_refilled(is_fixed):
    pinned = torch.ones(4).pin_memory()
    pinned.cuda(non_blocking=True)
    pinned.sum()
    if is_fixed:
        torch.cuda.current_stream().record_event().synchronize()
    pinned[2:].zero_()


@races_as("copy_ reads", "code outside torch has written", "synchronize")
def an_upload_whose_source_numpy_refills(is_fixed):
    pinned = torch.ones(4).pin_memory()
    array = pinned.numpy()
    pinned.cuda(non_blocking=True)
    if is_fixed:
        torch.cuda.synchronize()
    array[:] = 2


def races_of(env, name, is_fixed):
    with races.collected() as found:
        PROGRAMS[name][0](is_fixed)
        torch.cuda.synchronize()
    return found


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_race_is_told_from_its_fix(name):
    _, first, second, missing = PROGRAMS[name]
    for (race,) in run_on_ranks(races_of, name, False, world_size=2):
        assert re.match(first, race.first.action), race
        assert re.match(second, race.second.action), race
        assert re.search(missing, race.missing), race
        assert race.first.file.endswith("test_races.py"), race
    assert run_on_ranks(races_of, name, True, world_size=2) == [[], []]


def forgets_to_wait(env):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    model(ones(2)).sum().backward()
    dist.all_reduce(model[1].weight.grad, async_op=True)
    optimizer.step()


def test_a_race_names_its_lines_streams_and_tensor_on_warm_ranks_too():
    line = forgets_to_wait.__code__.co_firstlineno
    for _ in range(2):
        with pytest.raises(RacesFound) as caught:
            run_on_ranks(forgets_to_wait, world_size=2)
        (race,) = caught.value.races
        assert (race.first.line, race.second.line) == (line + 4, line + 5)
        assert race.first.stream == "the NCCL stream of the default group"
        assert race.second.stream == "the default stream"
        assert (race.tensor, race.ranks) == ("1.weight.grad", (0, 1))


def test_the_switch_turns_it_off(monkeypatch):
    monkeypatch.setenv("SHARDCHECK_RACES", "0")
    assert run_on_ranks(forgets_to_wait, world_size=2) == [None, None]


def view_of(whole, draw):
    view = whole.permute(draw.sample(range(3), 3))
    for dim, size in enumerate(view.shape):
        start = draw.randrange(size)
        cut = slice(start, draw.randint(start + 1, size), draw.randint(1, 3))
        view = view[(slice(None),) * dim + (cut,)]
    return view


@pytest.mark.dist(world_size=1)
def test_two_views_race_just_if_they_share_an_element():
    draw, outcomes = random.Random(0), set()
    for _ in range(150):
        whole = torch.arange(60, device="cuda").view(3, 4, 5)
        one, other = view_of(whole, draw), view_of(whole.view(5, 2, 6), draw)
        share = bool({*one.flatten().tolist()} & {*other.flatten().tolist()})
        races.start_afresh()
        with races.collected() as found:
            written_on(side_stream(), one)
            other.add_(1)
        torch.cuda.synchronize()
        assert bool(found) == share
        outcomes.add(share)
    assert outcomes == {True, False}


@pytest.mark.dist(world_size=2)
def test_our_own_reads_neither_race_nor_order():
    tensor = ones(4)
    with races.collected() as found:
        dist.all_reduce(tensor, async_op=True)
        with races.unwatched():
            torch.cuda.synchronize()
            dist.barrier()
            assert tensor.tolist() == [2] * 4
        tensor.sum()
    assert [race.second.action for race in found] == ["sum reads it"]


@pytest.mark.dist(world_size=1)
def test_memory_does_not_grow_with_the_steps_even_if_the_host_never_waits():
    weight, process = ones(8), psutil.Process()

    def train(steps):
        for step in range(steps):
            stream = side_stream()
            with torch.cuda.stream(stream):
                gradient = weight[step % 8 :] * 2
            torch.cuda.current_stream().wait_stream(stream)
            weight[step % 8 :].add_(gradient, alpha=0)
            gradient.record_stream(torch.cuda.current_stream())
        return process.memory_info().rss

    before = train(2500)  # by then every stream of the pool has its clock
    assert train(2500) - before < 2**20
