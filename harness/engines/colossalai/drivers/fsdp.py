"""torch's first FSDP through ColossalAI's Booster and TorchFSDPPlugin."""

from typing import Any

import torch

from harness.engines import wrap_units
from harness.engines.colossalai.declarations import fsdp as declared
from harness.engines.colossalai.drivers.booster import BoosterEngine
from harness.engines.colossalai.standins import cpu_device
from harness.engines.layouts import layout_of
from harness.engines.protocol import Job
from harness.engines.reader import number_of
from harness.engines.recipe import Recipe
from harness.engines.torch.drivers import fsdp_precision
from harness.engines.torch.standins import offload
from harness.workload.objective import DTYPES


class ColossalFSDP(declared.ColossalFSDP, BoosterEngine):
    @fsdp_precision.units_of_one_kind()
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        cpu_device.install_fsdp_device(job.env.device)
        if self.options["cpu_offload"]:
            offload.install(job.env.device)
        dtype = DTYPES[job.case.precision]
        self.recipe = Recipe(
            compute=dtype,
            reduction=dtype,
            accumulation=torch.float32,
            buffers=dtype,
            fp32_modules=fsdp_precision.left_in_fp32(job.case, job.model, bool(self._units())),
            unused="stepped" if self.options["wrap"] == "root" else "either",
        )
        optimizer = job.optimizer.build(job.model.named_parameters())
        if job.case.optimizer == "adamw" and self.options["mend_adamw"]:
            # The plugin hands the defaults back to the constructor, which does not take this one.
            optimizer.defaults.pop("decoupled_weight_decay", None)
        self.boost(self._plugin(dtype), optimizer)
        self._fsdp = self.model.unwrap()
        self.use_layout(layout_of(self._fsdp, self.optimizer.unwrap()))
        # The plugin's checkpoints number parameters unit by unit, not in the plain model's order.
        self.order = list(self.reader.masters())

    def _units(self) -> set[torch.nn.Module]:
        return set(wrap_units.units(self.job.model, str(self.options["wrap"])))

    def _plugin(self, dtype: torch.dtype) -> Any:
        from colossalai.booster.plugin import TorchFSDPPlugin
        from torch.distributed import fsdp
        from torch.distributed.fsdp.wrap import CustomPolicy

        options: Any = self.options
        units = self._units()
        prefetch = {
            "pre": fsdp.BackwardPrefetch.BACKWARD_PRE,
            "post": fsdp.BackwardPrefetch.BACKWARD_POST,
        }
        half = fsdp.MixedPrecision(
            dtype, dtype, dtype, **fsdp_precision.precision_arguments(self.job)
        )
        return TorchFSDPPlugin(
            sharding_strategy=fsdp.ShardingStrategy[options["sharding_strategy"].upper()],
            cpu_offload=fsdp.CPUOffload(offload_params=options["cpu_offload"]),
            auto_wrap_policy=CustomPolicy(units.__contains__) if units else None,
            backward_prefetch=prefetch.get(options["backward_prefetch"]),
            mixed_precision=None if dtype == torch.float32 else half,
        )

    def update(self) -> float | None:
        norm, max_norm = None, self.job.case.clip
        if max_norm is not None and self.options["clip_with"] == "fsdp":
            norm = self._fsdp.clip_grad_norm_(max_norm)
        elif max_norm is not None:
            norm = self.optimizer.clip_grad_by_norm(max_norm)
        self.optimizer.step()
        return number_of(norm)
