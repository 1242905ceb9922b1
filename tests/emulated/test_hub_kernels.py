"""What would come from the Hugging Face Hub, or from flash-attn."""

import importlib.util
import itertools
import sys

import pytest
import torch

from harness import emulated
from harness.emulated import stand_ins

pytestmark = pytest.mark.dist(world_size=1)

# The `kernels` package is no dependency. Like it, this binds its functions in several modules.
KERNELS = {
    "__init__.py": "from kernels.load import *\nfrom kernels.layer import kernelize, load_layer",
    "load.py": "get_kernel = get_locked_kernel = has_kernel = lambda *_, **__: 1 / 0",
    "layer.py": (
        "from kernels.load import get_kernel\n"
        "load_layer = lambda: get_kernel('some/layer')\n"
        "kernelize = lambda model, **_: load_layer()"
    ),
}


def forget_kernels():
    names = [name for name in sys.modules if name.split(".")[0] == "kernels"]
    return {name: sys.modules.pop(name) for name in names}


def test_the_kernels_package_fetches_nothing(tmp_path):
    (tmp_path / "kernels").mkdir()
    for name, text in KERNELS.items():
        (tmp_path / "kernels" / name).write_text(text)
    sys.path.insert(0, str(tmp_path))
    installed = forget_kernels()  # another test's library may have imported the real one
    try:
        kernels = importlib.import_module("kernels")
    finally:
        forget_kernels()
        sys.modules.update(installed)
    model = torch.nn.Linear(1, 1)
    assert kernels.kernelize(model, mode="training") is model
    assert "the Hub's kernels, by the layers' own code" in stand_ins.in_use()
    assert not kernels.has_kernel("some/layer")
    with pytest.raises(FileNotFoundError, match=f"some/layer {emulated.NO_KERNEL}"):
        kernels.load_layer()
    assert kernels.get_kernel("kernels-community/flash-attn2", version=4).flash_attn_varlen_func


def attention_in_float64(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0):
    """Of one sequence, a query at a time."""
    k, v = (t.repeat_interleave(q.size(1) // k.size(1), dim=1) for t in (k, v))
    left, right = (side if side >= 0 else len(q) + len(k) for side in window_size)
    rows = []
    for row, query in enumerate(q):
        diagonal = row + len(k) - len(q)
        seen = slice(max(diagonal - left, 0), max(diagonal + (0 if causal else right) + 1, 0))
        scores = (query * k[seen]).sum(-1, keepdim=True) / q.size(-1) ** 0.5
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        rows.append((scores.softmax(0) * v[seen]).sum(0))
    return torch.stack(rows)


def assert_same_with_gradients(actual, expected, inputs, exact_inputs):
    upstream = torch.randn_like(actual)
    results = actual, *torch.autograd.grad(actual, inputs, upstream)
    truths = expected, *torch.autograd.grad(expected, exact_inputs, upstream.cpu().double())
    for result, truth in zip(results, truths, strict=True):
        torch.testing.assert_close(result.cpu(), truth.to(result.dtype))


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"window_size": (2, 1)}, {"causal": True, "softcap": 1.5}],
    ids=str,
)
def test_flash_attention(options):
    from harness.emulated import flash_attention

    # The second sequence has more keys than queries, and the third has fewer.
    query_bounds, key_bounds = [0, 4, 6, 11], [0, 4, 9, 12]
    values = [torch.randn(shape).bfloat16() for shape in ((11, 4, 8), (12, 2, 8), (12, 2, 8))]
    inputs = [value.cuda().requires_grad_() for value in values]
    q, k, v = exact = [value.double().requires_grad_() for value in values]

    spans = zip(itertools.pairwise(query_bounds), itertools.pairwise(key_bounds), strict=True)
    parts = [attention_in_float64(q[a:b], k[c:d], v[c:d], **options) for (a, b), (c, d) in spans]
    bounds = torch.tensor([query_bounds, key_bounds], dtype=torch.int32, device="cuda")
    packed = flash_attention.flash_attn_varlen_func(*inputs, *bounds, 5, 5, **options)
    assert_same_with_gradients(packed, torch.cat(parts), inputs, exact)
    with pytest.raises(RuntimeError, match="max_seqlen is less"):
        flash_attention.flash_attn_varlen_func(*inputs, *bounds, 4, 5, **options)

    whole = flash_attention.flash_attn_func(*(t[None] for t in inputs), **options)[0]
    assert_same_with_gradients(whole, attention_in_float64(q, k, v, **options), inputs, exact)
    with pytest.raises(RuntimeError, match="fp16 or in bf16"):
        flash_attention.flash_attn_func(*(t[None].float() for t in inputs))


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_a_flash_attention_that_cannot_run_says_what_can():
    from transformers import LlamaConfig, LlamaModel

    if importlib.util.find_spec("kernels") or importlib.util.find_spec("flash_attn"):
        pytest.skip("transformers would find a FlashAttention")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 8}
    config = LlamaConfig(**sizes, num_hidden_layers=1, attn_implementation="flash_attention_2")
    with pytest.raises(ImportError, match=f'{emulated.NO_KERNEL}.*attn_implementation="sdpa"'):
        LlamaModel(config)
