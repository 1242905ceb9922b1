"""The fused attention operators, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from float64 import assert_near, assert_near_with_gradients, drawn, exact
from torch.nn.attention import SDPBackend, sdpa_kernel

aten = torch.ops.aten
one_rank = pytest.mark.dist(world_size=1)
BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def scores_of(query, key, bias=0.0, sees=None, scale=None):
    key = key.repeat_interleave(query.size(-3) // key.size(-3), dim=-3)
    scores = query @ key.mT * (scale or query.size(-1) ** -0.5) + bias
    if sees:
        rows, columns = torch.arange(query.size(-2))[:, None], torch.arange(key.size(-2))
        scores = scores.masked_fill(~sees(rows, columns), -math.inf)
    return scores


def attended(query, key, value, *bias, **settings):
    value = value.repeat_interleave(query.size(-3) // value.size(-3), dim=-3)
    return scores_of(query, key, *bias, **settings).softmax(-1) @ value


def causal(row, column):
    return column <= row


def inputs_of(queries=24, keys=24, key_heads=4, value_size=16, dtype=torch.float16):
    return [
        drawn(2, 4, queries, 16, dtype=dtype),
        drawn(2, key_heads, keys, 16, dtype=dtype),
        drawn(2, key_heads, keys, value_size, dtype=dtype),
    ]


@one_rank
@pytest.mark.parametrize(
    ("backend", "sizes", "is_causal"),
    [
        ("flash", {"key_heads": 2, "dtype": torch.bfloat16}, True),
        ("flash", {"keys": 40}, False),
        ("efficient", {"keys": 40, "dtype": torch.float32}, True),
        ("efficient", {"value_size": 8}, True),
        ("cudnn", {"key_heads": 1}, True),
    ],
)
def test_output_and_gradients(backend, sizes, is_causal):
    def compute(*inputs):
        with sdpa_kernel(BACKENDS[backend]):
            out = F.scaled_dot_product_attention(
                *inputs, is_causal=is_causal, scale=0.3, enable_gqa="key_heads" in sizes
            )
        assert backend in type(out.grad_fn).__name__.lower()
        return out

    def truth(*inputs):
        return attended(*inputs, sees=causal if is_causal else None, scale=0.3)

    assert_near_with_gradients(compute, truth, inputs_of(**sizes))


@one_rank
def test_a_bias_and_its_gradient():
    inputs = [*inputs_of(keys=21, dtype=torch.float32), drawn(1, 4, 24, 21)]
    assert_near_with_gradients(F.scaled_dot_product_attention, attended, inputs)


@one_rank
@pytest.mark.parametrize("backend", ["efficient", "cudnn"])
def test_a_mask(backend):
    mask = (torch.rand(2, 1, 24, 24) < 0.7) | torch.eye(24, dtype=torch.bool)
    with sdpa_kernel(BACKENDS[backend]):
        assert_near_with_gradients(
            lambda *inputs: F.scaled_dot_product_attention(*inputs, mask.cuda()),
            lambda *inputs: attended(*inputs, sees=lambda *_: mask),
            inputs_of(),
        )


@one_rank
def test_the_log_sum_exp_in_each_kernels_shape():
    inputs = inputs_of()
    truth = scores_of(exact(inputs[0]), exact(inputs[1]), sees=causal).logsumexp(-1)
    flash = aten._scaled_dot_product_flash_attention(*inputs, is_causal=True)[1]
    efficient = aten._scaled_dot_product_efficient_attention(*inputs, None, True, 0.0, True)[1]
    cudnn = aten._scaled_dot_product_cudnn_attention(*inputs, None, True, 0.0, True)[1]
    assert (efficient.shape, cudnn.shape) == ((2, 4, 32), (2, 4, 24, 1))
    for log_sum_exp in (flash, efficient[..., :24], cudnn[..., 0]):
        assert log_sum_exp.dtype == torch.float32
        assert_near(log_sum_exp, truth, torch.float16)


@one_rank
@pytest.mark.parametrize("backend", BACKENDS)
def test_dropout_is_the_same_in_both_passes_and_follows_the_seed(backend):
    query, key, value = inputs_of(queries=16, keys=16)
    identity = torch.eye(16, device="cuda", dtype=value.dtype).repeat(2, 4, 1, 1)

    def compute(*inputs, seed=1):
        torch.cuda.manual_seed(seed)
        with sdpa_kernel(BACKENDS[backend]):
            return F.scaled_dot_product_attention(*inputs, dropout_p=0.25)

    kept = compute(query, key, identity).cpu() != 0
    assert 0.7 < kept.float().mean() < 0.8
    assert not torch.equal(kept, compute(query, key, identity, seed=2).cpu() != 0)
    assert_near_with_gradients(
        compute,
        lambda query, key, value: (scores_of(query, key).softmax(-1) * kept / 0.75) @ value,
        [query, key, value],
    )


@one_rank
def test_without_dropout_nothing_is_drawn():
    inputs, before = inputs_of(), torch.cuda.get_rng_state()
    F.scaled_dot_product_attention(*inputs)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@one_rank
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_causal_mask_from_the_lower_right(dtype):
    from torch.nn.attention.bias import causal_lower_right

    assert_near_with_gradients(
        lambda *inputs: F.scaled_dot_product_attention(*inputs, causal_lower_right(8, 24)),
        lambda *inputs: attended(*inputs, sees=lambda row, column: column <= row + 16),
        inputs_of(queries=8, dtype=dtype),
    )


@one_rank
@pytest.mark.parametrize("backend", ["flash", "efficient"])
def test_packed_sequences_with_a_window(backend):
    offsets = torch.tensor([0, 5, 17, 24], dtype=torch.int32, device="cuda")
    document = torch.bucketize(torch.arange(24), offsets.cpu(), right=True)

    def compute(*inputs):
        packing = offsets, offsets, 12, 12
        if backend == "flash":
            window = {"window_size_left": 3, "window_size_right": 0}
            return aten._flash_attention_forward(*inputs, *packing, 0.0, True, False, **window)[0]
        batches = [tensor[None] for tensor in inputs]
        return aten._efficient_attention_forward(*batches, None, *packing, 0.0, 1, True)[0][0]

    def sees(row, column):
        before = 3 if backend == "flash" else 24
        return (document[row] == document[column]) & (column <= row) & (column >= row - before)

    def truth(*inputs):
        return attended(*(tensor.transpose(0, 1) for tensor in inputs), sees=sees).transpose(0, 1)

    inputs = [drawn(24, 4, 16, dtype=torch.float16) for _ in range(3)]
    assert_near_with_gradients(compute, truth, inputs)


@one_rank
def test_what_the_fused_kernels_refuse():
    with pytest.raises(RuntimeError, match="FlashAttention"):
        aten._scaled_dot_product_flash_attention(*inputs_of(dtype=torch.float32))
    with sdpa_kernel(BACKENDS["flash"]), pytest.raises(RuntimeError, match="No available kernel"):
        F.scaled_dot_product_attention(*inputs_of(dtype=torch.float32))
    inputs = inputs_of(dtype=torch.float64)
    assert_near(F.scaled_dot_product_attention(*inputs), attended(*map(exact, inputs)))


@pytest.mark.dist(world_size=2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_context_parallelism(dist_env, dtype):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.experimental import context_parallel
    from torch.distributed.tensor.experimental._attention import context_parallel_unshard

    torch.manual_seed(0)
    mesh = init_device_mesh("cuda", (2,))
    inputs = inputs_of(queries=128, keys=128, dtype=dtype)
    exact_inputs = [exact(tensor).requires_grad_() for tensor in inputs]
    truth = attended(*exact_inputs, sees=causal)
    expected = [truth, *torch.autograd.grad(truth.sum(), exact_inputs)]
    with context_parallel(mesh, buffers=inputs, buffer_seq_dims=[2, 2, 2]):
        shards = [tensor.clone().requires_grad_() for tensor in inputs]
        out = F.scaled_dot_product_attention(*shards, is_causal=True)
        results = [out.detach(), *torch.autograd.grad(out, shards, torch.ones_like(out))]
        results = context_parallel_unshard(mesh, results, [2] * 4)
    for result, whole in zip(results, expected, strict=True):
        assert_near(result, whole)


@one_rank
def test_an_encoder_in_evaluation_drops_its_padding():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2, torch.nn.LayerNorm(16)).eval()
    tokens, is_padding = drawn(2, 5, 16), torch.arange(5) >= torch.tensor([[3], [5]])
    with torch.no_grad():
        truth = encoder.double()(exact(tokens), src_key_padding_mask=is_padding)
        out = encoder.float().cuda()(tokens, src_key_padding_mask=is_padding.cuda())
        assert torch.jit.script(encoder)(tokens).shape == tokens.shape
    assert not truth[0, 3:].any()
    assert_near(out, truth)
