"""How many of torch's operators run on emulated GPUs, in the dtypes that CUDA's kernels take.

    python -m harness.emulated python -m benchmarks.operators

It takes torch's own database of operators and sample inputs, and runs a few samples of each,
forward and backward, in every dtype that the database lists for CUDA. It prints what did not run.
"""

import argparse
import itertools
import warnings
from collections import Counter, defaultdict
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from harness import emulated


def _run(operator: Any, dtype: torch.dtype, samples: int) -> None:
    has_gradient = operator.supports_autograd and dtype in operator.supported_backward_dtypes(
        "cuda"
    )
    inputs = operator.sample_inputs("cuda", dtype, requires_grad=has_gradient)
    for sample in itertools.islice(inputs, samples):
        results = operator(sample.input, *sample.args, **sample.kwargs)
        for result in tree_leaves(sample.output_process_fn_grad(results)):
            if isinstance(result, torch.Tensor) and result.requires_grad:
                result.backward(torch.ones_like(result), retain_graph=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=4)
    samples = parser.parse_args().samples
    if not emulated.is_on():
        parser.error("run it under python -m harness.emulated")
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for operator in op_db:
        dtypes_by_error = defaultdict(list)
        for dtype in sorted(operator.supported_dtypes("cuda"), key=str):
            try:
                _run(operator, dtype, samples)
                counts["ran"] += 1
            except Exception as error:
                kind = "refused with advice" if emulated.NO_KERNEL in str(error) else "failed"
                counts[kind] += 1
                cause = str(error).partition(emulated.NO_KERNEL)[0].partition("\n")[0][:110]
                dtypes_by_error[f"{kind}: {cause}"].append(str(dtype).removeprefix("torch."))
        for cause, dtypes in dtypes_by_error.items():
            print(f"{operator.full_name} ({', '.join(dtypes)}) {cause}", flush=True)
    print(f"{len(op_db)} operators, in {counts.total()} pairs with a dtype: {dict(counts)}")


if __name__ == "__main__":
    main()
