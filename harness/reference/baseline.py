"""A step's gradient as DDP computes it under the engine's recipe."""

import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.collectives.delivery import Delivery
from harness.judge.calibrated import Forward
from harness.judge.tensors import Tensors
from harness.judge.verdict import CannotJudge
from harness.reference.casts import broken_by_casts
from harness.reference.computing_ranks import ComputingRanks
from harness.reference.gradient_sums import GradientSums
from harness.reference.replica import Outbox, Replica, Start
from harness.reference.setup import Setup
from harness.workload.objective import Batch, Objective
from harness.workload.user_files import described

SUMMED_AS_DDP_DOES = (
    "to save memory, the baseline's gradients were summed in DDP's dtypes without DDP's buckets"
)


class BaselineResult(NamedTuple):
    forward: Forward
    gradients: dict[str, Tensor]  # the slices that this rank judges, unscaled
    unreduced: Tensors | None  # the same before DDP touched them, averaged in float64
    used: set[str]  # those of the slices that got a gradient


class Baseline(Replica):
    """Real DDP, which holds the whole model and its gradient on every rank at once.

    So a heavy model's gradients are summed where they are judged, with DDP's roundings.
    """

    def __init__(self, setup: Setup, computing: ComputingRanks) -> None:
        super().__init__(setup, setup.recipe, computing)
        self._outbox, self._model = Outbox(), self.module
        if self.heavy:
            self.context.trace.notes.append(SUMMED_AS_DDP_DOES)
            for name, parameter in self.trainable.items():
                parameter.register_post_accumulate_grad_hook(
                    functools.partial(_send, self._outbox, name)
                )
            return
        group = computing.group
        if computing.computes:
            for name, parameter in self.trainable.items():
                parameter.register_hook(functools.partial(_send_a_copy, self._outbox, name))
            self._model = ddp = self.wrap(self.module, group)
            if setup.recipe.reduction != setup.recipe.weights:
                ddp.register_comm_hook((setup.recipe.reduction, group), _average_in)

    def wrap(self, module: nn.Module, group: dist.ProcessGroup | None) -> DistributedDataParallel:
        # Buffers follow the recipe, in `micro_batches`. The argument for this has changed its name.
        buffers = [name for name, _ in module.named_buffers()]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, buffers)
        unused = self.context.traits.unused
        return DistributedDataParallel(module, process_group=group, find_unused_parameters=unused)

    def run(self, start: Start, step: int, loss_weight: float, loss_scale: float) -> BaselineResult:
        recipe, ranks, sizes = (
            self.setup.recipe,
            len(self.computing.ranks),
            self.judged_sizes(start),
        )
        objective = self.context.model.objective(self.context.env.device)
        objective.weight = loss_weight
        totals, reduced = (
            GradientSums(sizes, recipe.accumulation),
            GradientSums(sizes, recipe.reduction),
        )
        unreduced = GradientSums(sizes, torch.float64)
        self._outbox.delivery = delivery = self.delivery(
            start,
            to_reduce=functools.partial(reduced.add, divisor=ranks),
            unreduced=unreduced.add,
            reduced=totals.add,
        )
        for _, batch in self.micro_batches(start, step, delivery):
            if batch is None:
                reduced.move_to(totals)
            else:
                (
                    self._loss(objective, batch) * loss_scale / self.context.case.accumulate
                ).backward()
                self._send_what_ddp_reduced(delivery)
        forward = self.forward(objective.take_losses(), delivery)
        self._outbox.delivery = None
        before_ddp = None if self.heavy else unreduced.take(loss_scale * ranks)
        used = totals.names
        return BaselineResult(forward, totals.take(loss_scale, torch.float32), before_ddp, used)

    def _loss(self, objective: Objective, batch: Batch) -> Tensor:
        recipe = self.setup.recipe
        try:
            with torch.autocast(self.context.env.device.type, recipe.compute, recipe.autocast):
                return objective(self._model, batch)
        except (RuntimeError, AssertionError) as error:
            if recipe.compute == torch.float32:
                problem = f"the model fails under plain DDP too: {described(error)}"
                raise CannotJudge(problem) from error
            raise broken_by_casts(self.context.case.engine, recipe, described(error)) from error

    def _send_what_ddp_reduced(self, delivery: Delivery) -> None:
        for name, parameter in self.trainable.items():
            gradient, parameter.grad = parameter.grad, None
            if gradient is not None and self.context.env.rank == self.computing.ranks[0]:
                delivery.put("reduced", name, gradient)


def _send(outbox: Outbox, name: str, parameter: Tensor) -> None:
    gradient, parameter.grad = parameter.grad, None
    if gradient is not None:
        outbox.put("to_reduce", name, gradient)


def _send_a_copy(outbox: Outbox, name: str, gradient: Tensor | None) -> None:
    if gradient is not None:  # as it is for an output that the loss does not use
        outbox.put("unreduced", name, gradient.clone())


def _average_in(
    state: tuple[torch.dtype, dist.ProcessGroup | None], bucket: dist.GradBucket
) -> torch.futures.Future[Tensor]:
    dtype, group = state
    share = bucket.buffer().to(dtype) / dist.get_world_size(group)
    reduced = dist.all_reduce(share, group=group, async_op=True).get_future()
    return reduced.then(lambda done: bucket.buffer().copy_(done.value()[0]))
