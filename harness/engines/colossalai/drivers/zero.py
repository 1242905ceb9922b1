"""ColossalAI's ZeRO stages 1 and 2, through LowLevelZeroPlugin."""

import torch
import torch.distributed as dist

from harness.case import Case
from harness.engines.colossalai.declarations import zero as declared
from harness.engines.colossalai.drivers.booster import BoosterEngine, scaler_arguments
from harness.engines.colossalai.drivers.hybrid_adam import hybrid_adam, prepare_hybrid_adam
from harness.engines.colossalai.readers import await_gathers
from harness.engines.layouts import layout_of
from harness.engines.protocol import Job
from harness.engines.recipe import Recipe
from harness.workload.objective import DTYPES


class ColossalZero(declared.ColossalZero, BoosterEngine):
    @classmethod
    def prepare(cls, case: Case, backend: str) -> None:
        if cls.options_of(case)["hybrid_adam"]:
            prepare_hybrid_adam(backend)

    def __init__(self, job: Job) -> None:
        from colossalai.booster.plugin import LowLevelZeroPlugin

        super().__init__(job)
        dtype = DTYPES[job.case.precision]
        communication_dtype = DTYPES.get(str(self.options["communication_dtype"]))
        masters = torch.float32 if self.options["master_weights"] else dtype
        self.recipe = Recipe(
            compute=dtype,
            reduction=communication_dtype or dtype,
            accumulation=dtype,
            buffers=dtype,
            masters=masters,
            optimizer_state=masters,
            skips_nonfinite=dtype == torch.float16,
        )
        # Options at their default stay unnamed, because older releases lack some of them.
        optional = ("overlap_allgather", "master_weights", "extra_dp_size")
        changed = {
            key: self.options[key] for key in optional if self.options[key] != self.axes[key][0]
        }
        plugin = LowLevelZeroPlugin(
            stage=self.options["stage"],
            precision=job.case.precision,
            max_norm=job.case.clip or 0.0,
            communication_dtype=communication_dtype,
            overlap_communication=self.options["overlap_communication"],
            cpu_offload=self.options["cpu_offload"],
            **changed,
            **scaler_arguments(job.loss_scaling),
        )
        # The plugin's own argument counts in whole millions of elements.
        size = self.options["reduce_bucket_size"]
        quarter = job.traits.elements // 4
        plugin.zero_optim_kwargs["reduce_bucket_size"] = quarter if size == "quarter" else size
        self._own_groups = [
            group
            for group in plugin.zero_optim_kwargs.values()
            if isinstance(group, dist.ProcessGroup)
        ]
        if self.options["hybrid_adam"]:
            self.boost(plugin, hybrid_adam(job, job.model.named_parameters()))
        else:
            self.boost(plugin, job.optimizer.build(job.model.named_parameters()))
        self.use_layout(layout_of(self.model, self.optimizer, plain=self.model.unwrap()))

    def close(self) -> None:
        await_gathers(self.job.model.parameters())
        # The mesh's own destroy_mesh_process_groups also runs a full garbage collection.
        for group in self._own_groups:
            dist.destroy_process_group(group)
