"""The one list of what torch has only for CUDA and emulated GPUs cannot run, with what to do.

A test holds this list and the served operators to torch's own, so a new operator is noticed.
"""

from fnmatch import fnmatchcase

import torch

from harness.emulated.refusals import cannot_run
from harness.emulated.tracing import untraced

_PUBLIC_FUNCTION = "Call the function of torch.nn.functional, which takes another kernel here"
_DENSE = "Use dense tensors, or a real GPU"
_FOR_INFERENCE = "It is for inference: use the unquantized or uncached form, or a real GPU"

#: Patterns of names, each with the advice. A tensor's kind or dtype follows a name in brackets.
UNSERVED = {
    # torch takes these only where it has cuDNN or MIOpen.
    "cudnn_*": _PUBLIC_FUNCTION,
    "_cudnn_*": _PUBLIC_FUNCTION,
    "miopen_*": _PUBLIC_FUNCTION,
    # The inner steps of operators that are served whole.
    "*conv_depthwise*": _PUBLIC_FUNCTION,
    "_thnn_fused_*_backward*": _PUBLIC_FUNCTION,
    "_fused_dropout": _PUBLIC_FUNCTION,
    "_masked_scale": _PUBLIC_FUNCTION,
    "_triton_*": _PUBLIC_FUNCTION,
    # 2:4 sparsity, whose formats belong to the GPU.
    "_cslt_*": _DENSE,
    "*_sparse_semi_structured*": _DENSE,
    # Quantized weights and attention, and attention into a cache.
    "*_int4pack*": _FOR_INFERENCE,
    "_mixed_dtypes_linear": _FOR_INFERENCE,
    "_flash_attention_forward*": _FOR_INFERENCE,
    "_scaled_dot_product_flash_attention": _FOR_INFERENCE,
    # They expose the bits of CUDA's own generator.
    "_philox_*": "Draw with torch.rand and a torch.Generator, or use a real GPU",
    "_fill_mem_eff_dropout_mask_": "Use a real GPU",
    # Kinds of tensors, and dtypes that only CUDA computes in.
    "*[[]Sparse*": _DENSE + ": for an embedding, set sparse=False",
    "*[[]NestedTensorCUDA]": "Use nested tensors with layout=torch.jagged, or a real GPU",
    "*[[]QuantizedCUDA]": _FOR_INFERENCE,
    "*Half]": "Compute it in float32 or complex64, or use a real GPU",
    "*[[]Bool]": "Convert the tensor to integers, or use a real GPU",
    "nansum[[]Complex*": "Sum the real and imaginary parts apart, or use a real GPU",
}


def advice_for(kernel: str) -> str | None:
    name = kernel.removeprefix("aten::")
    return next((advice for like, advice in UNSERVED.items() if fnmatchcase(name, like)), None)


@untraced
def _refuse(kernel: str) -> None:
    advice = advice_for(kernel)
    raise cannot_run(kernel, advice) if advice else cannot_run(kernel)


_library = torch.library.Library("emulated", "IMPL")
_library.impl("refuse", _refuse, "CPU")
