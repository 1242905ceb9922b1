"""Builds a model under `deepspeed.zero.Init`, which partitions each layer as it is made."""

from typing import Any

import torch

from harness.engines.protocol import Job


def build_partitioned(job: Job, config: dict[str, Any]) -> frozenset[str]:
    """Then rank 0 writes each weight while it is gathered, as `from_pretrained` does.

    Returns the buffers that came out in 16 bits, as all that torch's factories make inside do.
    """
    from deepspeed import zero

    with zero.Init(config_dict_or_path=config):
        model = job.model
    for name, parameter in model.named_parameters():
        with zero.GatheredParameters(parameter, modifier_rank=0), torch.no_grad():
            if job.env.rank > 0:
                continue
            if job.case.init == "lazy":
                job.draw(name, parameter)
            else:
                parameter.copy_(job.initial[name])
    for name, buffer in model.named_buffers():
        if name in job.saved_names:
            buffer.copy_(job.initial[name])
    halves = (torch.float16, torch.bfloat16)
    return frozenset(name for name, buffer in model.named_buffers() if buffer.dtype in halves)
