"""Trains under DeepSpeed."""

import importlib
from typing import Any

import torch.distributed as dist

from harness.engines.deepspeed.drivers.loop import train_step
from harness.shrink.templates.trial import make_optimizer


def train(model: Any, loss_of: Any, steps: Any, case: Any) -> dict[str, Any]:
    import deepspeed

    if dist.get_backend() == "gloo":  # allows fp16, and spares the build of an optional kernel
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
        vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
    optimizer = make_optimizer(model.parameters(), case)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=case.config)
    called = engine if case.options["forward"] == "engine" else engine.module
    for batches in steps:
        train_step(engine, case, case.options, lambda batch: loss_of(called, batch), batches)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: weight.detach().clone() for name, weight in model.named_parameters()}
