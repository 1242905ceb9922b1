"""torch.compile with its default backend."""

import copy

import pytest
import torch
from torch import nn

from harness.emulated import stand_ins

pytestmark = pytest.mark.dist(world_size=1)


@torch.compile(fullgraph=True, options={"epilogue_fusion": False})
def doubled(values):
    return values * 2


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_trains_as_the_plain_one(mode, dist_env):
    torch.compiler.reset()
    plain = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).cuda()
    model = copy.deepcopy(plain)
    inputs = torch.randn(3, 4, device="cuda")
    torch.compiler.cudagraph_mark_step_begin()
    loss = torch.compile(lambda values: model(values).sum(), mode=mode)(inputs)
    assert loss.grad_fn.name() == "CompiledFunctionBackward"
    loss.backward()
    plain(inputs).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)
    assert ("torch.compile's Inductor, by aot_eager" in stand_ins.in_use()) == dist_env.emulated


def test_every_way_to_the_compiler_works():
    ones = torch.ones(3, device="cuda")
    assert doubled(ones).tolist() == [2, 2, 2]
    assert torch.compile(lambda x: x + 1, backend="cudagraphs")(ones).tolist() == [2, 2, 2]
    traced = torch.fx.symbolic_trace(lambda x: x * 3)
    assert torch._inductor.compile(traced, [ones])(ones).tolist() == [3, 3, 3]


def test_the_compiler_refuses_what_it_cannot_trace_or_does_not_know():
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda x: print(x), fullgraph=True)(torch.ones(1, device="cuda"))
    with pytest.raises(RuntimeError, match="Unexpected optimization option"):
        torch.compile(doubled, options={"no_such_option": True})


def test_a_region_of_a_graph_is_compiled():
    from torch._dynamo.backends.common import aot_autograd
    from torch.fx.passes.regional_inductor import regional_inductor

    def function(values):
        with torch.fx.traceback.annotate({"compile_with_inductor": 0}):
            squares = values * values
        return squares.sum()

    backend = aot_autograd(fw_compiler=regional_inductor, bw_compiler=regional_inductor)
    values = torch.full((2,), 3.0, device="cuda", requires_grad=True)
    torch.compile(function, backend=backend)(values).backward()
    assert values.grad.tolist() == [6, 6]


def test_compiled_code_takes_numbers_from_the_cpu_and_does_not_make_the_host_wait():
    @torch.compile
    def function(values, index, limit):
        values = values.clamp(max=limit)
        values[values[:, 0] < 0] = values.max()
        values[index] = 7.0
        return values * torch.tensor(1.0).to(values.device)

    values = torch.tensor([[-1.0, 0], [1, 5], [0, 0]], device="cuda")
    arguments = values, torch.tensor([2], device="cuda"), torch.tensor(3.0)
    function(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function(*arguments)
    graph.replay()
    assert result.tolist() == [[3, 3], [1, 3], [7, 7]]
