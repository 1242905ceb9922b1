"""Apex's compiled modules, called as Apex's Python calls them, agree with float64."""

import importlib.util
import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from harness.emulated import stand_ins

pytestmark = pytest.mark.dist(world_size=1)

CHUNK = 65536
FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
BETAS = (0.875, 0.96875)


@pytest.fixture(autouse=True)
def apex_folder(tmp_path, monkeypatch):
    """All that is asked of Apex's Python is that it is there."""
    (tmp_path / "apex" / "multi_tensor_apply").mkdir(parents=True)
    (tmp_path / "apex" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path / "apex"


def served(name):
    """Later tests on this rank must not find it imported."""
    importlib.import_module(name)
    return sys.modules.pop(name)


def random(*shape, dtype=FP32):
    return torch.randn(shape).to("cuda", dtype)


def scalar(value):
    return torch.tensor([value], dtype=torch.int32 if type(value) is int else FP32, device="cuda")


def exact(tensor):
    return tensor.cpu().double()


def assert_rounded(actual, expected, **tolerances):
    for tensor, truth in zip(actual, expected, strict=True):
        assert_close(tensor.cpu(), truth.detach().to(tensor.dtype), **tolerances)


def test_modules_are_served_only_beside_nvidias_apex_and_are_named(dist_env, apex_folder):
    amp_C = served("amp_C")
    amp_C.multi_tensor_l2norm(CHUNK, scalar(0), [[random(3)]], False)
    assert "Apex's fused optimizers and gradient norms, by torch's ops" in stand_ins.in_use()
    with pytest.raises(NotImplementedError, match=r"amp_C.multi_tensor_lamb_stage1.*test_apex.py"):
        amp_C.multi_tensor_lamb_stage1_cuda()
    tensors = [random(2, 3), random(4)]
    apex_C = served("apex_C")
    assert_close(list(apex_C.unflatten(apex_C.flatten(tensors), tensors)), tensors)

    (apex_folder / "multi_tensor_apply").rmdir()
    assert importlib.util.find_spec("amp_C") is None


def test_capturable_adam_unscales_and_skips_an_overflow(dist_env):
    kernel = served("amp_C").multi_tensor_adam_capturable_master
    weight, master, moments = random(9, dtype=FP16), random(9), torch.zeros(2, 9, device="cuda")
    expected = exact(master)
    optimizer = torch.optim.AdamW([expected], lr=0.1, betas=BETAS, eps=0.01, weight_decay=0.2)
    for step, overflow in [(1, 0), (1, 1), (2, 0)]:
        gradient = random(9, dtype=FP16)
        expected.grad = exact(gradient) / (1 if overflow else 4)
        lists = [[tensor] for tensor in (gradient, weight, *moments, master)]
        settings = scalar(0.1), *BETAS, 0.01, scalar(step), 1, 1, 0.2, scalar(0.25)
        kernel(CHUNK, scalar(overflow), lists, *settings)
        if not overflow:
            optimizer.step()
        assert_rounded([gradient, weight, master], [expected.grad, expected, expected])


def test_mixed_precision_lamb_steps_as_lamb_does_on_unscaled_gradients(dist_env):
    amp_C = served("amp_C")
    tensors = [random(9), random(9), random(9), random(9).abs()]
    plain = [[tensors[0] / 4], *([tensor.clone()] for tensor in tensors[1:])]
    settings = 0.1, *BETAS, 0.01, 3, 1, 0.2, 1, 1, scalar(2.0), 1.0, False
    amp_C.multi_tensor_lamb(CHUNK, scalar(0), plain, *settings)

    copy = random(9)
    settings = scalar(0.1), *BETAS, 0.01, scalar(3), 1, 0.2, 1, 1, scalar(8.0), scalar(4.0), False
    for overflow in (1, 0):
        lists = [[tensor] for tensor in [*tensors, copy]]
        scaling = scalar(float(overflow)), scalar(0.25)
        amp_C.multi_tensor_lamb_mp(CHUNK, scalar(overflow), lists, *settings, *scaling)
    assert_close(lists, [*plain, plain[1]])


def test_adagrad_and_novograd_agree_with_float64(dist_env):
    amp_C = served("amp_C")
    for mode in (0, 1):
        tensors = random(9), random(9), random(9).abs()
        gradient, weight, squares = map(exact, tensors)
        coupled, decoupled = (0.2 * weight, 0) if mode == 0 else (0, 0.2 * weight)
        squares = squares + (gradient + coupled) ** 2
        weight = weight - 0.1 * ((gradient + coupled) / (squares.sqrt() + 0.01) + decoupled)
        amp_C.multi_tensor_adagrad(CHUNK, scalar(0), [[t] for t in tensors], 0.1, 0.01, mode, 0.2)
        assert_rounded(tensors[1:], [weight, squares])

    beta1, beta2 = BETAS
    for mode, norm_type in [(0, 2), (1, 0)]:
        tensors, norms = (random(9), random(9), random(9)), scalar(3.0)
        gradient, weight, mean = map(exact, tensors)
        if mode == 0:
            norm = (beta2 * 9 + (1 - beta2) * gradient.norm() ** 2).sqrt()
            mean = beta1 * mean + gradient / (norm + 0.01) + 0.2 * weight
            weight = weight - 0.1 * mean
        else:
            norm = beta2 * 3 + (1 - beta2) * gradient.abs().max()
            mean = beta1 * mean + gradient
            weight = weight - 0.1 * (mean / (norm + 0.01) + 0.2 * weight)
        settings = norms, 0.1, *BETAS, 0.01, 1, 0, 0.2, 0, mode, norm_type
        amp_C.multi_tensor_novograd(CHUNK, scalar(0), [[t] for t in tensors], *settings)
        assert_rounded([*tensors[1:], norms[0]], [weight, mean, norm])


def test_the_kernels_of_loss_scaling(dist_env):
    amp_C = served("amp_C")
    x, y, output, flag = random(9, dtype=FP16), random(9), random(9), scalar(0)
    _, norms = amp_C.multi_tensor_l2norm_scale(CHUNK, flag, [[x], [output]], 3, True)
    unscaled, _ = amp_C.multi_tensor_unscale_l2norm(CHUNK, flag, [[x]], scalar(0.5), False)
    norm = exact(x).norm()
    assert_rounded([output, norms[0], unscaled[0]], [3 * exact(x), norm, norm / 2])

    y[0] = torch.inf
    for list_to_check, overflows in [(0, 0), (1, 1), (-1, 1)]:
        amp_C.multi_tensor_axpby(CHUNK, flag.zero_(), [[x], [y], [output]], 2, 3, list_to_check)
        assert flag.item() == overflows
    assert_rounded([output], [2 * exact(x) + 3 * exact(y)])

    state, scales = (scalar(8.0), scalar(0), scalar(2)), []
    for found_inf in [0, 0, 1, 0, 1, 1, 1, 0, 0]:
        amp_C.update_scale_hysteresis(*state, scalar(float(found_inf)), 2.0, 0.5, 2, 2)
        scales.append(state[0].item())
    assert scales == [8, 16, 16, 16, 16, 8, 4, 4, 8]


def test_norms_and_their_gradients_agree_with_float64(dist_env):
    module, shape, eps = served("fused_layer_norm_cuda"), (2, 4), 1e-3
    for is_rms, is_affine, saves_output in itertools.product([False, True], repeat=3):
        x, grad_output = random(3, *shape), random(3, *shape)
        count = (1 if is_rms else 2) if is_affine else 0
        parameters = [-1 - random(*shape).abs() for _ in range(count)]
        leaves = [exact(tensor).requires_grad_() for tensor in [x, *parameters]]
        expected = (F.rms_norm if is_rms else F.layer_norm)(leaves[0], shape, *leaves[1:], eps=eps)

        name = ("rms_{}" if is_rms else "{}") + ("_affine" if is_affine else "")
        output, *statistics = getattr(module, name.format("forward"))(x, shape, *parameters, eps)
        if saves_output and not is_rms:
            statistics[0] = None
        saved = output if saves_output else x
        arguments = grad_output, *statistics, saved, shape, *parameters, eps, saves_output
        gradients = getattr(module, name.format("backward"))(*arguments)
        assert_rounded([output], [expected])
        expected_gradients = torch.autograd.grad(expected, leaves, exact(grad_output))
        assert_rounded(gradients if is_affine else [gradients], expected_gradients)


def test_norms_take_a_weight_of_lower_precision_where_apex_does(dist_env):
    module, fast = served("fused_layer_norm_cuda"), served("fast_layer_norm")
    x, (weight, bias), grad_output = random(2, 768), random(2, 768, dtype=BF16), random(2, 768)
    leaves = [exact(tensor).requires_grad_() for tensor in (x, weight, bias)]
    expected = F.layer_norm(leaves[0], [768], *leaves[1:], eps=1e-5)
    mixed, _, _ = module.forward_affine_mixed_dtypes(x, [768], weight, bias, 1e-5)
    output, mean, inverse_std = fast.ln_fwd(x, weight, bias, 1e-5)
    assert (mixed.dtype, output.dtype, mean.dtype) == (BF16, BF16, FP32)
    assert_rounded([mixed, output], [expected, expected])
    grad_output = grad_output.bfloat16()
    *gradients, _, _ = fast.ln_bwd(grad_output, x, mean, inverse_std, weight, None, False)
    assert_rounded(gradients, torch.autograd.grad(expected, leaves, exact(grad_output)))

    with pytest.raises(RuntimeError, match="expected scalar type"):
        module.forward_affine(x, [768], weight, bias, 1e-5)
    with pytest.raises(RuntimeError, match="not implemented"):
        module.rms_forward_affine_mixed_dtypes(x.half(), [768], weight.float(), 1e-5)
    with pytest.raises(RuntimeError, match="Unsupported hidden_size"):
        fast.ln_fwd(random(2, 64), random(64), random(64), 1e-5)


def test_softmaxes_and_their_gradients_agree_with_float64(dist_env):
    future = torch.ones(1, 1, 32, 32, dtype=torch.bool).triu(1)
    calls = {
        "scaled_softmax_cuda": ((2, 4, 32, 32), [], future & False),
        "scaled_masked_softmax_cuda": ((2, 4, 32, 32), [future.cuda()], future),
        "generic_scaled_masked_softmax_cuda": ((1, 3, 32, 32), [future.cuda()], future),
        "scaled_upper_triang_masked_softmax_cuda": ((8, 32, 32), [], future[0]),
    }
    for name, (shape, masks, hidden) in calls.items():
        module, (scores, grad_output) = served(name), random(2, *shape, dtype=FP16)
        leaf = exact(scores).requires_grad_()
        expected = (leaf / 2).masked_fill(hidden, -torch.inf).softmax(dim=-1)
        (gradient,) = torch.autograd.grad(expected, leaf, exact(grad_output))
        probabilities = module.forward(scores, *masks, torch.tensor(0.5))
        assert_rounded([probabilities], [expected])
        # It starts from probabilities that were rounded to fp16.
        actual = module.backward(grad_output, probabilities, torch.tensor(0.5))
        assert_rounded([actual], [gradient], atol=5e-4, rtol=1e-3)

    masked, scores = served("scaled_masked_softmax_cuda"), random(1, 1, 32, 32, dtype=BF16)
    assert not masked.forward(scores, (future | True).cuda(), 1).any()
    assert [masked.get_batch_per_block(32, keys, 1, 1) for keys in (16, 100, 512)] == [16, 8, 4]
    with pytest.raises(RuntimeError, match="fp16 or bf16"):
        masked.forward(scores.float(), future.cuda(), 1)


def test_weight_gradients_accumulate_without_rounding_the_product(dist_env):
    module = served("fused_weight_gradient_mlp_cuda")
    inputs, grad_output = random(4, 2, 5, dtype=BF16), random(4, 2, 3, dtype=BF16)
    product = torch.einsum("sbo,sbi->oi", exact(grad_output), exact(inputs))
    kernels = {FP32: module.wgrad_gemm_accum_fp32, BF16: module.wgrad_gemm_accum_fp16}
    for dtype, kernel in kernels.items():
        total = random(3, 5, dtype=dtype)
        expected = exact(total) + product
        kernel(inputs, grad_output, total)
        assert_rounded([total], [expected])
