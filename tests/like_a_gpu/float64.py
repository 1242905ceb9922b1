"""Inputs on the GPU, and how near to float64 on the CPU a kernel's result must be."""

import torch


def drawn(*shape, dtype=torch.float32):
    return torch.randn(shape).to("cuda", dtype)


def exact(tensor):
    return tensor.detach().cpu().double().requires_grad_(tensor.requires_grad)


def assert_near(actual, truth, dtype=None):
    """Within two roundings of a 16-bit dtype, or the sums' rounding in fp32."""
    assert actual.is_cuda
    assert actual.shape == truth.shape
    allowed = max(2 * torch.finfo(dtype or actual.dtype).eps, 1e-5)
    assert truth.norm() > 0
    assert (exact(actual) - truth).norm() <= allowed * truth.norm()


def assert_near_with_gradients(compute, truth, inputs):
    """`truth` is called with the same inputs in float64."""
    inputs = [tensor.requires_grad_() for tensor in inputs]
    exact_inputs = [exact(tensor) for tensor in inputs]
    out, expected = compute(*inputs), truth(*exact_inputs)
    assert_near(out, expected)
    grad_out = drawn(*out.shape, dtype=out.dtype)
    grads = torch.autograd.grad(out, inputs, grad_out)
    expected_grads = torch.autograd.grad(expected, exact_inputs, exact(grad_out))
    for grad, expected_grad in zip(grads, expected_grads, strict=True):
        assert_near(grad, expected_grad)
