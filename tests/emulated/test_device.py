"""One emulated GPU: it computes what the CPU does, and refuses what a GPU does."""

import copy
import io

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.dist(world_size=1)

REFUSED = {
    "mixed devices": (lambda t: t + torch.ones(3), "cuda:0 and cpu"),
    "two GPUs": (lambda t: t + t.to("cuda:1"), "cuda:0 and cuda:1"),
    "a list of mixed devices": (lambda t: torch.cat([t, t.cpu()]), "same device"),
    "a number on the CPU that is written": (lambda t: torch.ones(()).add_(t[0]), "same device"),
    "a GPU's indices into the CPU": (lambda t: t.cpu()[t.long()], "same device"),
    "the CPU's indices, selected": (lambda t: t.index_select(0, t.long().cpu()), "same device"),
    "numpy": (lambda t: t.numpy(), "can't convert cuda:0 device type tensor to numpy"),
    "the CPU's generator": (lambda t: t.normal_(generator=torch.Generator()), "for generator"),
    "freed storage": (lambda t: (t.untyped_storage().resize_(0), t + 1), "illegal memory access"),
    "pinning": (lambda t: t.pin_memory(), "only dense CPU tensors can be pinned"),
    "a ninth GPU": (lambda t: t.to("cuda:8"), "invalid device ordinal"),
    "a kernel of CUDA's alone": (lambda t: torch.batch_norm_stats(t[None], 0.1), "cannot run"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses_what_a_gpu_refuses(name):
    action, words = REFUSED[name]
    with pytest.raises((RuntimeError, TypeError), match=words):
        action(torch.ones(3, device="cuda"))


def test_it_takes_from_the_cpu_what_a_gpu_takes():
    values = torch.arange(3.0, device="cuda")
    assert (values * torch.tensor(2.0))[torch.tensor([2, 1])].tolist() == [4, 2]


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


def test_offloading_makes_a_copy_and_frees_the_device():
    before, values = torch.cuda.memory_allocated(), torch.zeros(1000, device="cuda")
    assert torch.cuda.memory_allocated() == before + 4000
    offloaded = values.cpu().pin_memory()
    values.add_(1)
    del values
    assert torch.cuda.memory_allocated() == before
    assert offloaded.is_pinned()
    assert not offloaded.any()


def test_a_saved_tensor_returns_to_its_gpu():
    file = io.BytesIO()
    torch.save(torch.arange(3, device="cuda:2"), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert (str(loaded.device), loaded.tolist()) == ("cuda:2", [0, 1, 2])


def test_streams_can_be_told_apart():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
