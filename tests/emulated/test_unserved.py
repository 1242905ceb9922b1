"""Each operator that torch has only for CUDA is served, or refused with advice."""

import re
from importlib.resources import files

import pytest
import torch

from harness import emulated

pytestmark = pytest.mark.dist(world_size=1)


def only_for_cuda():
    """From torch's own table of operators."""
    table = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text()
    for entry in table.split("\n- func: ")[1:]:
        keys = ", ".join(re.findall(r"^    ([\w, ]+): ", entry, flags=re.MULTILINE)).split(", ")
        if "CUDA" in keys and not any(key.startswith(("CPU", "Composite")) for key in keys):
            yield entry.partition("(")[0]


def test_none_is_forgotten():
    from harness.emulated.operators import composites, kernels, unserved

    operators = set(only_for_cuda())
    served = operators & {*kernels.SERVED, *composites.KERNELS, "record_stream"}
    assert len(served) >= 30
    assert not [name for name in operators - served if not unserved.advice_for(name.split(".")[0])]
    print(f"{len(served)} of {len(operators)} are served")


def flash_from_a_cache(values):
    inputs = [values.half().view(1, 1, 1, 8)] * 3
    torch.ops.aten._flash_attention_forward(
        *inputs, None, None, 1, 1, 0.0, False, False, seqused_k=values.int()
    )


def sparse_gradient(values):
    F = torch.nn.functional
    F.embedding(values.long(), values.view(2, 4).requires_grad_(), sparse=True).sum().backward()


REFUSED = {
    "an operator": (lambda values: torch._cslt_compress(values), "aten::_cslt_compress", "dense"),
    "an argument": (flash_from_a_cache, r"forward\[seqused_k\]", "Leave out `seqused_k`"),
    "a dtype": (lambda values: torch.fft.rfft(values.half()), r"_fft_r2c\[Half\]", "in float32"),
    "a sparse result": (lambda values: values.to_sparse(), r"to_sparse\[SparseCUDA\]", "dense"),
    "a kind of tensor": (sparse_gradient, r"\[SparseCUDA\]", "sparse=False"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_error_has_the_operator_the_line_and_advice(name):
    action, kernel, advice = REFUSED[name]
    words = rf"{kernel} {emulated.NO_KERNEL}. It was called at \S*test_unserved.py:\d+\. .*{advice}"
    with pytest.raises(NotImplementedError, match=words):
        action(torch.ones(8, device="cuda"))


def test_a_kernel_ignores_the_programs_defaults():
    query = torch.ones(1, 1, 4, 8, device="cuda")
    with torch.device("cuda"), torch.autocast("cpu"):
        out = torch.nn.functional.scaled_dot_product_attention(query, query, query, query[..., :4])
    torch.testing.assert_close(out, query)
