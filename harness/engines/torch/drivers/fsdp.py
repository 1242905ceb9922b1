"""torch's first FullyShardedDataParallel, which shards flat parameters."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from harness.engines import wrap_units
from harness.engines.protocol import Job
from harness.engines.reader import plain_name
from harness.engines.recipe import Recipe
from harness.engines.torch.declarations import fsdp as declared
from harness.engines.torch.declarations.fsdp2 import hybrid_shape
from harness.engines.torch.drivers import fsdp_precision, meta_device
from harness.engines.torch.drivers.device_meshes import device_mesh
from harness.engines.torch.drivers.distributed_checkpoint import DistributedCheckpointLoop
from harness.engines.torch.standins import offload
from harness.workload.objective import DTYPES

# For the size-based policy: splits even the smallest model, and leaves its root some weights.
MIN_UNIT_ELEMENTS = 77


class FSDP(declared.FSDP, DistributedCheckpointLoop):
    model: Any

    @fsdp_precision.units_of_one_kind()
    def __init__(self, job: Job) -> None:
        from torch.distributed.fsdp import BackwardPrefetch, CPUOffload, FullyShardedDataParallel

        super().__init__(job)
        options: Any = self.options
        if options["cpu_offload"]:
            offload.install(job.env.device)
        self.recipe = self._recipe()
        prefetch = {"pre": BackwardPrefetch.BACKWARD_PRE, "post": BackwardPrefetch.BACKWARD_POST}
        lazily = {} if job.case.init == "plain" else meta_device.fsdp_arguments(job)
        self.model = FullyShardedDataParallel(
            job.model,
            **self._layout(),
            auto_wrap_policy=self._wrap_policy(),
            mixed_precision=self._mixed_precision(),
            cpu_offload=CPUOffload(offload_params=options["cpu_offload"]),
            backward_prefetch=prefetch.get(options["backward_prefetch"]),
            forward_prefetch=options["forward_prefetch"],
            limit_all_gathers=options["limit_all_gathers"],
            use_orig_params=options["use_orig_params"],
            device_id=job.env.device,
            **lazily,
        )
        named = ((plain_name(name), tensor) for name, tensor in self.model.named_parameters())
        self.use_optimizer(job.optimizer.build(named))

    def _recipe(self) -> Recipe:
        case, compute = self.job.case, DTYPES[self.job.case.precision]
        weights = torch.float32 if self.options["autocast"] else compute
        return Recipe(
            compute=compute,
            autocast=bool(self.options["autocast"]),
            reduction=torch.float32 if self.options["reduce_dtype"] == "fp32" else weights,
            accumulation=weights if case.no_sync else torch.float32,
            buffers=torch.float32 if self.options["buffer_dtype"] == "fp32" else weights,
            fp32_modules=fsdp_precision.left_in_fp32(
                case, self.job.model, has_policy=self._wrap_policy() is not None
            ),
            unused="stepped" if self.options["wrap"] == "root" else "either",
            skips_nonfinite=case.precision == "fp16",
            # Once a unit is prefetched, a model that reads its weight's dtype sees the cast one.
            warms_up=bool(self.options["forward_prefetch"]) and self.job.traits.mixed_dtypes,
        )

    def _layout(self) -> dict[str, Any]:
        from torch.distributed.fsdp import ShardingStrategy

        world_size, replicate_only = self.job.env.world_size, bool(self.options["replicate_only"])
        strategy, shape = str(self.options["sharding_strategy"]), {"shard": world_size}
        if strategy == "hybrid_shard":
            shape = hybrid_shape(world_size, replicate_only)
            strategy = "_hybrid_shard_zero2" if self.options["hybrid_zero2"] else strategy
        elif replicate_only:
            strategy = "no_shard"
        return {
            "sharding_strategy": ShardingStrategy[strategy.upper()],
            "device_mesh": device_mesh(self.job.env.device.type, shape),
        }

    def _wrap_policy(self) -> Any:
        from torch.distributed.fsdp.wrap import CustomPolicy, size_based_auto_wrap_policy

        wrap = str(self.options["wrap"])
        if wrap == "size":
            return lambda module, recurse, nonwrapped_numel: size_based_auto_wrap_policy(
                module, recurse, nonwrapped_numel, MIN_UNIT_ELEMENTS
            )
        units = set(wrap_units.units(self.job.model, wrap))
        return CustomPolicy(units.__contains__) if units else None

    def _mixed_precision(self) -> Any:
        from torch.distributed.fsdp import MixedPrecision

        if self.recipe.weights == torch.float32:
            return None
        return MixedPrecision(
            param_dtype=self.recipe.weights,
            reduce_dtype=self.recipe.reduction,
            buffer_dtype=self.recipe.buffers,
            **fsdp_precision.precision_arguments(self.job),
        )

    def has_sharded_scaler(self) -> bool:
        return True

    def no_sync(self) -> contextlib.AbstractContextManager[object]:
        return self.model.no_sync()

    def clip(self, max_norm: float) -> Tensor:
        return self.model.clip_grad_norm_(max_norm)
