"""Where the first FSDP's dtypes differ from unit to unit."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from harness.case import Case
from harness.engines.protocol import Job
from harness.judge.verdict import CannotJudge


def precision_arguments(job: Job) -> dict[str, Any]:
    """For `MixedPrecision`. Under a wrap policy it gives batch norm units of its own, in fp32."""
    batch_norm = {} if job.case.unmended else {"_module_classes_to_ignore": ()}
    # An adapter casts its input to the dtype of a weight that is still an fp32 shard.
    return {**batch_norm, "cast_forward_inputs": job.traits.frozen}


@contextlib.contextmanager
def units_of_one_kind() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not re.search("flatten tensors with uniform|requires_grad=True and False", str(error)):
            raise
        raise CannotJudge(
            "FSDP cannot flatten frozen and trained weights together that one module holds itself: "
            "keep use_orig_params on and the weights in one dtype, or take fsdp2"
        ) from None


def left_in_fp32(case: Case, model: nn.Module, has_policy: bool) -> frozenset[str]:
    layers = model.named_modules() if case.unmended and has_policy else ()
    return frozenset(path for path, m in layers if isinstance(m, nn.modules.batchnorm._BatchNorm))
