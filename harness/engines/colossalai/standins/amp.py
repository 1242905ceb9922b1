"""torch's autocast and GradScaler for the CPU, where Booster's fp16 asks for CUDA's."""

import functools

import torch

from harness.engines.standins import stand_in


@stand_in("the device of Booster's autocast and GradScaler")
def install() -> None:
    from colossalai.accelerator import get_accelerator

    get_accelerator().autocast = functools.partial(torch.autocast, "cpu", dtype=torch.float16)
    vars(torch.cuda.amp).update(GradScaler=functools.partial(torch.amp.GradScaler, "cpu"))
