"""FlexAttention against attention that is written out in float64."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

pytestmark = [
    pytest.mark.dist(world_size=1),
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
]
LENGTH, HEADS, WIDTH = 256, 4, 16


def inputs(dtype=torch.float32):
    """A query, a key and a value with half as many heads, and a slope for each head."""
    shapes = [(2, heads, LENGTH, WIDTH) for heads in (HEADS, HEADS // 2, HEADS // 2)]
    tensors = [torch.randn(shape).to("cuda", dtype) for shape in shapes]
    return [tensor.requires_grad_() for tensor in (*tensors, torch.rand(HEADS, device="cuda"))]


def reference(query, key, value, slopes, visible):
    key, value = (tensor.double().repeat_interleave(2, dim=1) for tensor in (key, value))
    scores = query.double() @ key.mT / math.sqrt(WIDTH) * (2 * slopes.double())[:, None, None]
    scores = scores.masked_fill(~visible, -math.inf)
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def attention(query, key, value, slopes, block_mask):
    factors = 2 * slopes
    output, extras = flex_attention(
        query,
        key,
        value,
        score_mod=lambda score, batch, head, row, column: score * factors[head],
        block_mask=block_mask,
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),
    )
    return output, extras.lse


def assert_agrees(function, tensors, block_mask, visible, error=1e-5):
    """The output, the log-sum-exp and the gradients through both, each relative to its norm."""
    actual, expected = function(*tensors, block_mask), reference(*tensors, visible)
    weights = [torch.randn_like(result) for result in actual]
    actual += torch.autograd.grad(actual, tensors, weights)
    expected += torch.autograd.grad(expected, tensors, [weight.double() for weight in weights])
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.double() - theirs).norm() < error * theirs.norm()


def documents():
    """A causal mask within each of three documents, as a block mask and written out."""
    positions = torch.arange(LENGTH, device="cuda")
    document = positions // 100

    def is_visible(batch, head, row, column):
        return (row >= column) & (document[row] == document[column])

    block_mask = create_block_mask(is_visible, None, None, LENGTH, LENGTH, device="cuda")
    return block_mask, is_visible(0, 0, positions[:, None], positions)


def test_without_compiling():
    assert_agrees(attention, inputs(), *documents())


def test_compiled_in_bf16():
    assert_agrees(torch.compile(attention), inputs(torch.bfloat16), *documents(), error=2**-6)


def test_compiled_it_goes_by_the_lists_of_blocks():
    """The first row of blocks has a partial one, and the second a full one."""

    def lists(counts, indices):
        return (torch.tensor([[part]], dtype=torch.int32).cuda() for part in (counts, indices))

    block_mask = BlockMask.from_kv_blocks(
        *lists([1, 0], [[1, 0], [0, 1]]),
        *lists([0, 1], [[0, 1], [0, 1]]),
        mask_mod=lambda batch, head, row, column: column % 2 == 0,
    )
    visible = torch.zeros(LENGTH, LENGTH, dtype=torch.bool, device="cuda")
    visible[:128, 128::2] = visible[128:, :128] = True
    assert_agrees(torch.compile(attention), inputs(), block_mask, visible)


def test_selective_recomputation_can_keep_a_compiled_region():
    compiled = torch.compile(attention, options={"wrap_inductor_compiled_regions": True})
    seen = []

    def keep_all(context, operator, *args, **kwargs):
        seen.append(operator)
        return True

    def recomputed(*arguments):
        def contexts():
            return create_selective_checkpoint_contexts(keep_all)

        return checkpoint(compiled, *arguments, use_reentrant=False, context_fn=contexts)

    assert_agrees(recomputed, inputs(), *documents())
    assert torch.ops.higher_order.inductor_compiled_code in seen
    assert torch.ops.aten.bmm.default not in seen


def test_compiled_it_refuses_small_heads():
    query = torch.ones(1, 1, 128, 8, device="cuda")
    with pytest.raises(Exception, match="at least 16"):
        torch.compile(flex_attention)(query, query, query)
