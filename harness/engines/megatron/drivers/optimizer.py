"""Megatron's optimizer with a case's hyperparameters, and their schedule."""

import inspect
from collections.abc import Sequence
from typing import Any

from harness.case import Options
from harness.engines.megatron.readers import links_of
from harness.engines.protocol import Job
from harness.workload.objective import DTYPES
from harness.workload.optimizer import BETAS, MOMENTUM, WEIGHT_DECAY, OptimizerPlan


def build_optimizer(job: Job, options: Options, chunks: Sequence[Any]) -> Any:
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    case, plan = job.case, job.optimizer
    config = OptimizerConfig(
        optimizer="sgd" if plan.kind == "sgd" else "adam",
        **({"decoupled_weight_decay": False} if plan.kind == "adam" else {}),
        lr=plan.lr,
        min_lr=0.0,
        weight_decay=WEIGHT_DECAY,
        adam_beta1=BETAS[0],
        adam_beta2=BETAS[1],
        adam_eps=plan.eps,
        sgd_momentum=MOMENTUM,
        clip_grad=case.clip or 0.0,
        params_dtype=DTYPES[case.precision],
        fp16=case.precision == "fp16",
        bf16=case.precision == "bf16",
        initial_loss_scale=job.loss_scaling.initial,
        loss_scale_window=job.loss_scaling.growth_interval,
        hysteresis=1,
        use_distributed_optimizer=options["distributed_optimizer"],
    )
    optimizer = get_megatron_optimizer(config, list(chunks), **_groups(plan))
    # Only this gives each group its own rate and decay.
    OptimizerParamScheduler(
        optimizer,
        **{"init_lr": plan.lr, "max_lr": plan.lr, "min_lr": 0.0, "lr_warmup_steps": 0},
        **{"lr_decay_steps": 1, "lr_decay_style": "constant"},
        **{"start_wd": WEIGHT_DECAY, "end_wd": WEIGHT_DECAY},
        **{"wd_incr_steps": 1, "wd_incr_style": "constant"},
    )
    return optimizer


def _groups(plan: OptimizerPlan) -> dict[str, Any]:
    """Left to itself, Megatron exempts biases and norms from decay."""
    from megatron.core import optimizer

    def is_second(parameter: Any) -> bool:
        return bool(plan.second_group) and parameter.ndim < 2

    if "config_overrides" not in inspect.signature(optimizer.get_megatron_optimizer).parameters:
        names = ("no_weight_decay_cond", "scale_lr_cond")
        return dict.fromkeys(names, lambda _, parameter: is_second(parameter)) | {"lr_mult": 0.5}
    second = optimizer.ParamKey(predicate=optimizer.ParamPredicate("second group", is_second))
    return {"config_overrides": {second: {"max_lr": plan.lr / 2, "wd_mult": 0.0}}}


class Schedules:
    """Torch's, on each optimizer of a chain: Megatron's own has no exponential decay."""

    def __init__(self, plan: OptimizerPlan, optimizer: Any) -> None:
        self._each: list[Any] = [plan.scheduler(link.optimizer) for link in links_of(optimizer)]

    @property
    def last_epoch(self) -> int:
        return self._each[0].last_epoch

    def step(self) -> None:
        for scheduler in self._each:
            scheduler.step()

    def state_dict(self) -> dict[str, int]:
        """The rates themselves are in the optimizer's checkpoint."""
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state: dict[str, int]) -> None:
        for scheduler in self._each:
            scheduler.last_epoch = state["last_epoch"]
