"""Trains under ColossalAI's ZeRO."""

import contextlib
from typing import Any
from unittest.mock import Mock

import torch
import torch.distributed as dist

from harness.shrink.templates.trial import make_optimizer


def use_the_cpu() -> None:
    """ZeRO asks for a GPU's streams."""
    from colossalai.accelerator import CpuAccelerator, set_accelerator

    cpu = CpuAccelerator()
    cpu._name, cpu.stream = "cuda", contextlib.nullcontext
    cpu.synchronize = cpu.empty_cache = cpu.set_device = cpu.Stream = cpu.current_stream = Mock()
    cpu.current_device, cpu.device_count = lambda: 0, lambda: 1
    set_accelerator(cpu)
    torch.Tensor.record_stream = Mock()  # type: ignore[method-assign]


def train(model: Any, loss_of: Any, steps: Any, case: Any) -> dict[str, Any]:
    from colossalai.booster import Booster
    from colossalai.booster.plugin import LowLevelZeroPlugin

    if dist.get_backend() == "gloo":
        use_the_cpu()
    plugin = LowLevelZeroPlugin(precision=case.precision, max_norm=case.clip or 0, **case.arguments)
    plugin.zero_optim_kwargs["reduce_bucket_size"] = case.bucket_elements
    booster = Booster(plugin=plugin)
    boosted, optimizer, *_ = booster.boost(model, make_optimizer(model.parameters(), case))
    for batches in steps:
        for number, batch in enumerate(batches, 1):
            waits = case.no_sync and number < len(batches)
            with booster.no_sync(boosted, optimizer) if waits else contextlib.nullcontext():
                booster.backward(loss_of(boosted, batch) / len(batches), optimizer)
        optimizer.step()
        optimizer.zero_grad()
    return {name: weight.detach() for name, weight in model.named_parameters()}
