"""What differs between Fabric's strategies: how each is launched, and where it keeps its state."""

import contextlib
import functools
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn

from harness.case import Case, Options
from harness.engines import dtensor_state
from harness.engines.checkpoint_files import read_file_or_shards
from harness.engines.ddp import reentrant_refusal
from harness.engines.distributed_checkpoint import read_shards
from harness.engines.fsdp2 import sharding, support
from harness.engines.gloo_support import why_no_average
from harness.engines.optimizer_names import optimizer_order, state_by_name
from harness.engines.protocol import Checkpoint, Engine, Job, OptimizerState, ShardEnds, Tensors
from harness.engines.recipe import DTYPES, CheckpointOffer, Placement, Recipe
from harness.engines.standins import fsdp2_streams
from harness.engines.wrap_units import blocks
from harness.ranks import DistEnv
from harness.workload.traits import ModelTraits

TINY_BUCKET_MB = 2**-12  # 256 bytes, so that even the smallest model fills several


def launch(env: DistEnv, strategy: Any, *plugins: Any, precision: str | None = None) -> Any:
    """A Fabric on ranks that are running already, as under torchrun."""
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    # Fabric counts these, and reads only its own rank's.
    gpus = [torch.device("cuda", index) for index in range(env.world_size)]
    strategy.parallel_devices = gpus if env.device.type == "cuda" else [env.device] * len(gpus)
    fabric = Fabric(
        strategy=strategy, precision=precision, plugins=[TorchElasticEnvironment(), *plugins]
    )
    fabric.launch()
    return fabric


class Setup(ABC):
    """One strategy on one rank. The constructor launches `fabric` and sets `recipe`."""

    own_axes: ClassVar[tuple[str, ...]]  # any other must keep its default
    needs_gpu: ClassVar[bool] = False
    wraps: ClassVar[type[Engine] | None] = None  # another library's engine, which it needs too
    sets_up_jointly: ClassVar[bool] = False  # whatever `joint_setup` says
    fabric: Any
    recipe: Recipe

    @staticmethod
    def refusal(case: Case, traits: ModelTraits, options: Options) -> str | None:
        if options["true_half"] and case.precision == "fp32":
            return "true_half needs fp16 or bf16"
        return None

    @staticmethod
    def unsupported(case: Case, options: Options) -> str | None:
        return None

    @staticmethod
    def keeps_masters(options: Options) -> bool:
        return not options["true_half"]

    @staticmethod
    def checkpoint_offer(case: Case, options: Options) -> CheckpointOffer:
        return CheckpointOffer(
            forms=("full",) if options["strategy"] in ("model_parallel", "fsdp") else (),
            after_skip=case.precision == "fp16" and not options["true_half"],
            from_torch=True,
            other_world_size=True,
        )

    def __init__(self, job: Job, options: Options) -> None:
        self.job = job
        self.options = options
        self.placement = Placement(job.env.rank, job.env.world_size)
        self._order = optimizer_order(job.optimizer, job.model)

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.fabric.strategy.precision, "scaler", None)

    def running(self) -> contextlib.AbstractContextManager[object]:
        """Around every call that sets up, runs, saves or loads the model."""
        return contextlib.nullcontext()

    def build_optimizer(self) -> torch.optim.Optimizer:
        return self.job.optimizer.build(self.job.model.named_parameters())

    def attach(self, model: Any, optimizer: Any) -> None:
        """Takes what Fabric's setup returned."""
        self.model = model
        self.optimizer = optimizer

    def update(self) -> float | None:
        """Clips and steps. Returns the gradient norm that the strategy reports."""
        norm = None
        if self.job.case.clip is not None:
            # Fabric's default would raise on the very overflow that a loss scaler is there to skip.
            norm = self.fabric.clip_gradients(
                self.model, self.optimizer, max_norm=self.job.case.clip, error_if_nonfinite=False
            )
        self.optimizer.step()
        if norm is None:
            return None
        return float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)

    @abstractmethod
    def masters(self) -> Tensors: ...

    @abstractmethod
    def optimizer_state(self) -> OptimizerState: ...

    @abstractmethod
    def working_weights(self) -> Tensors: ...

    def shard_ends(self) -> ShardEnds:
        return {}

    def loss_scale(self) -> float:
        return 1.0 if self.scaler is None else self.scaler.get_scale()

    def read_checkpoint(self, path: Path) -> Checkpoint:
        saved = torch.load(path, "cpu", weights_only=True)
        return Checkpoint(saved["model"], state_by_name(saved["optimizer"], self._order))

    def set_aside(self) -> dict[str, Any]:
        return {} if self.scaler is None else {"loss scale": self.scaler.state_dict()}

    def put_back(self, part: str, kept: Any) -> None:
        if part != "loss scale" or self.scaler is None:
            raise KeyError(part)
        self.scaler.load_state_dict(kept)

    def close(self) -> None:  # noqa: B027 - Fabric's own strategies leave nothing behind
        pass


def precision_flag(case: Case, options: Options) -> str:
    if case.precision == "fp32":
        return "32-true"
    bits = {"fp16": "16", "bf16": "bf16"}[case.precision]
    return f"{bits}-{'true' if options['true_half'] else 'mixed'}"


