"""ColossalAI's first ZeRO-3: ShardedModelV2 and ShardedOptimizerV2, from `colossalai.legacy`."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from harness.case import Case
from harness.engines.colossalai_adam import hybrid_adam, prepare_hybrid_adam
from harness.engines.colossalai_booster import BoosterEngine, scaler_arguments
from harness.engines.colossalai_legacy_context import (
    TensorsOf,
    join_legacy_context,
    module_class_restored,
)
from harness.engines.colossalai_zero_state import Parts, gather_flat, join_state
from harness.engines.protocol import (
    Checkpoint,
    Engine,
    Job,
    OptimizerState,
    ShardEnds,
    Tensors,
    evaluating,
)
from harness.engines.recipe import DTYPES, CheckpointOffer, Recipe
from harness.workload.objective import Batch
from harness.workload.traits import ModelTraits


class ColossalLegacy(Engine):
    name = "colossalai-legacy"
    library = BoosterEngine.library
    install_command = BoosterEngine.install_command
    preload = (*BoosterEngine.preload, "colossalai.legacy.zero")
    tries_any_reentrance = True
    axes = {
        "shard_strategy": ("bucket", "tensor"),
        "shard_param": (True, False),
        "tensor_placement_policy": ("cuda", "cpu", "auto"),
        "gpu_margin_mem_ratio": (0.0, 0.7),
        "reuse_fp16_shard": (False, True),
        # 256 bytes, so that a bucket fills; no buckets; everything in one.
        "reduce_scatter_bucket_size_mb": (2**-12, 0, 1),
        "fp32_reduce_scatter": (False, True),
        "gradient_predivide_factor": (1.0, "auto"),
        "hybrid_adam": (False, True),
    }
    # The two strategies shard alike, and differ in how many tensors they gather at once.
    smoke_variants = ({"shard_strategy": "tensor"}, {"shard_param": False})

    @classmethod
    def refusal(cls, case: Case, traits: ModelTraits) -> str | None:
        options = cls.options_of(case)
        if case.precision == "fp32":
            return "ZeroInitContext casts every model to fp16 or bf16"
        if case.no_sync:
            return "ShardedModelV2 has no no_sync"
        if options["hybrid_adam"] and case.optimizer == "sgd":
            return "HybridAdam is no SGD"
        if options["reuse_fp16_shard"] and case.accumulate > 1:
            return "reuse_fp16_shard keeps the gradient in the weight, so it cannot accumulate"
        if options["reuse_fp16_shard"] and not options["hybrid_adam"]:
            return "reuse_fp16_shard needs hybrid_adam: torch's optimizers take no half gradient"
        if options["gpu_margin_mem_ratio"] and options["tensor_placement_policy"] != "auto":
            return "gpu_margin_mem_ratio needs tensor_placement_policy=auto"
        if options["gpu_margin_mem_ratio"] and not options["hybrid_adam"]:
            return "gpu_margin_mem_ratio needs hybrid_adam"
        if traits.routed and case.world_size > 1:
            return "each module gathers its weights when called, so all ranks must call the same"
        return None

    @classmethod
    def needs_gpu(cls, case: Case) -> bool:
        """On a CPU its asserts on devices are dropped, and they alone show an unmoved weight."""
        return cls.options_of(case)["tensor_placement_policy"] != "cuda"

    @classmethod
    def checkpoint_offer(cls, case: Case, traits: ModelTraits) -> CheckpointOffer:
        return CheckpointOffer(after_skip=case.precision == "fp16")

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
        self._parameters: dict[str, Any] = dict(job.model.named_parameters())
        self.model = self._shard_model()
        if self.options["hybrid_adam"]:
            optimizer = hybrid_adam(job, self._parameters.items())
        else:
            optimizer = job.optimizer.build(self._parameters.items())
        self.scheduler = job.optimizer.scheduler(optimizer)
        self._this_rank_alone, _ = dist.new_subgroups(group_size=1)
        self.optimizer = ShardedOptimizerV2(
            self.model,
            optimizer,
            gpu_margin_mem_ratio=self.options["gpu_margin_mem_ratio"],
            mp_process_group=self._this_rank_alone,
            **scaler_arguments(job.loss_scaling),
        )
        self._trained = {
            name: parameter
            for name, parameter in self._parameters.items()
            if parameter in self.optimizer.master_params
        }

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

    def _join(self, shards: Parts) -> Parts:
        whole = {}
        for key, flat in gather_flat(shards, dist.group.WORLD).items():
            weight = self._parameters[key[0]].colo_attr.sharded_data_tensor
            whole[key] = flat[: weight.origin_numel]
            if len(flat) >= weight.origin_numel:  # too few stay flat, for the judge to report
                whole[key] = whole[key].view(weight.origin_shape)
        return whole

    def _weights(self, names: Sequence[str]) -> Tensors:
        held = {name: self._parameters[name].colo_attr.sharded_data_tensor for name in names}
        shards = {(name, "weight"): t.payload for name, t in held.items() if t.is_sharded}
        joined = {name: weight for (name, _), weight in self._join(shards).items()}
        return {name: tensor.payload for name, tensor in held.items()} | joined

    def _master_shards(self) -> Tensors:
        masters = self.optimizer.master_params
        return {name: masters[parameter].payload for name, parameter in self._trained.items()}

    def masters(self) -> Tensors:
        shards = {(name, "master"): shard for name, shard in self._master_shards().items()}
        masters = {name: master for (name, _), master in self._join(shards).items()}
        frozen = [name for name in self._parameters if name not in masters]
        return masters | (self._weights(frozen) if frozen else {})

    def _local_state(self) -> dict[str, dict[str, Any]]:
        state = self.optimizer.unwrap().state
        return {name: state.get(parameter, {}) for name, parameter in self._trained.items()}

    def optimizer_state(self) -> OptimizerState:
        return join_state(self._local_state(), self._join)

    def working_weights(self) -> Tensors:
        weights = self._weights(list(self._parameters))
        first_name = {parameter: name for name, parameter in self._parameters.items()}
        return {
            name: weights[first_name[parameter]]
            for name, parameter in self.job.model.named_parameters(remove_duplicate=False)
        }

    def shard_ends(self) -> ShardEnds:
        rank = self.job.env.rank
        return {
            name: (rank * shard.numel(), (rank + 1) * shard.numel() - 1)
            for name, shard in self._master_shards().items()
        }

    def loss_scale(self) -> float:
        return self.optimizer.loss_scale if self.recipe.skips_nonfinite else 1.0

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

    def set_aside(self) -> dict[str, Any]:
        parts = {"masters": self._master_shards(), "moments": self._local_state()}
        if self.recipe.skips_nonfinite:
            parts["loss scale"] = self.optimizer.grad_scaler
        return copy.deepcopy(parts)

    def put_back(self, part: str, kept: Any) -> None:
        if part == "loss scale":
            self.optimizer.grad_scaler = copy.deepcopy(kept)
        elif part == "masters":
            for name, shard in self._master_shards().items():
                shard.copy_(kept[name])
        elif part == "moments":
            for name, state in self._local_state().items():
                for key in state.keys() - {"step"}:
                    state[key].copy_(kept[name][key])
        else:
            raise KeyError(part)

    def close(self) -> None:
        self.model.param_hook_mgr.remove_hooks()
        # These caches belong to classes, and would keep every model alive.
        self.model._stateful_tensor_mgr._get_layout_info.cache_clear()
        self.model.reducer._get_shard_size.cache_clear()
        dist.destroy_process_group(self._this_rank_alone)
