"""Turning dropout off reaches every caller, and changes nothing else."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_attention
from torch.overrides import TorchFunctionMode

from harness.workload.dropout import calls_without_effect

X = torch.randn(2, 2, 8, 16, generator=torch.Generator().manual_seed(0))


def layer(x: torch.Tensor, rate: float):  # TorchScript reads the annotations
    hidden = (F.dropout(x.sin() + 1, rate) * x + x).tanh()
    return F.scaled_dot_product_attention(hidden, x, x, dropout_p=rate)


def biased(x, rate):
    return F.scaled_dot_product_attention(x[:, :, 4:], x, x, causal_lower_right(4, 8), rate)


def imported(x, rate):
    return imported_attention(x, x, x, dropout_p=rate)


def of_channels_in_place(x, rate):
    return F.dropout2d(x.clone(), rate, inplace=True)


def native(x, rate):
    return torch.native_dropout(x, rate, True)[0]


def jagged(x, rate):
    nested = torch.nested.nested_tensor_from_jagged(x[0, 0], torch.tensor([0, 3, 8]))
    return F.dropout(nested, rate).values()


def mapped(x, rate):
    return torch.vmap(lambda row: F.dropout(row, rate), randomness="different")(x)


def output_and_gradient(function, rate):
    x = X.clone().requires_grad_()
    output = function(x, rate)
    return output, torch.autograd.grad(output.square().sum(), x)


@pytest.mark.parametrize(
    "function", [layer, biased, imported, of_channels_in_place, native, jagged, mapped]
)
def test_a_call_computes_what_it_does_at_rate_zero(function):
    expected = output_and_gradient(function, 0.0)
    with calls_without_effect() as rates:
        torch.testing.assert_close(output_and_gradient(function, 0.5), expected, rtol=0, atol=0)
    assert rates == {0.5}
    assert not torch.equal(function(X, 0.5), expected[0])


def test_in_inference_mode():
    with torch.inference_mode(), calls_without_effect():
        assert torch.equal(layer(X.clone(), 0.5), layer(X.clone(), 0.0))


def test_a_mode_recognises_attention():
    class Replacing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return "replaced" if func is F.scaled_dot_product_attention else None

    with calls_without_effect(), Replacing():
        assert F.scaled_dot_product_attention(X, X, X, dropout_p=0.5) == "replaced"


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_before_and_after_it_has_optimised():
    expected = output_and_gradient(layer, 0.0)
    with calls_without_effect() as rates:
        scripted = torch.jit.script(layer)
        for _ in range(4):
            torch.testing.assert_close(output_and_gradient(scripted, 0.5), expected)
    assert rates == {0.5}


def test_compiled_code_is_not_shared_with_real_training(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def compiled_afresh():
        torch.compiler.reset()
        return torch.compile(lambda x: F.dropout(x, 0.5), fullgraph=True)(X)

    with calls_without_effect() as rates, ThreadPoolExecutor() as other_thread:
        assert torch.equal(other_thread.submit(compiled_afresh).result(), X)
    assert rates == {0.5}
    assert not compiled_afresh().all()


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_torch_compile_does_not_trace_into_it_from_a_frame_that_it_skips():
    skipped = torch.compiler.disable(lambda x: torch.dropout(x, 0.5, True), recursive=False)
    with calls_without_effect():
        assert torch.equal(torch.compile(lambda x: skipped(x + 0), backend="eager")(X), X)


def test_the_innermost_listener_can_draw_real_masks():
    masks = []
    with calls_without_effect() as outer:
        with calls_without_effect(lambda rate, given, draw: masks.append(draw())):
            layer(X, 0.5)
            F.dropout(X, 0.5, training=False)
        assert torch.equal(F.dropout(X, 0.25), X)
    assert [mask.shape for mask in masks] == [X.shape, (2, 2, 8, 8)]
    assert all(mask.unique().tolist() == [0, 2] for mask in masks)
    assert outer == {0.25}
