"""torch's first FullyShardedDataParallel, which shards flat parameters."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness.case import Case, Options
from harness.engines import fsdp_batch_norm, fsdp_state, wrap_units
from harness.engines.device_meshes import device_mesh, hybrid_shape
from harness.engines.distributed_checkpoint import DistributedCheckpointLoop
from harness.engines.protocol import Job, OptimizerState, ShardEnds, Tensors
from harness.engines.recipe import DTYPES, Recipe
from harness.engines.standins import torch_offload
from harness.workload.traits import ModelTraits

# For the size-based policy: splits even the smallest model, and leaves its root some weights.
MIN_UNIT_ELEMENTS = 77


def _meaningless(case: Case, options: Options) -> str | None:
    strategy = options["sharding_strategy"]
    if options["hybrid_zero2"] and strategy != "hybrid_shard":
        return "hybrid_zero2 needs sharding_strategy=hybrid_shard"
    if options["replicate_only"] and (strategy == "shard_grad_op" or options["hybrid_zero2"]):
        return "replicate_only leaves no gathered weights to keep after the forward pass"
    if options["autocast"] and case.precision == "fp32":
        return "autocast needs fp16 or bf16"
    for name in ("reduce_dtype", "buffer_dtype"):
        if options[name] == "fp32" and (case.precision == "fp32" or options["autocast"]):
            return f"{name} is that of the fp32 parameters already"
    return None


class FSDP(DistributedCheckpointLoop):
    name = "fsdp"
    axes = {
        "sharding_strategy": ("full_shard", "shard_grad_op", "hybrid_shard"),
        "use_orig_params": (True, False),
        "wrap": ("blocks", "layers", "size", "root"),
        "cpu_offload": (False, True),
        "backward_prefetch": ("pre", "post", "none"),
        "forward_prefetch": (False, True),
        "limit_all_gathers": (True, False),
        "autocast": (False, True),
        "reduce_dtype": ("param", "fp32"),
        "buffer_dtype": ("param", "fp32"),
        "replicate_only": (False, True),
        "hybrid_zero2": (False, True),
    }
    mode_axes = ("sharding_strategy",)
    smoke_variants = ({"sharding_strategy": "hybrid_shard", "hybrid_zero2": True},)
    pinned = (
        Case(
            model="gpt2",
            engine=name,
            options={"sharding_strategy": "full_shard"},
            precision="bf16",
            world_size=1,
            accumulate=2,
            no_sync=True,
        ),
    )

    model: Any

    @classmethod
    def refusal(cls, case: Case, traits: ModelTraits) -> str | None:
        options = cls.options_of(case)
        if reason := _meaningless(case, options):
            return reason
        if traits.scalar:
            return "FSDP does not support scalar parameters"
        if traits.routed and options["wrap"] != "root":
            return "every rank must run the same units, so a model that routes needs wrap=root"
        if traits.running_stats and options["buffer_dtype"] == "fp32":
            return "batch norm needs its statistics in the dtype of its weights"
        # The rest are from the Limitations of FullyShardedDataParallel's docs.
        if traits.tied and options["wrap"] == "size":
            return "the size-based policy may part tied weights, which must share a unit"
        in_parts = case.recompute and traits.reentrant
        if options["cpu_offload"] and (in_parts or (case.accumulate > 1 and not case.no_sync)):
            return "with CPU offload, FSDP accumulates gradients only under no_sync"
        if not options["use_orig_params"]:
            if case.two_groups:
                return "parameter groups need use_orig_params"
            if traits.frozen and options["wrap"] != "layers":
                return "without use_orig_params, frozen weights need their own units: wrap=layers"
        return None

    @classmethod
    def help(cls, case: Case, traits: ModelTraits) -> Sequence[str]:
        options = cls.options_of(case)
        casts = case.precision != "fp32" and not options["autocast"] and options["wrap"] != "root"
        return fsdp_batch_norm.help_with(case, traits, casts)

    def __init__(self, job: Job) -> None:
        from torch.distributed.fsdp import BackwardPrefetch, CPUOffload, FullyShardedDataParallel

        super().__init__(job)
        options: Any = self.options
        if options["cpu_offload"]:
            torch_offload.install(job.env.device)
        self.recipe = self._recipe()
        prefetch = {"pre": BackwardPrefetch.BACKWARD_PRE, "post": BackwardPrefetch.BACKWARD_POST}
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
        )
        named = self.model.named_parameters()
        self.use_optimizer(job.optimizer.build((fsdp_state.plain_name(n), p) for n, p in named))

    def _recipe(self) -> Recipe:
        case, compute = self.job.case, DTYPES[self.job.case.precision]
        weights = torch.float32 if self.options["autocast"] else compute
        return Recipe(
            compute=compute,
            autocast=bool(self.options["autocast"]),
            reduction=torch.float32 if self.options["reduce_dtype"] == "fp32" else weights,
            accumulation=weights if case.no_sync else torch.float32,
            buffers=torch.float32 if self.options["buffer_dtype"] == "fp32" else weights,
            fp32_modules=fsdp_batch_norm.left_in_fp32(
                case, self.job.model, has_policy=self._wrap_policy() is not None
            ),
            unused="stepped" if self.options["wrap"] == "root" else "either",
            skips_nonfinite=case.precision == "fp16",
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
            **fsdp_batch_norm.precision_arguments(self.job.case),
        )

    def build_scaler(self) -> torch.amp.GradScaler:
        return self.sharded_scaler()

    def no_sync(self) -> contextlib.AbstractContextManager[object]:
        return self.model.no_sync()

    def clip(self, max_norm: float) -> Tensor:
        return self.model.clip_grad_norm_(max_norm)

    def masters(self) -> Tensors:
        return fsdp_state.masters(self.model)

    def optimizer_state(self) -> OptimizerState:
        return fsdp_state.optimizer_state(self.model, self.optimizer)

    def shard_ends(self) -> ShardEnds:
        return fsdp_state.shard_ends(self.model)

    def working_weights(self) -> Tensors:
        return fsdp_state.working_weights(self.model)
