"""ColossalAI's first ZeRO-3: ShardedModelV2 and ShardedOptimizerV2, from `colossalai.legacy`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from harness.case import Case
from harness.engines.colossalai.declarations import legacy as declared
from harness.engines.colossalai.drivers.booster import scaler_arguments
from harness.engines.colossalai.drivers.hybrid_adam import hybrid_adam, prepare_hybrid_adam
from harness.engines.colossalai.drivers.legacy_process import TensorsOf, join_legacy_context
from harness.engines.colossalai_legacy_context import module_class_restored
from harness.engines.layouts import layout_of
from harness.engines.protocol import Checkpoint, Engine, Job, evaluating
from harness.engines.recipe import Recipe
from harness.workload.objective import DTYPES, Batch


class ColossalLegacy(declared.ColossalLegacy, Engine):
    @classmethod
    def prepare(cls, case: Case, backend: str) -> None:
        if cls.options_of(case)["hybrid_adam"]:
            prepare_hybrid_adam(backend)

    def __init__(self, job: Job) -> None:
        from colossalai.legacy.zero import ShardedOptimizerV2

        super().__init__(job)
        join_legacy_context(job.env.device)
        dtype = DTYPES[job.case.precision]
        self.recipe = Recipe(
            compute=dtype,
            reduction=torch.float32 if self.options["fp32_reduce_scatter"] else dtype,
            accumulation=dtype if self.options["reuse_fp16_shard"] else torch.float32,
            buffers=dtype,
            skips_nonfinite=dtype == torch.float16,
        )
        parameters = dict(job.model.named_parameters())
        self.model = self._shard_model()
        if self.options["hybrid_adam"]:
            optimizer = hybrid_adam(job, parameters.items())
        else:
            optimizer = job.optimizer.build(parameters.items())
        self.scheduler = job.optimizer.scheduler(optimizer)
        self._this_rank_alone, _ = dist.new_subgroups(group_size=1)
        self.optimizer = ShardedOptimizerV2(
            self.model,
            optimizer,
            gpu_margin_mem_ratio=self.options["gpu_margin_mem_ratio"],
            mp_process_group=self._this_rank_alone,
            **scaler_arguments(job.loss_scaling),
        )
        self.use_layout(layout_of(self.model, self.optimizer))

    def _shard_model(self) -> Any:
        from colossalai.legacy import zero

        options = self.options
        bucketed = options["shard_strategy"] == "bucket"
        strategy = zero.BucketTensorShardStrategy() if bucketed else zero.TensorShardStrategy()
        bf16 = self.job.case.precision == "bf16"
        offloaded = options["shard_param"] and options["tensor_placement_policy"] != "cuda"
        context = zero.ZeroInitContext(
            target_device=torch.device("cpu") if offloaded else self.job.env.device,
            shard_strategy=strategy,
            shard_param=options["shard_param"],
            bf16=bf16,
        )
        with module_class_restored(), context:
            TensorsOf(self.job.model)
        predivide = options["gradient_predivide_factor"]
        return zero.ShardedModelV2(
            self.job.model,
            strategy,
            reduce_scatter_bucket_size_mb=options["reduce_scatter_bucket_size_mb"],
            fp32_reduce_scatter=options["fp32_reduce_scatter"],
            tensor_placement_policy=options["tensor_placement_policy"],
            gradient_predivide_factor=None if predivide == "auto" else predivide,
            reuse_fp16_shard=options["reuse_fp16_shard"],
            bf16=bf16,
        )

    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        for batch in micro_batches:
            self.optimizer.backward(self.job.objective(self.model, batch) / len(micro_batches))
        if self.job.case.clip is not None:
            self.optimizer.clip_grad_norm(self.model, self.job.case.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.scheduler is not None:
            self.scheduler.step()
        return None

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        with evaluating(self.model):
            self.job.objective(self.model, micro_batches[0])
        return True

    def save(self, directory: Path) -> None:
        weights = self.model.state_dict()
        if self.job.env.rank == 0:
            torch.save(weights, directory / "model.pt")
        # The optimizer's state dict holds this rank's shards alone.
        state = {"optimizer": self.optimizer.state_dict()}
        if self.scheduler is not None:
            state["scheduler"] = self.scheduler.state_dict()
        torch.save(state, directory / f"rank_{self.job.env.rank}.pt")

    def load(self, directory: Path) -> None:
        self.model.load_state_dict(torch.load(directory / "model.pt", "cpu", weights_only=True))
        state = torch.load(directory / f"rank_{self.job.env.rank}.pt", "cpu", weights_only=True)
        self.optimizer.load_state_dict(state["optimizer"])
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])

    def read_checkpoint(self, directory: Path) -> Checkpoint:
        return Checkpoint(torch.load(directory / "model.pt", "cpu", weights_only=True), None)

    def close(self) -> None:
        self.model.param_hook_mgr.remove_hooks()
        # These caches belong to classes, and would keep every model alive.
        self.model._stateful_tensor_mgr._get_layout_info.cache_clear()
        self.model.reducer._get_shard_size.cache_clear()
        dist.destroy_process_group(self._this_rank_alone)