def _recipe(case: Case, options: Options) -> Recipe:
    compute = DTYPES[case.precision]
    is_ddp = options["strategy"] == "ddp"
    stored = compute if options["true_half"] else torch.float32
    return Recipe(
        compute=compute,
        autocast=stored != compute,
        reduction=stored,
        accumulation=stored,
        buffers=stored,
        masters=stored,
        optimizer_state=stored,
        broadcasts_buffers=is_ddp,
        rebuilds_buckets=is_ddp,
        skips_nonfinite=precision_flag(case, options) == "16-mixed",
    )


class DDPSetup(Setup):
    own_axes = ("true_half", "joint_setup", "gradient_as_bucket_view")

    @staticmethod
    def refusal(case: Case, traits: ModelTraits, options: Options) -> str | None:
        return reentrant_refusal(case, traits) or Setup.refusal(case, traits, options)

    def __init__(self, job: Job, options: Options) -> None:
        from lightning.fabric.plugins import MixedPrecision
        from lightning.fabric.strategies import DDPStrategy

        super().__init__(job, options)
        self.recipe = _recipe(job.case, options)
        strategy = DDPStrategy(
            bucket_cap_mb=TINY_BUCKET_MB,
            find_unused_parameters=job.traits.unused,
            gradient_as_bucket_view=options["gradient_as_bucket_view"],
        )
        flag = precision_flag(job.case, options)
        if flag == "16-mixed":  # only the plugin takes a scaler, and stays fp16 on a CPU
            device_type, scaling = job.env.device.type, job.loss_scaling
            scaler = torch.amp.GradScaler(
                device_type, init_scale=scaling.initial, growth_interval=scaling.growth_interval
            )
            self.fabric = launch(job.env, strategy, MixedPrecision(flag, device_type, scaler))
        else:
            self.fabric = launch(job.env, strategy, precision=flag)

    def masters(self) -> Tensors:
        return dict(self.job.model.named_parameters())

    def optimizer_state(self) -> OptimizerState:
        return state_by_name(self.optimizer.state_dict(), self._order)

    def working_weights(self) -> Tensors:
        return dict(self.job.model.named_parameters(remove_duplicate=False))


def _parallelize(model: nn.Module, mesh: Any) -> nn.Module:
    if mesh["tensor_parallel"].size() > 1:
        sharding.parallelize_layers(model, mesh["tensor_parallel"], "colwise")
    for module in (*blocks(model), model):
        sharding.fsdp2_api().fully_shard(module, mesh=mesh["data_parallel"])
    return model


@functools.cache
def _model_parallel_fabric(
    world: object, env: DistEnv, split: int, precision: str, sharded: bool
) -> Any:
    """One for each process group and setting, since every launch makes the groups of a mesh."""
    from lightning.fabric.strategies import ModelParallelStrategy

    strategy = ModelParallelStrategy(
        _parallelize,
        data_parallel_size=env.world_size // split,
        tensor_parallel_size=split,
        save_distributed_checkpoint=sharded,
    )
    return launch(env, strategy, precision=precision)


class ModelParallelSetup(Setup):
    # No joint setup: the optimizer must be built over the parameters that sharding makes.
    own_axes = ("true_half", "tensor_parallel_size")

    @staticmethod
    def refusal(case: Case, traits: ModelTraits, options: Options) -> str | None:
        if precision_flag(case, options) == "16-mixed":
            return "ModelParallelStrategy has fp16 only as 16-true: set true_half"
        if case.world_size % int(options["tensor_parallel_size"]):
            return "tensor_parallel_size must divide the world size"
        if case.clip is not None and options["tensor_parallel_size"] != 1:
            return "torch's clip_grad_norm_ cannot mix split layers with those on another mesh"
        if traits.scalar:
            return "fully_shard does not support scalar parameters"
        if traits.routed:
            return "every rank must run the same FSDP2 units"
        return Setup.refusal(case, traits, options)

    @staticmethod
    def unsupported(case: Case, options: Options) -> str | None:
        split = int(options["tensor_parallel_size"])
        if split > 1 and (reason := support.why_no_tensor_parallelism(case, "colwise")):
            return reason
        averages = case.most_ranks > split and _recipe(case, options).reduction != torch.float16
        return why_no_average("FSDP2") if averages else None

    def __init__(self, job: Job, options: Options) -> None:
        super().__init__(job, options)
        fsdp2_streams.install(job.env.device)
        self.recipe = _recipe(job.case, options)
        split, flag = int(options["tensor_parallel_size"]), precision_flag(job.case, options)
        sharded = job.case.checkpoint_form != "full"
        self.fabric = _model_parallel_fabric(dist.group.WORLD, job.env, split, flag, sharded)
        sampler = self.fabric.strategy.distributed_sampler_kwargs
        self.placement = Placement(sampler["rank"], sampler["num_replicas"])

    def attach(self, model: Any, optimizer: Any) -> None:
        super().attach(model, optimizer)
        self._shards: Tensors = dict(self.job.model.named_parameters())

    def masters(self) -> Tensors:
        return dtensor_state.whole(self._shards)

    def optimizer_state(self) -> OptimizerState:
        return dtensor_state.whole_optimizer_state(self.optimizer.optimizer, self._shards)

    def working_weights(self) -> Tensors:
        return dtensor_state.working_weights(self.job.model)

    def shard_ends(self) -> ShardEnds:
        return dtensor_state.shard_ends(self.job.model, self._shards)

    def read_checkpoint(self, path: Path) -> Checkpoint:
        saved = read_shards(path) if path.is_dir() else read_file_or_shards(path)
        return Checkpoint(saved["model"], saved["optimizer"].get("state", {}))
