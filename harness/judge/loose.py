"""The comparison that users know: fixed tolerances for each dtype."""

import math

import torch
from torch import Tensor

from harness.causes.gradients import not_loosely_close
from harness.judge.tensors import Tensors
from harness.judge.trace import Figure

# (rtol, atol). Those of fp32 are the defaults of torch.testing.assert_close.
TOLERANCES = {
    torch.float32: (1.3e-6, 1e-5),
    torch.float16: (5e-2, 5e-4),
    torch.bfloat16: (4e-3, 4e-3),
}


def loose_close(a: Tensor, b: Tensor, dtype: torch.dtype = torch.float32) -> None:
    """Casts both tensors to `dtype`, and asserts that they are close at its tolerances."""
    __tracebackhide__ = True
    rtol, atol = TOLERANCES.get(dtype, (None, None))
    a, b = a.detach().to(dtype), b.detach().to(a.device, dtype)
    torch.testing.assert_close(a, b, rtol=rtol, atol=atol)


def loose_figures(
    quantity: str, actual: Tensors, expected: Tensors, dtype: torch.dtype
) -> list[Figure]:
    """`loose_close` as figures: each tensor's worst element, beside that element's tolerance."""
    rtol, atol = TOLERANCES[dtype]
    cause = not_loosely_close()
    figures = []
    for name, wanted in expected.items():
        error, tolerance = math.inf, atol
        if name in actual and actual[name].shape == wanted.shape and wanted.numel():
            wanted = wanted.to(dtype).double().flatten()
            errors = (actual[name].to(dtype).double().flatten() - wanted).abs()
            tolerances = atol + rtol * wanted.abs()
            worst = (errors / tolerances).argmax()  # a NaN counts as the largest
            error, tolerance = errors[worst].item(), tolerances[worst].item()
        figures.append(Figure(quantity, name, error, tolerance, cause=cause))
    return figures
