"""The plainest case of each silent bug that a release of DeepSpeed had.

A covering array gives a pair of values some row, but that row may hold an option which an older
release lacks, or meet another bug. These cases set only the options that their own bug needs.
"""

from typing import Any

from harness.case import Case, Options


def _case(options: Options, **fields: Any) -> Case:
    mode = {"stage": options["stage"], "pipeline": False}
    return Case(model="simple_net", engine="deepspeed", options={**mode, **options}, **fields)


PINNED = (
    _case({"stage": 2}, accumulate=4),  # 0.18.2: micro-batches lost or misweighted
    _case({"stage": 3, "zero_hpz_partition_size": 2}, check="checkpoint"),  # 0.18.2: a stale copy
    _case({"stage": 0}, precision="bf16"),  # 0.18.5: a loss scale that was never applied
    _case({"stage": 2}, precision="bf16", check="overflow"),  # 0.19.2: inf reaches the weights
    _case({"stage": 0, "pipeline": True}, accumulate=4),  # 0.19.2: the gradient's scale
    _case({"stage": 0}, precision="fp16"),  # 0.20.3: the loss is never scaled
    # 0.20.3: clipping acts on the scaled gradient
    _case({"stage": 2, "torch_autocast": True}, precision="fp16", clip=1.0),
)
