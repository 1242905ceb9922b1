"""One GPU: what its kernels refuse, what they take, and that they compute what the CPU's do."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.attention.bias import causal_lower_right

from harness.workload.dropout import calls_without_effect

pytestmark = pytest.mark.dist(world_size=1)


def number():
    return torch.tensor(2.0)


def image(values):
    return values.expand(1, 1, 3, 3).contiguous()


def unscale(gradient, inverse_scale):
    found_inf = torch.zeros((), device="cuda")
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], found_inf, inverse_scale)
    return gradient


def resized(values, mode):
    return nn.functional.interpolate(image(values), size=2, mode=mode)


# Each action is given three ones on the GPU.
REFUSED = {
    "mixed devices": (lambda t: t + torch.ones(3), "cuda:0 and cpu"),
    "a list of mixed devices": (lambda t: torch.cat([t, t.cpu()]), "same device"),
    "a number on the CPU that is written": (lambda t: number().add_(t[0]), "same device"),
    "a GPU's indices into the CPU": (lambda t: t.cpu()[t.long()], "same device"),
    "the CPU's indices, selected": (lambda t: t.index_select(0, t.long().cpu()), "same device"),
    "the CPU's one index, selected": (lambda t: t.index_select(0, number().long()), "same device"),
    "clamping to the CPU's number": (lambda t: t.clamp(max=number()), "same device"),
    "equality with the CPU's number": (lambda t: torch.equal(t[0], number()), "same device"),
    "the CPU's mask": (lambda t: t.masked_fill_(number().bool(), 0), "same device"),
    "the CPU's first factor": (lambda t: t.addcmul(number(), t), "CPU|cpu"),
    "the CPU's divisor in addcdiv": (lambda t: t.addcdiv(t, number()), "cpu"),
    "the CPU's end of a lerp": (lambda t: t.lerp(number(), t), "cpu"),
    "the CPU's loss scale": (lambda t: unscale(t, number()), "same device"),
    "unscaling bf16": (lambda t: unscale(t.bfloat16(), t[0]), "not implemented for 'BFloat16'"),
    "integer matrices": (
        lambda t: image(t.long())[0, 0] @ image(t.long())[0, 0],
        "\"addmm_cuda\" not implemented for 'Long'",
    ),
    "integer batches": (lambda t: image(t.int()) @ image(t.int()), "not implemented for 'Int'"),
    "integer vectors": (lambda t: t.long() @ t.long(), "not implemented for 'Long'"),
    "pooling integers": (
        lambda t: nn.functional.max_pool2d(image(t.long()), 2),
        "not implemented for 'Long'",
    ),
    "blending bytes": (lambda t: resized(t.byte(), "bilinear"), "not implemented for 'Byte'"),
    "numpy": (lambda t: t.numpy(), "can't convert cuda:0 device type tensor to numpy"),
    "the CPU's generator": (lambda t: t.normal_(generator=torch.Generator()), "for generator"),
    "pinning": (lambda t: t.pin_memory(), "only dense CPU tensors can be pinned"),
}
# The same, with the value that all of the result's elements have.
ACCEPTED = {
    "the CPU's factor": (lambda t: t * number(), 2),
    "the CPU's indices": (lambda t: t[torch.tensor([2, 1])], 1),
    "the CPU's value, put": (lambda t: t.index_put_((t.long(),), number())[1], 2),
    "the maximum with the CPU's number": (lambda t: t.maximum(number()), 2),
    "two numbers to choose from": (lambda t: torch.where(t > 0, number(), -number()), 2),
    "the CPU's value under a mask": (lambda t: t.masked_fill_(t > 0, number()), 2),
    "the CPU's second factor": (lambda t: t.addcmul(t, number()), 3),
    "the CPU's weight of a lerp": (lambda t: t.lerp(2 * t, number()), 3),
    "filling with the CPU's number": (lambda t: t.fill_(number()), 2),
    "the CPU's probabilities": (lambda t: t.bernoulli_(torch.zeros(3)), 0),
    "unscaling fp16": (lambda t: unscale(t.half(), number().cuda()), 2),
    "an outer product of integers": (lambda t: t.long().outer(t.long()), 1),
    "picking bytes": (lambda t: resized(t.byte(), "nearest"), 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses(name):
    action, words = REFUSED[name]
    with pytest.raises((RuntimeError, TypeError), match=words):
        action(torch.ones(3, device="cuda"))


@pytest.mark.parametrize("name", ACCEPTED)
def test_it_accepts(name):
    action, value = ACCEPTED[name]
    assert action(torch.ones(3, device="cuda")).cpu().unique().tolist() == [value]


def test_it_refuses_another_gpus_tensor():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
        torch.ones(3, device="cuda:0") + torch.ones(3, device="cuda:1")


def after_a_fused_step(kind, **settings):
    """Returns the optimizer, and the state of its one parameter."""
    parameter = nn.Parameter(torch.ones(2, 3, device="cuda"))
    parameter.grad = torch.arange(1.0, 7.0, device="cuda").view(2, 3)
    optimizer = kind([parameter], fused=True, **settings)
    optimizer.step()
    return optimizer, optimizer.state[parameter]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_a_fused_optimizer_refuses_a_step_count_on_the_cpu(kind):
    optimizer, state = after_a_fused_step(kind)
    state["step"] = state["step"].cpu()
    with pytest.raises(RuntimeError, match=r"same device.*state_steps"):
        optimizer.step()


def test_a_fused_optimizer_takes_a_learning_rate_on_the_cpu():
    optimizer, _ = after_a_fused_step(torch.optim.Adam, lr=torch.tensor(0.25))
    [parameter] = optimizer.param_groups[0]["params"]
    torch.testing.assert_close(parameter, torch.full_like(parameter, 0.75))


def test_a_fused_optimizer_refuses_state_in_another_layout():
    optimizer, state = after_a_fused_step(torch.optim.Adam)
    state["exp_avg"] = state["exp_avg"].t().contiguous().t()
    with pytest.raises(RuntimeError, match="must have same dtype, device, and layout"):
        optimizer.step()


def test_a_fused_optimizer_ignores_the_stride_of_a_dimension_of_one():
    parameter = nn.Parameter(torch.ones(1, 3, device="cuda"))
    parameter.grad = torch.ones(3, 1, device="cuda").t()
    torch.optim.SGD([parameter], lr=1.0, fused=True).step()
    assert not parameter.any()


@pytest.mark.skipif(torch.__version__ < "2.12", reason="bf16 moments need torch 2.12")
def test_fused_adam_keeps_bf16_moments_of_fp32_parameters():
    narrow, narrow_state = after_a_fused_step(torch.optim.AdamW)
    wide, wide_state = after_a_fused_step(torch.optim.AdamW)
    for name in ("exp_avg", "exp_avg_sq"):
        narrow_state[name] = narrow_state[name].bfloat16()
        wide_state[name] = narrow_state[name].float()
    narrow.step()
    wide.step()
    torch.testing.assert_close(narrow.param_groups[0]["params"], wide.param_groups[0]["params"])
    torch.testing.assert_close(narrow_state["exp_avg"], wide_state["exp_avg"].bfloat16())


LAYERS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.MaxPool1d(2)),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0),
    "lstm": lambda: nn.LSTM(8, 8),
    "gru": lambda: nn.GRU(8, 8),
    "rms norm": lambda: nn.RMSNorm(8),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gets_the_gradients_that_it_gets_on_the_cpu(name):
    def gradients(layer, inputs):
        output = layer(inputs)
        (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
        return [parameter.grad for parameter in layer.parameters()]

    layer, inputs = LAYERS[name]().double(), torch.randn(4, 8, 8).double()
    on_gpu = gradients(copy.deepcopy(layer).cuda(), inputs.cuda())
    assert all(gradient.is_cuda for gradient in on_gpu)
    torch.testing.assert_close(on_gpu, gradients(layer, inputs), check_device=False)


def test_autocast_follows_the_lists_of_cuda():
    scores = torch.randn(2, 5, device="cuda", dtype=torch.float16, requires_grad=True)
    with torch.autocast("cuda"):
        shares = scores.softmax(1)
    shares[0, 0].backward()
    assert (shares.dtype, scores.grad.dtype) == (torch.float32, torch.float16)
    torch.testing.assert_close(shares.cpu(), scores.cpu().float().softmax(1))


def test_a_gpu_draws_from_a_stream_of_its_own():
    torch.manual_seed(5)
    on_cpu, on_gpu = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (nn.functional.dropout(torch.ones(64, device="cuda")) for _ in range(2))
    assert torch.equal(torch.get_rng_state(), on_cpu)
    assert not torch.equal(first, second)
    torch.cuda.set_rng_state(on_gpu)
    assert torch.equal(nn.functional.dropout(torch.ones(64, device="cuda")), first)


@pytest.mark.parametrize("is_biased", [False, True])
def test_dropout_is_turned_off_in_attention(is_biased):
    x = torch.randn(2, 2, 8, 16, device="cuda")

    def attention(rate):
        mask = causal_lower_right(4, 8) if is_biased else None
        return nn.functional.scaled_dot_product_attention(x[:, :, 4:], x, x, mask, rate)

    expected = attention(0.0)
    with calls_without_effect():
        assert torch.equal(attention(0.5), expected)
    assert torch.equal(attention(0.0), expected)
    assert not torch.equal(attention(0.5), expected)


SEEDS_OF_A_NEW_PROCESS = """
import os, torch
from torch import cuda

