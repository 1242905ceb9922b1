"""ColossalAI's ZeRO stages 1 and 2, through LowLevelZeroPlugin."""

import torch
import torch.distributed as dist

from harness.case import Case
from harness.engines.colossalai_adam import hybrid_adam, prepare_hybrid_adam
from harness.engines.colossalai_booster import BoosterEngine
from harness.engines.colossalai_zero_state import ZeroState
from harness.engines.protocol import Job, Tensors
from harness.engines.recipe import DTYPES, Recipe
from harness.engines.through_state import ReadsThroughState
from harness.workload.traits import ModelTraits


class ColossalZero(ReadsThroughState, BoosterEngine):
    name = "colossalai-zero"
    axes = {
        "stage": (1, 2),
        "overlap_communication": (True, False),
        "overlap_allgather": (False, True),
        "cpu_offload": (False, True),
        # In elements: a quarter of the model's, too few for any tensor, enough for all.
        "reduce_bucket_size": ("quarter", 1, 2**20),
        "master_weights": (True, False),
        "communication_dtype": ("same", "fp32", "bf16"),
        "extra_dp_size": (1, 2),
        "hybrid_adam": (False, True),
    }
    mode_axes = ("stage",)
    pinned = (
        Case(
            model="moe", engine=name, options={"stage": 1}, world_size=1, accumulate=4, no_sync=True
        ),
    )

    @classmethod
    def refusal(cls, case: Case, traits: ModelTraits) -> str | None:
        options = cls.options_of(case)
        if case.no_sync and options["stage"] == 2:
            return "the plugin supports no_sync in stage 1 only"
        if case.world_size % int(options["extra_dp_size"]):
            return "extra_dp_size must divide the world size"
        if options["hybrid_adam"] and case.optimizer == "sgd":
            return "HybridAdam is no SGD"
        return None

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
            **self.scaler_arguments,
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
        self._state = ZeroState(self.optimizer, dict(job.model.named_parameters()))

    def working_weights(self) -> Tensors:
        self._state.await_weights()
        parameters = self.job.model.named_parameters(remove_duplicate=False)
        return {name: parameter.data for name, parameter in parameters}

    def close(self) -> None:
        self._state.await_weights()
        # The mesh's own destroy_mesh_process_groups also runs a full garbage collection.
        for group in self._own_groups:
            dist.destroy_process_group(group)
