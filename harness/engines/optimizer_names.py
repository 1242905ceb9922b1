"""Puts names to the entries of an optimizer's state dict, which torch keys by position."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from harness.engines.reader import OptimizerState
from harness.workload.optimizer import OptimizerPlan


def optimizer_order(plan: OptimizerPlan, model: nn.Module) -> list[str]:
    """The plain model's trainable parameters, in the order that `plan.build` hands them over."""
    names = {tensor: name for name, tensor in model.named_parameters()}
    groups = plan.build(model.named_parameters()).param_groups
    return [names[tensor] for group in groups for tensor in group["params"]]


def state_by_name(state_dict: Mapping[str, Any], order: list[str]) -> OptimizerState:
    return {order[index]: dict(state) for index, state in state_dict["state"].items() if state}


def keyed_by_name(state_dict: Mapping[str, Any], order: list[str]) -> dict[str, Any]:
    """The whole state dict, in the form that torch.distributed.checkpoint takes."""
    groups = [
        group | {"params": [order[index] for index in group["params"]]}
        for group in state_dict["param_groups"]
    ]
    return {"state": state_by_name(state_dict, order), "param_groups": groups}
