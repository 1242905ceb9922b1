"""Matrix products, norms and dtypes that only CUDA's kernels have, against float64."""

import pytest
import torch
import torch.nn.functional as F
from float64 import assert_near, assert_near_with_gradients, drawn, exact

from harness import emulated

one_rank = pytest.mark.dist(world_size=1)
FP8 = torch.float8_e4m3fn


def needs_capability(major):
    if not emulated.is_on() and torch.cuda.get_device_capability()[0] != major:
        pytest.skip(f"needs a GPU of compute capability {major}")


@one_rank
@pytest.mark.parametrize("name", ["mm", "addmm", "bmm", "baddbmm"])
def test_a_product_with_an_fp32_result(name):
    batch = (2,) if "b" in name else ()
    inputs = [drawn(*batch, *shape, dtype=torch.bfloat16) for shape in ((5, 64), (64, 3))]
    factors = {"beta": 0.5, "alpha": 2} if "add" in name else {}
    if factors:
        inputs.insert(0, drawn(*batch, 5, 3))
    product, out = getattr(torch, name), drawn(*batch, 5, 3)
    truth = product(*map(exact, inputs), **factors)
    assert_near(product(*inputs, out_dtype=torch.float32, **factors), truth, torch.float32)
    product(*inputs, out_dtype=torch.float32, **factors, out=out)
    assert_near(out, truth)
    with pytest.raises(RuntimeError, match="dtype"):
        product(*inputs, out_dtype=torch.float16)


@one_rank
def test_a_16_bit_product_in_place_and_with_mixed_dtypes():
    total, first, second = (drawn(8, 8, dtype=torch.float16) for _ in range(3))
    truth = exact(total) + exact(first) @ exact(second)
    assert total.addmm_(first, second) is total
    assert_near(total, truth)
    assert torch.mm(first, second, out=first.new_empty(0)).shape == (8, 8)
    with pytest.raises(RuntimeError, match="dtype"):
        first @ second.float()


@one_rank
def test_a_grouped_product_and_its_gradients():
    sizes = [16, 0, 32]
    ends = torch.tensor(sizes, device="cuda").cumsum(0, dtype=torch.int32)
    assert_near_with_gradients(
        lambda tokens, experts: torch._grouped_mm(tokens, experts.mT, ends),
        lambda tokens, experts: torch.cat(list(map(F.linear, tokens.split(sizes), experts))),
        [drawn(48, 16, dtype=torch.bfloat16), drawn(3, 24, 16, dtype=torch.bfloat16)],
    )


def scales(*shape):
    return (torch.rand(shape) + 0.5).cuda()


def by_blocks(scale, rows, columns):
    return torch.kron(exact(scale).contiguous(), torch.ones(rows, columns))


def column_major(tensor):
    return tensor.mT.contiguous().mT


@one_rank
@pytest.mark.parametrize("recipe", ["TensorWise", "RowWise"])
def test_a_float8_product(recipe):
    needs_capability(9)
    first, second = drawn(32, 64, dtype=FP8), drawn(16, 64, dtype=FP8).T
    shapes = [(32, 1), (1, 16)] if recipe == "RowWise" else [(), ()]
    scale_a, scale_b = (scales(*shape) for shape in shapes)
    bias, out = drawn(16, dtype=torch.bfloat16), drawn(32, 16, dtype=torch.bfloat16)
    truth = exact(first) @ exact(second) * exact(scale_a) * exact(scale_b) + exact(bias)
    torch._scaled_mm(first, second, scale_a, scale_b, bias, out_dtype=torch.bfloat16, out=out)
    assert_near(out, truth)
    kind = getattr(F.ScalingType, recipe)
    assert_near(F.scaled_mm(first, second, scale_a, kind, scale_b, kind, bias=bias), truth)
    with pytest.raises(RuntimeError, match="major"):
        torch._scaled_mm(first, second.contiguous(), scale_a, scale_b, out_dtype=torch.bfloat16)


