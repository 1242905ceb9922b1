"""The multi-tensor kernels agree with float64, refuse what CUDA's do, and hide no race."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from harness.emulated import races
from harness.engines.standins import multi_tensor

pytestmark = pytest.mark.dist(world_size=1)

CHUNK = 65536
FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
# fp32 holds these exactly, so that the references need not round them as the bindings do.
BETAS = (0.875, 0.96875)


def new_flag(value=0):
    return torch.full([1], value, dtype=torch.int32, device="cuda")


def random(dtype=FP32):
    return [torch.randn(shape).to("cuda", dtype) for shape in [(7,), (3, 5)]]


def zeros(dtype=FP32):
    return [torch.zeros_like(tensor) for tensor in random(dtype)]


def exact(tensors):
    return [tensor.cpu().double() for tensor in tensors]


def assert_rounded(actual, expected):
    for tensor, truth in zip(actual, expected, strict=True):
        assert_close(tensor.cpu(), truth.detach().to(tensor.dtype))


def step_in_float64(optimizer, gradients):
    for weight, gradient in zip(optimizer.param_groups[0]["params"], gradients, strict=True):
        weight.grad = gradient
    optimizer.step()


def test_adam_steps_as_torchs_does_in_float64(dist_env):
    for mode, gradient_dtype in itertools.product([0, 1], [FP32, FP16, BF16]):
        weights, moments = random(), [zeros(), zeros()]
        expected = exact(weights)
        reference = [torch.optim.Adam, torch.optim.AdamW][mode]
        optimizer = reference(expected, lr=0.1, betas=BETAS, eps=1e-3, weight_decay=0.2)
        for step in (1, 2, 3):
            gradients = random(gradient_dtype)
            settings = 0.1, *BETAS, 1e-3, step, mode, 1, 0.2, 4.0
            dtypes = [(gradient_dtype, FP32, FP32, FP32)]
            lists = [gradients, weights, *moments]
            multi_tensor.adam(CHUNK, new_flag(1), lists, *settings, dtypes=dtypes)
            step_in_float64(optimizer, [gradient / 4 for gradient in exact(gradients)])
        assert_rounded(weights, expected)
        assert_rounded(moments[1], [optimizer.state[weight]["exp_avg_sq"] for weight in expected])


def test_adam_computes_in_fp32_and_can_leave_the_bias(dist_env):
    gradients = [gradient * 1e-4 for gradient in random(FP16)]  # whose squares fp16 cannot hold
    weights = random(FP16)
    ratio = (1 - BETAS[0]) / (1 - BETAS[1]) ** 0.5
    expected = [w - ratio * g.sign() for w, g in zip(exact(weights), exact(gradients), strict=True)]
    lists = [gradients, weights, zeros(FP16), zeros(FP16)]
    multi_tensor.adam(CHUNK, new_flag(), lists, 1, *BETAS, 1e-20, 1, 1, 0, 0, dtypes=[(FP16,) * 4])
    assert_rounded(weights, expected)


def test_sgd_steps_as_torchs_does_in_float64_unless_the_flag_is_set(dist_env):
    dtypes = [(FP16, FP32, FP32, FP16)]
    for momentum, dampening, nesterov in [(0, 0, False), (0.9, 0.5, False), (0.9, 0, True)]:
        weights, buffers, copies = random(), zeros(), zeros(FP16)
        expected = exact(weights)
        optimizer = torch.optim.SGD(expected, 0.1, momentum, dampening, 0.2, nesterov)
        for step, overflow in enumerate([0, 1, 0]):
            gradients = random(FP16)
            settings = 0.2, momentum, dampening, 0.1, nesterov, step == 0, False, 0.5
            lists = [gradients, weights, buffers, copies]
            multi_tensor.sgd(CHUNK, new_flag(overflow), lists, *settings, dtypes=dtypes)
            if not overflow:
                step_in_float64(optimizer, [gradient / 2 for gradient in exact(gradients)])
        assert_rounded(weights, expected)
        assert_rounded(copies, expected)


def test_sgd_can_keep_the_decay_out_of_the_momentum(dist_env):
    lists = gradients, weights, buffers = random(), random(), zeros()
    expected = [0.98 * w - 0.1 * g for w, g in zip(exact(weights), exact(gradients), strict=True)]
    settings = 0.2, 0.9, 0, 0.1, False, True, True, 1
    multi_tensor.sgd(CHUNK, new_flag(), lists, *settings, dtypes=[(FP32,) * 3])
    assert_rounded(weights, expected)
    assert_rounded(buffers, exact(gradients))


def test_sgd_in_fp16_rounds_as_torchs_does(dist_env):
    weight, buffer = torch.rand(2, 1000, dtype=FP16, device="cuda")
    expected = weight.clone()
    optimizer = torch.optim.SGD([expected], lr=0.25, momentum=0.125)
    for step in range(3):
        expected.grad = torch.rand_like(weight)
        lists = [[expected.grad], [weight], [buffer]]
        settings = 0, 0.125, 0, 0.25, False, step == 0, False, 1
        multi_tensor.sgd(CHUNK, new_flag(), lists, *settings, dtypes=[(FP16,) * 3])
        optimizer.step()
    assert torch.equal(weight, expected)


def test_lamb_clips_and_scales_adams_direction_to_the_weights_norm(dist_env):
    for decay, use_nvlamb, norm in [(0.2, False, 8.0), (0, False, 1.0), (0, True, 8.0)]:
        weights, moments = random(), [zeros(), zeros()]
        weights[0].zero_()  # which takes a plain step first
        expected = exact(weights)
        optimizer = torch.optim.AdamW(expected, lr=1, betas=BETAS, eps=0.1, weight_decay=decay)
        for step in (1, 2):
            gradients, before = random(), [weight.clone() for weight in expected]
            step_in_float64(optimizer, [g / max(norm / 2, 1) for g in exact(gradients)])
            directions = [old - new for old, new in zip(before, expected, strict=True)]
            for weight, old, direction in zip(expected, before, directions, strict=True):
                adapts = (decay or use_nvlamb) and old.any()
                trust = old.norm() / direction.norm() if adapts else 1
                weight.copy_(old - 0.1 * trust * direction)

            global_norm = torch.tensor([norm], device="cuda")
            settings = 0.1, *BETAS, 0.1, step, 1, decay, 1, 1, global_norm, 2.0, use_nvlamb
            lists = [gradients, weights, *moments]
            multi_tensor.lamb(CHUNK, new_flag(), lists, *settings, dtypes=[(FP32,) * 4])
            assert_rounded(gradients, directions)
        assert_rounded(weights, expected)


def test_norms_and_scaling_agree_with_float64_and_flag_an_overflow(dist_env):
    inputs, outputs, flag = [tensor * 1000 for tensor in random(FP16)], zeros(), new_flag()
    total, norms = multi_tensor.l2norm(CHUNK, flag, [inputs], True, dtypes=[(FP16,)])
    expected = torch.stack([tensor.norm() for tensor in exact(inputs)])
    assert_rounded([total, norms], [expected.norm().view(1), expected])
    multi_tensor.scale(CHUNK, flag, [inputs, outputs], 1000, dtypes=[(FP16, FP32)])
    assert_rounded(outputs, [tensor * 1000 for tensor in exact(inputs)])
    assert flag.item() == 0

    inputs[0][3] = torch.inf
    total, norms = multi_tensor.l2norm(CHUNK, flag, [inputs], dtypes=[(FP16,)])
    assert (flag.item(), total.item(), norms.numel()) == (1, torch.inf, 0)
    multi_tensor.scale(CHUNK, flag.zero_(), [inputs, outputs], 1, dtypes=[(FP16, FP32)])
    assert (flag.item(), outputs[0][3].item()) == (1, torch.inf)


def test_what_cuda_refuses_or_would_misread_is_an_error(dist_env):
    good = torch.ones(2, 3, device="cuda")
    refused = {
        "does not take 1 lists": [[good]],
        "no tensors": [[], []],
        "different lengths": [[good], [good, good]],
        "on cuda": [[good.cpu()], [good.cpu()]],
        "not on the same device": [[good], [good.cpu()]],
        "not implemented": [[good.half()], [good]],
        "would read": [[good, good.half()], [good, good]],
        "different sizes": [[good], [good[0]]],
        "not contiguous": [[good], [good.T]],
    }
    for message, lists in refused.items():
        with pytest.raises(RuntimeError, match=message):
            multi_tensor.scale(CHUNK, new_flag(), lists, 1, dtypes=[(FP32, FP32)])


def test_a_kernel_races_under_its_name_and_orders_nothing(dist_env):
    lists, flag, side = [random(), random(), zeros()], new_flag(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    weights = lists[1]
    with races.collected() as found:
        with torch.cuda.stream(side):
            settings = 0, 0.9, 0, 0.1, False, True, False, 1
            multi_tensor.sgd(CHUNK, flag, lists, *settings, dtypes=[(FP32,) * 3])
        multi_tensor.l2norm(CHUNK, flag, lists[:1], dtypes=[(FP32,)])  # both only read these
        multi_tensor.l2norm(CHUNK, flag, [weights], dtypes=[(FP32,)])
        torch.cuda.synchronize()
    (race,) = found
    assert "multi_tensor_sgd writes" in str(race)
    assert "multi_tensor_l2norm reads" in str(race)
    assert race.tensor.startswith("weights[")


@pytest.mark.dist(world_size=2)  # for two devices
def test_a_kernel_runs_on_the_device_of_its_tensors(dist_env):
    with races.collected() as found:
        tensors = [torch.ones(3, device=f"cuda:{1 - dist_env.rank}")]
        multi_tensor.scale(CHUNK, new_flag(), [tensors, tensors], 2, dtypes=[(FP32, FP32)])
        assert tensors[0].tolist() == [2, 2, 2]
    assert not found
