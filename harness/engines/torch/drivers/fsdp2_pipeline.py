"""One rank's stage of an nn.Sequential, under a schedule of torch.distributed.pipelining."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from harness.case import Options
from harness.workload.objective import Batch


@functools.cache
def _schedules_can_scale() -> bool:
    """Older ones only sum over the micro-batches, and leave the division to the loss."""
    from torch.distributed.pipelining import ScheduleGPipe

    return "scale_grads" in inspect.signature(ScheduleGPipe).parameters


class Pipeline:
    def __init__(self, model: Any, mesh: DeviceMesh, options: Options, dtype: torch.dtype) -> None:
        """`model` is not yet sharded. `dtype` is that of the weights in a forward pass."""
        self._mesh = mesh
        self._options = options
        self._index, stages = mesh.get_local_rank(), mesh.size()
        self.is_last = self._index == stages - 1
        self._start, end = (len(model) * edge // stages for edge in (self._index, self._index + 1))
        self.module: nn.Sequential = model[self._start : end]
        # A stage that is not told its shapes finds them by an extra pass through the live model.
        self._shape_model = copy.deepcopy(model[:end])
        if dtype != torch.float32:
            self._shape_model.to(dtype)
        self._schedule: Any = None

    def _build_schedule(self, micro_batches: Sequence[Batch], loss: Callable[..., Tensor]) -> Any:
        from torch.distributed.pipelining import PipelineStage, schedules

        example = micro_batches[0].data
        stage_input = self._shape_model[: self._start](example)
        stage = PipelineStage(
            self.module,
            self._index,
            self._mesh.size(),
            example.device,
            input_args=stage_input,
            output_args=self._shape_model[self._start :](stage_input),
            group=self._mesh.get_group(),
        )
        schedule: Any = schedules.get_schedule_class(str(self._options["pp_schedule"]))
        return schedule(
            stage if issubclass(schedule, schedules.PipelineScheduleSingle) else [stage],
            len(micro_batches),
            loss_fn=loss,
            **({"scale_grads": self._options["scale_grads"]} if _schedules_can_scale() else {}),
        )

    def run(self, micro_batches: Sequence[Batch], loss: Callable[[Any, Tensor], Tensor]) -> None:
        """Leaves the gradient of the mean of `loss(output, label)` in the stage's parameters."""
        divisor = (
            1 if self._options["scale_grads"] and _schedules_can_scale() else len(micro_batches)
        )
        if self._schedule is None:
            self._schedule = self._build_schedule(
                micro_batches, lambda output, label: loss(output, label) / divisor
            )
        self._call(self._schedule.step, micro_batches)

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        """After a `run`. The schedules of older releases cannot."""
        if not hasattr(self._schedule, "eval"):
            return False
        self._call(self._schedule.eval, micro_batches)
        return True

    def _call(self, method: Callable[..., Any], micro_batches: Sequence[Batch]) -> None:
        # The schedule takes a whole batch, and cuts it back into these micro-batches.
        data, labels = (torch.cat(column) for column in zip(*micro_batches, strict=True))
        inputs = (data,) if self._index == 0 else ()
        method(*inputs, target=labels if self.is_last else None)