@one_rank
def test_a_float8_product_with_scales_for_blocks_of_128():
    needs_capability(9)
    first, second = drawn(128, 512, dtype=FP8), drawn(256, 512, dtype=FP8).T
    scale_a, scale_b = column_major(scales(128, 4)), column_major(scales(4, 2))
    truth = (
        exact(first) * by_blocks(scale_a, 1, 128) @ (exact(second) * by_blocks(scale_b, 128, 128))
    )
    assert_near(torch._scaled_mm(first, second, scale_a, scale_b, out_dtype=torch.bfloat16), truth)
    strips, squares = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    assert_near(F.scaled_mm(first, second, scale_a, strips, scale_b, squares), truth)


@one_rank
@pytest.mark.parametrize("bits", [8, 4])
def test_a_product_with_swizzled_scales(bits):
    """MXFP8 and NVFP4, packed by torch's own test helpers."""
    from torch.testing._internal import common_quantized as packing

    needs_capability(10)
    block, scale_dtype = (32, torch.float8_e8m0fnu) if bits == 8 else (16, FP8)
    operands, swizzled, truths = [], [], []
    for rows in (144, 32):
        values = torch.tensor([0, 0.5, -1, 1.5, -2, 3, 4, -6])[torch.randint(8, (rows, 256))]
        scale = 2.0 ** torch.randint(-3, 3, (rows, 256 // block))
        packed = packing._bfloat16_to_float4_e2m1fn_x2(values.bfloat16())
        operands.append((values.to(FP8) if bits == 8 else packed).cuda())
        swizzled.append(packing.to_blocked(scale).to(scale_dtype).cuda())
        truths.append(values * by_blocks(scale, 1, block))
    product = torch._scaled_mm(operands[0], operands[1].T, *swizzled, out_dtype=torch.bfloat16)
    assert_near(product, truths[0] @ truths[1].T)


@one_rank
def test_grouped_float8_products():
    needs_capability(9)
    ends = torch.tensor([16, 48], dtype=torch.int32, device="cuda")
    groups, rows = [slice(0, 16), slice(16, 48)], F.ScalingType.RowWise
    first, experts = drawn(48, 32, dtype=FP8), drawn(2, 16, 32, dtype=FP8).mT
    scale_a, scale_b = scales(48), scales(2, 16)
    left, right = exact(first) * exact(scale_a)[:, None], exact(experts) * exact(scale_b)[:, None]
    truth = torch.cat([left[group] @ expert for group, expert in zip(groups, right, strict=True)])
    assert_near(F.scaled_grouped_mm(first, experts, scale_a, rows, scale_b, rows, offs=ends), truth)

    # As for the experts' gradients, where the groups split the sum.
    first, second = drawn(32, 48, dtype=FP8), drawn(16, 48, dtype=FP8).T
    scale_a, scale_b = scales(2 * 32), scales(2 * 16)
    truth = torch.stack([exact(first)[:, group] @ exact(second)[group] for group in groups])
    truth *= exact(scale_a).view(2, 32, 1) * exact(scale_b).view(2, 1, 16)
    product = torch._scaled_grouped_mm(
        first, second, scale_a, scale_b, ends, None, None, torch.bfloat16
    )
    assert_near(product, truth)


@pytest.mark.dist(world_size=2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_sync_batch_norm_on_unequal_batches(dist_env, dtype, is_channels_last):
    """Unless the channels are last, the gradients of fp32 weights have the input's rounding."""
    torch.manual_seed(0)
    whole, grad_out = drawn(7, 3, 4, 5, dtype=dtype) * 2 + 1, drawn(7, 3, 4, 5, dtype=dtype)
    if is_channels_last:
        whole, grad_out = (t.to(memory_format=torch.channels_last) for t in (whole, grad_out))
    plain, synced = torch.nn.BatchNorm2d(3).double(), torch.nn.SyncBatchNorm(3).cuda()
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter)
    synced.load_state_dict(plain.state_dict())
    share = slice(0, 2) if dist_env.rank == 0 else slice(2, 7)
    batch, exact_batch = whole[share].requires_grad_(), exact(whole).requires_grad_()
    out, truth = synced(batch), plain(exact_batch)
    out.backward(grad_out[share])
    truth.backward(exact(grad_out))
    assert_near(out, truth[share])
    assert_near(batch.grad, exact_batch.grad[share])
    for name in ("weight", "bias"):
        grad, true_grad = getattr(synced, name).grad, getattr(plain, name).grad
        torch.distributed.all_reduce(grad)
        assert_near(grad, true_grad, torch.float32 if is_channels_last else dtype)
        if dtype == torch.bfloat16 and not is_channels_last:
            assert (exact(grad) - true_grad).norm() > 1e-4 * true_grad.norm()
    assert_near(synced.running_mean, plain.running_mean)
    assert_near(synced.running_var, plain.running_var)


@one_rank
def test_the_statistics_of_equal_batches():
    whole = drawn(2, 6, 3)
    means, invstds = zip(*(torch.batch_norm_stats(part, 1e-3) for part in whole), strict=True)
    joined = torch.stack(means), torch.stack(invstds)
    mean, invstd = torch.batch_norm_gather_stats(whole[0], *joined, None, None, 0.1, 1e-3, 6)
    truth = F.batch_norm(exact(whole).flatten(0, 1), None, None, training=True, eps=1e-3)
    out = torch.empty_like(whole[0])
    assert_near(
        torch.batch_norm_elemt(whole[0], None, None, mean, invstd, 1e-3, out=out), truth[:6]
    )


@one_rank
def test_rms_norm():
    def norm(values, weight):
        return F.rms_norm(values, (16,), weight, 1e-5)

    inputs = [drawn(3, 16, dtype=torch.bfloat16), drawn(16, dtype=torch.bfloat16)]
    assert_near_with_gradients(norm, norm, inputs)


@one_rank
def test_a_layer_norm_keeps_its_statistics_in_fp32():
    def norm(values, weight, bias):
        return F.layer_norm(values, (16,), weight, bias)

    inputs = [drawn(*shape, dtype=torch.bfloat16) for shape in ((3, 16), (16,), (16,))]
    assert_near_with_gradients(norm, norm, inputs)
    _, mean, _ = torch.native_layer_norm(inputs[0], (16,), None, None, 1e-5)
    assert_near(mean, exact(inputs[0]).mean(-1, keepdim=True), torch.float32)


def resized(mode):
    return lambda images: F.interpolate(images, size=3, mode=mode, antialias=True)


def against_labels(loss, *labels):
    return lambda x: loss(x.view(2, -1), torch.tensor(labels, device=x.device), reduction="none")


IN_16_BITS = {
    "avg_pool3d": lambda x: F.avg_pool3d(x, 2),
    "bilinear": resized("bilinear"),
    "bicubic": resized("bicubic"),
    "convolution": lambda x: F.conv2d(x, x[:, :, :3, :3]),
    "multi_margin_loss": against_labels(F.multi_margin_loss, 1, 5),
    "multilabel_margin_loss": against_labels(F.multilabel_margin_loss, *[[3] + [-1] * 71] * 2),
    "polygamma": lambda x: torch.polygamma(2, x.abs() + 1),
    "rrelu": lambda x: F.rrelu(x, 0.25, 0.25, training=True),
    "weight_norm": lambda x: torch._weight_norm(x, x[:, :1, :1, :1].clone(), 0),
}


@one_rank
@pytest.mark.parametrize("name", IN_16_BITS)
def test_a_dtype_that_the_cpu_lacks(name):
    function = IN_16_BITS[name]
    assert_near_with_gradients(function, function, [drawn(2, 2, 6, 6, dtype=torch.float16)])


@one_rank
def test_a_histogram_of_integers_and_rounding_in_fp16():
    counts = torch.histc(torch.tensor([0, 1, 1, 3], device="cuda"), bins=4, min=0, max=4)
    assert (counts.dtype, counts.tolist()) == (torch.int64, [1, 2, 0, 1])
    assert torch.tensor(1234.0, device="cuda").half().round(decimals=-2).item() == 1200


@one_rank
def test_a_rotary_embedding_by_complex_numbers():
    """Its backward pass copies conjugated views."""

    def rotated(pairs, angles):
        turns = torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(torch.view_as_complex(pairs) * turns)

    assert_near_with_gradients(rotated, rotated, [drawn(5, 4, 2), drawn(5, 4)])