def in_a_child(action):
    if not (child := os.fork()):
        action()
        print(cuda.is_initialized(), cuda.initial_seed(), flush=True)
        os._exit(0)
    os.waitpid(child, 0)

in_a_child(lambda: None)
in_a_child(lambda: None)
in_a_child(lambda: (cuda.manual_seed(5), cuda.seed()))  # queued seeds are set last
in_a_child(lambda: (cuda.init(), cuda.manual_seed(5), cuda.seed()))
cuda.manual_seed_all(7)
in_a_child(lambda: None)
"""


def test_each_process_seeds_its_gpus_at_random_unless_it_is_told_a_seed():
    def seeds():
        command = [sys.executable, "-c", SEEDS_OF_A_NEW_PROCESS]
        return subprocess.check_output(command, text=True, timeout=50).splitlines()

    first, second, queued, drawn_again, inherited = seeds()
    assert len({first, second, seeds()[0]}) == 3
    assert (queued, inherited) == ("False 5", "False 7")
    assert drawn_again != "True 5"


def test_each_gpu_has_a_default_generator_which_starts_at_the_ranks_seed():
    def seeds():
        return [generator.initial_seed() for generator in torch.cuda.default_generators]

    assert seeds() == [0] * torch.cuda.device_count()
    torch.cuda.seed_all()
    assert set(seeds()) == {torch.cuda.initial_seed()} != {0}


def test_offloading_makes_a_copy_and_frees_the_device():
    before, values = torch.cuda.memory_allocated(), torch.zeros(1024, device="cuda")
    assert torch.cuda.memory_allocated() == before + 4096
    offloaded = values.cpu().pin_memory()
    values.add_(1)
    del values
    assert torch.cuda.memory_allocated() == before
    assert offloaded.is_pinned()
    assert not offloaded.any()


def test_a_saved_tensor_returns_to_its_gpu():
    last, file = torch.device("cuda", torch.cuda.device_count() - 1), io.BytesIO()
    torch.save(torch.arange(3, device=last), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert (loaded.device, loaded.tolist()) == (last, [0, 1, 2])


def test_the_gradient_of_a_complex_product():
    """As in rotary embeddings. It copies a conjugate view."""
    values = torch.tensor([1 + 2j], device="cuda", requires_grad=True)
    (values * torch.tensor([3 + 4j], device="cuda")).real.sum().backward()
    assert values.grad.tolist() == [3 - 4j]
