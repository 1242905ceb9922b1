"""CUDA graphs: a capture computes nothing, and a replay runs its kernels on the same memory."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

on_one_gpu = pytest.mark.dist(world_size=1)


def captured(function, **settings):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **settings):
        results = function()
    return graph, results


def warmed_up(function):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)


@on_one_gpu
def test_a_replay_reads_memory_anew_but_runs_no_python():
    total, divisor = torch.zeros(2, 2, dtype=torch.int64, device="cuda")
    pinned, factor, calls = torch.ones(2).pin_memory(), torch.tensor(2.0), []

    def step():
        calls.append(torch.cuda.is_current_stream_capturing())
        total.add_(6)
        quotient = torch.div(total, divisor, rounding_mode="floor", out=total.new_empty(0))
        return quotient * factor + pinned.cuda(non_blocking=True)

    graph, result = captured(step)
    assert total.tolist() == [0, 0]
    assert not torch.cuda.is_current_stream_capturing()
    factor.zero_()  # a number from the CPU is part of the kernel
    for number, expected in ((3, 2 * 2 + 3), (4, 3 * 2 + 4)):
        divisor.fill_(number)
        pinned.fill_(number)
        graph.replay()
        assert result.tolist() == [expected] * 2
    assert calls == [True]


@on_one_gpu
@pytest.mark.parametrize("settings", [{"foreach": True}, {"fused": True}], ids=str)
def test_a_whole_training_step(settings):
    models = [nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5)).cuda()]
    models.append(copy.deepcopy(models[0]))
    optimizers = [torch.optim.Adam(m.parameters(), capturable=True, **settings) for m in models]
    tokens = torch.randint(5, (6,), device="cuda")

    def step(index):
        optimizers[index].zero_grad()
        nn.functional.cross_entropy(models[index](tokens), tokens).backward()
        optimizers[index].step()

    warmed_up(lambda: (step(0), step(1)))
    graph, _ = captured(lambda: step(0))
    for _ in range(3):
        tokens.random_(5)
        graph.replay()
        step(1)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


@on_one_gpu
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")  # that of torch's warm-up
def test_graphed_callables_share_a_pool_and_take_part_in_autograd():
    plain = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).cuda()
    layers = tuple(copy.deepcopy(plain))
    samples = tuple((torch.zeros(3, 4, device="cuda", requires_grad=True),) for _ in layers)
    graphed = nn.Sequential(*torch.cuda.make_graphed_callables(layers, samples))
    inputs = torch.randn(3, 4, device="cuda", requires_grad=True)
    gradients = [
        torch.autograd.grad(model(inputs).sum(), [inputs, *model.parameters()])
        for model in (graphed, plain)
    ]
    torch.testing.assert_close(*gradients)


@on_one_gpu
def test_replays_draw_the_numbers_that_plain_calls_would():
    generator = torch.Generator("cuda")

    def draw():
        return torch.rand(4, device="cuda") + torch.rand(4, device="cuda", generator=generator)

    def seed():
        torch.cuda.manual_seed(1)
        generator.manual_seed(2)

    seed()
    expected = [draw().tolist() for _ in range(3)]
    seed()
    graph = torch.cuda.CUDAGraph()
    graph.register_generator_state(generator)
    with torch.cuda.graph(graph):
        numbers = draw()
    for values in expected[:2]:
        graph.replay()
        assert numbers.tolist() == values
    assert draw().tolist() == expected[2]


@on_one_gpu
def test_compiled_code_recomputes_the_same_dropout():
    """AOTAutograd does that with the generators' `graphsafe` states."""

    @torch.compile
    def dropped(values):
        return checkpoint(lambda x: torch.dropout(x, 0.5, True) * x, values, use_reentrant=False)

    ones = torch.ones(64, device="cuda", requires_grad=True)
    result = dropped(ones)
    result.sum().backward()
    assert set(result.tolist()) == {0, 2}
    assert torch.equal(ones.grad, 2 * result)


def leaves_a_stream_unjoined(values):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        values.add_(1)


def steps_a_plain_optimizer(values):
    values.grad = values.clone()
    torch.optim.Adam([values]).step()


NOT_CAPTURED = {
    "item": (lambda values: values.sum().item(), "captur"),
    "a copy to the CPU": (lambda values: values.cpu(), "captur"),
    "a new tensor from a list": (lambda values: values.new_tensor([1.0]), "captur"),
    "a shape that depends on values": (lambda values: values.nonzero(), "captur"),
    "synchronize": (lambda values: torch.cuda.synchronize(), "captur"),
    "an unjoined stream": (leaves_a_stream_unjoined, "unjoined"),
    "an optimizer that is not capturable": (steps_a_plain_optimizer, "capturable is False"),
}


@on_one_gpu
@pytest.mark.parametrize("name", NOT_CAPTURED)
def test_a_capture_refuses(name):
    action, words = NOT_CAPTURED[name]
    values = torch.ones(2, device="cuda")
    # After a failed capture, torch does not go back to the earlier stream.
    with torch.cuda.stream(torch.cuda.current_stream()), pytest.raises(RuntimeError, match=words):
        captured(lambda: action(values))


@pytest.mark.dist(world_size=2)
def test_collectives_communicate_only_in_a_replay(dist_env):
    values = torch.zeros(2, device="cuda")

    def step():
        doubled, gathered = 2 * values, values.new_empty(2, 2)
        dist.all_reduce(doubled, async_op=True).wait()
        dist.all_gather(list(gathered), doubled + dist_env.rank)
        return gathered

    step()
    if dist_env.rank == 0:
        captured(step)  # alone
    graph, gathered = captured(step)
    for number in (1, 2):
        values.fill_(number + dist_env.rank)
        graph.replay()
        total = 2 * (2 * number + 1)
        assert gathered.tolist() == [[total] * 2, [total + 1] * 2]


@on_one_gpu
@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="this torch lacks it")
def test_the_graph_of_any_accelerator():
    values = torch.ones(1, device="cuda")
    with torch.Stream(), (graph := torch.accelerator.Graph()):
        values.mul_(2)
    graph.replay()
    graph.replay()
    assert values.item() == 4
