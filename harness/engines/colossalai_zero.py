"""ColossalAI's ZeRO stages 1 and 2, through LowLevelZeroPlugin."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.case import Case
from harness.engines.colossalai_booster import BoosterEngine
from harness.engines.protocol import Job, OptimizerState, Tensors
from harness.engines.recipe import DTYPES, Recipe
from harness.workload.traits import ModelTraits

TINY_BUCKET_ELEMENTS = 64


class ColossalZero(BoosterEngine):
    name = "colossalai-zero"
    axes = {"stage": (1, 2)}
    mode_axes = ("stage",)

    @classmethod
    def refusal(cls, case: Case, traits: ModelTraits) -> str | None:
        if case.no_sync and cls.options_of(case)["stage"] == 2:
            return "stage 2 has no no_sync"
        return None

    def __init__(self, job: Job) -> None:
        from colossalai.booster.plugin import LowLevelZeroPlugin

        super().__init__(job)
        dtype = DTYPES[job.case.precision]
        self.recipe = Recipe(
            compute=dtype,
            reduction=dtype,
            accumulation=dtype,
            buffers=dtype,
            skips_nonfinite=dtype == torch.float16,
        )
        plugin = LowLevelZeroPlugin(
            stage=self.options["stage"],
            precision=job.case.precision,
            max_norm=job.case.clip or 0.0,
            **self.scaler_arguments,
        )
        # The plugin's own argument counts in whole millions of elements.
        plugin.zero_optim_kwargs["reduce_bucket_size"] = TINY_BUCKET_ELEMENTS
        self.boost(plugin, job.optimizer.build(job.model.named_parameters()))
        self._parameters = dict(job.model.named_parameters())
        self._master_shards = {
            name: self.optimizer.working_to_master_param[id(self._parameters[name])]
            for name in self.order
        }

    def _whole(self, name: str, shard: Tensor) -> Tensor:
        shard = shard.detach().to(self.job.env.device)
        padded = shard.new_empty(shard.numel() * self.job.env.world_size)
        dist.all_gather_into_tensor(padded, shard)
        parameter = self._parameters[name]
        return padded[: parameter.numel()].view(parameter.shape)

    def masters(self) -> Tensors:
        gathered = {name: self._whole(name, shard) for name, shard in self._master_shards.items()}
        return self._parameters | gathered

    def optimizer_state(self) -> OptimizerState:
        state = self.optimizer.unwrap().state
        return {
            name: {
                key: value if key == "step" else self._whole(name, value)
                for key, value in state[shard].items()
            }
            for name, shard in self._master_shards.items()
            if shard in state
        }

    def working_weights(self) -> Tensors:
        return dict(self.job.model.named_parameters(remove_duplicate=False))

    def loss_scale(self) -> float:
        return getattr(self.optimizer.mixed_precision_mixin, "loss_scale", 1.0)

    def set_aside(self) -> dict[str, Any]:
        parts = {"masters": self._master_shards, "loss scale": None}
        if self.recipe.skips_nonfinite:
            parts["loss scale"] = self.optimizer.mixed_precision_mixin.grad_scaler
        return copy.deepcopy(parts)

    def put_back(self, part: str, kept: Any) -> None:
        if part == "loss scale":
            self.optimizer.mixed_precision_mixin.grad_scaler = kept
        else:
            for name, shard in self._master_shards.items():
                shard.copy_(kept[name])
