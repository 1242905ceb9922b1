"""Takes an engine's checkpoint through a plain torch model and optimizer."""

from pathlib import Path

import torch
from torch import nn

from harness.engines.optimizer_names import optimizer_order
from harness.engines.protocol import Checkpoint
from harness.judge.tensors import copied
from harness.workload.optimizer import OptimizerPlan


def save_as_plain_torch(
    checkpoint: Checkpoint, model: nn.Module, plan: OptimizerPlan, position: int, file: Path
) -> None:
    """`position` is that of the learning-rate schedule."""
    optimizer = plan.build(model.named_parameters())
    scheduler = plan.scheduler(optimizer)
    for _ in range(position if scheduler else 0):
        scheduler.step()  # type: ignore[union-attr]
    by_name = checkpoint.optimizer or {}
    order = enumerate(optimizer_order(plan, model))
    state = {index: by_name[name] for index, name in order if name in by_name}
    model.load_state_dict(copied(checkpoint.model))
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
