"""The optimizer that a config names: what it is held to, its section, and its kernel."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.case import Case, Options
from harness.engines.deepspeed.drivers.schedules import ConfiguredSchedule
from harness.judge.snapshot import ParameterLayout
from harness.workload.muon import RATE_FACTOR, MuonPlan, NewtonSchulz
from harness.workload.objective import DTYPES
from harness.workload.optimizer import MOMENTUM, WEIGHT_DECAY, OptimizerPlan

# DeepSpeed leaves to Adam the matrices that have one of these in their name.
NOT_HIDDEN = ("embed", "lm_head")
NS_DTYPES = {"gram": torch.float16, "standard": torch.bfloat16}


@dataclass(frozen=True)
class AdagradPlan(OptimizerPlan):
    is_replayed = True

    @property
    def optimizer_class(self) -> type[torch.optim.Optimizer]:
        return torch.optim.Adagrad

    @property
    def defaults(self) -> dict[str, Any]:
        return {"lr": self.lr, "eps": self.eps, "weight_decay": WEIGHT_DECAY}


def plan_of(
    case: Case, options: Options, plan: OptimizerPlan, layout: ParameterLayout
) -> OptimizerPlan:
    if schedule := ConfiguredSchedule.of(options, plan.lr):
        plan = dataclasses.replace(plan, scheduled=True, schedule=schedule)
    if options["optimizer_type"] == "Adagrad":
        return AdagradPlan(**vars(plan))
    if options["optimizer_type"] != "Muon":
        return plan

    def is_hidden(name: str) -> bool:
        seen = name.partition(".")[2] if options["pipeline"] else name  # which numbers its blocks
        return not any(word in seen.lower() for word in NOT_HIDDEN)

    method = str(options["ns_method"])
    return MuonPlan(
        **vars(plan),
        matrices=frozenset(n for n, s in layout.shapes.items() if len(s) > 1 and is_hidden(n)),
        orthogonalize=NewtonSchulz(method, DTYPES[case.precision], NS_DTYPES[method]),
    )


def sections_of(options: Options, plan: OptimizerPlan) -> dict[str, Any]:
    sections = {}
    if isinstance(plan.schedule, ConfiguredSchedule):
        sections["scheduler"] = plan.schedule.section
    name, settings = options["optimizer_type"], plan.defaults
    if name in ("Adam", "Muon") and plan.kind == "adam":  # otherwise they decouple the decay
        settings["adam_w_mode"] = False
    if name == "Muon":
        settings |= {"muon_lr": RATE_FACTOR * plan.lr, "momentum": MOMENTUM}
        settings["ns_method"] = options["ns_method"]
    if options["torch_adam"]:
        settings["torch_adam"] = True
    if name != "client":
        sections["optimizer"] = {"type": name, "params": settings}
    return sections


def parameter_groups(plan: OptimizerPlan, named: Iterable[tuple[str, Tensor]]) -> list[Any]:
    """With only the settings that are a group's own, so that the others come from the config."""
    usual = plan.defaults.items()
    return [
        {key: value for key, value in group.items() if (key, value) not in usual}
        for group in plan.groups(named)
    ]


def kernel_of(options: Options) -> str | None:
    """By the name of DeepSpeed's builder."""
    name, offloads = options.get("optimizer_type"), options.get("offload_optimizer")
    if name in ("Adam", "AdamW", "Muon") and not options.get("torch_adam"):
        return "cpu_adam" if offloads else "fused_adam"
    return "cpu_adagrad" if name == "Adagrad" and offloads else None
