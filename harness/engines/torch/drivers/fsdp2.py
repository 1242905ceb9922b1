"""torch's `fully_shard`: alone, replicated (HSDP), with tensor parallelism and in a pipeline."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.case import Case
from harness.engines.layout_protocol import ranks_in
from harness.engines.protocol import Job, evaluating
from harness.engines.recipe import Placement, Recipe
from harness.engines.torch.declarations import fsdp2 as declared
from harness.engines.torch.drivers import fsdp2_sharding, fsdp2_support, meta_device
from harness.engines.torch.drivers.device_meshes import device_mesh
from harness.engines.torch.drivers.distributed_checkpoint import DistributedCheckpointLoop
from harness.engines.torch.drivers.fsdp2_pipeline import Pipeline
from harness.engines.torch.standins import fsdp2_streams
from harness.workload.objective import DTYPES, Batch


def _process_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def _total_norm(parameters: list[Any]) -> Any:
    gradients = [parameter.grad for parameter in parameters]
    if hasattr(nn.utils, "get_total_norm"):
        return nn.utils.get_total_norm(gradients)
    return torch.linalg.vector_norm(torch.stack([*map(torch.linalg.vector_norm, gradients)]))


def _clip_with_norm(parameters: list[Any], max_norm: float, norm: Tensor) -> None:
    if hasattr(nn.utils, "clip_grads_with_norm_"):
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return
    for parameter in parameters:  # torch 2.5.1 leaves this to its users
        parameter.grad.mul_((max_norm / (norm + 1e-6)).clamp(max=1.0))


class FSDP2(declared.FSDP2, DistributedCheckpointLoop):
    model: Any  # this rank's module, which fully_shard has made an FSDPModule

    @classmethod
    def unsupported(cls, case: Case) -> str | None:
        return super().unsupported(case) or fsdp2_support.unsupported(case, cls.options_of(case))

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        given = self.help(job.case, job.traits)
        self._casts_buffers = declared.CAST_BUFFERS in given
        fsdp2_streams.install(job.env.device)
        self._reduces_unused = (
            declared.REDUCED_UNUSED in given or self.options["reduce_scatter_unused_params"]
        )
        self.recipe = self._recipe()
        shape = declared.mesh_shape(self.options, job.env.world_size)
        self._mesh = device_mesh(job.env.device.type, shape, bool(self.options["offload"]))
        self._pipeline: Pipeline | None = None
        self.model = job.model
        self._cast_buffers()
        if job.case.init != "plain":
            meta_device.to_meta(self.model)
        if "tp" in shape:
            fsdp2_sharding.parallelize_layers(
                self.model, self._mesh["tp"], str(self.options["tp_style"])
            )
        if "pp" in shape:
            self._keep_own_stage()
        data_mesh = self._mesh
        if self._splits_model:
            data_mesh = self._mesh["shard"]
            holds_loss = self._pipeline is None or self._pipeline.is_last
            self.placement = Placement(data_mesh.get_local_rank(), data_mesh.size(), holds_loss)

        earlier_groups = _process_groups()
        fsdp2_sharding.shard(self.model, data_mesh, self.options, self.recipe)
        # A number for reshard_after_forward makes new groups for every unit.
        self._own_groups = [group for group in _process_groups() if group not in earlier_groups]
        if job.case.init != "plain":
            home = torch.device("cpu") if self.options["offload"] else job.env.device
            meta_device.materialize_shards(job, self.model, home)
        if self._reduces_unused:
            self.model.set_reduce_scatter_unused_params(True)
        self._parameters = dict(self.model.named_parameters())
        stages = ranks_in(self._mesh.get_group("pp")) if "pp" in shape else ()
        self.use_optimizer(job.optimizer.build(self._parameters.items()), pipeline=stages)

    @property
    def _splits_model(self) -> bool:
        """Whether the gradients lie on several meshes, of which DTensor sees one at a time."""
        return self.options["parallelism"] in ("tp", "pp")

    def _recipe(self) -> Recipe:
        case, compute = self.job.case, DTYPES[self.job.case.precision]
        weights = torch.float32 if self.options["autocast"] else compute
        reduction = torch.float32 if self.options["reduce_dtype"] == "fp32" else weights
        unsharded_sums = case.no_sync or self.options["parallelism"] == "pp"
        sums_before_upcast = unsharded_sums or self.options["defer_all_reduce"]
        unused: Any = "untouched"
        if self._reduces_unused:  # zeros are reduced only for the units that ran
            unused = "stepped" if self.options["wrap"] == "root" else "either"
        return Recipe(
            compute=compute,
            autocast=bool(self.options["autocast"]),
            reduction=reduction,
            accumulation=reduction if sums_before_upcast else torch.float32,
            buffers=weights if self._casts_buffers else torch.float32,
            unused=unused,
            skips_nonfinite=case.precision == "fp16",
        )

    def _cast_buffers(self) -> None:
        """FSDP2 casts no buffer, and batch norm wants its statistics in its weights' dtype."""
        if self._casts_buffers:
            for buffer in self.model.buffers():
                if buffer.is_floating_point():
                    buffer.data = buffer.to(self.recipe.buffers)

    def _keep_own_stage(self) -> None:
        self._pipeline = Pipeline(self.model, self._mesh["pp"], self.options, self.recipe.weights)
        self.model = self._pipeline.module
        self.modules = dict(self.model.named_modules())
        self.flatten_optimizer_state = True
        # Only the last stage scales a loss, and a scaler makes its state on first use.
        self.scaler.scale(torch.zeros((), device=self.job.env.device))

    def has_sharded_scaler(self) -> bool:
        return self._splits_model

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        self.model.set_requires_gradient_sync(False)
        yield
        self.model.set_requires_gradient_sync(True)

    def before_micro_batch(self, last: bool) -> None:
        if not self.options["reshard_after_backward"]:
            self.model.set_reshard_after_backward(last)
        if self.options["set_is_last_backward"]:
            self.model.set_is_last_backward(last)
        if self.options["defer_all_reduce"]:
            self.model.set_requires_all_reduce(last)

    def accumulate(self, micro_batches: Sequence[Batch]) -> None:
        if self._pipeline is None:
            super().accumulate(micro_batches)
            return
        with self.autocast():
            self._pipeline.run(micro_batches, self._scaled_loss)

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        if self._pipeline is None:
            return super().evaluate(micro_batches)
        with evaluating(self.model), self.autocast():
            return self._pipeline.evaluate(micro_batches)

    def _scaled_loss(self, output: Any, label: Tensor) -> Tensor:
        return self.scaler.scale(self.job.objective.of_output(output, label))

    def clip(self, max_norm: float) -> Tensor:
        if not self._splits_model:
            norm: Any = super().clip(max_norm)
            return norm.full_tensor()
        by_mesh: dict[object, list[Any]] = {}
        for parameter in self._parameters.values():
            if parameter.grad is not None:
                by_mesh.setdefault(parameter.device_mesh, []).append(parameter)
        squares = torch.zeros((), device=self.job.env.device)
        for parameters in by_mesh.values():
            norm = _total_norm(parameters)
            squares += norm.full_tensor().square()
        if self._pipeline is not None:
            dist.all_reduce(squares, group=self._mesh.get_group("pp"))
        for parameters in by_mesh.values():
            _clip_with_norm(parameters, max_norm, squares.sqrt())
        return squares.sqrt()

    def close(self) -> None:
        while self._own_groups:
            dist.destroy_process_group(self._own_groups.pop())
