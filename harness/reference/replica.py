"""The plain model, set to an engine's weights and run over a step's batches."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from harness.collectives.delivery import WAITING_ELEMENTS, Delivery, Receiver
from harness.collectives.joining import join_on
from harness.collectives.messages import from_all_ranks
from harness.engines.recipe import Recipe
from harness.judge.calibrated import Forward
from harness.judge.holders import Spread
from harness.judge.tensors import Tensors, copied, rounded
from harness.reference.casts import cast_as_the_engine_does
from harness.reference.computing_ranks import ComputingRanks
from harness.reference.setup import Setup
from harness.workload.buffers import load_buffers
from harness.workload.objective import Batch
from harness.workload.threads import on_cores


class Start(NamedTuple):
    """What a step starts from. Both are rounded as the engine rounds them."""

    weights: Spread
    buffers: Tensors
    jitter_seed: int | None = None  # moves each weight by up to one rounding of the forward pass
    unrounded_buffers: Tensors | None = None


class Replica:
    """A heavy one holds weights only while it computes, and each gradient only until it is sent."""

    def __init__(self, setup: Setup, casts: Recipe, computing: ComputingRanks) -> None:
        """`casts` has the dtypes that this one computes in."""
        self.setup, self.context, self.computing = setup, setup.context, computing
        self.heavy = self.context.traits.heavy
        # Mostly recomputing changes nothing but the time, and DDP can refuse the reentrant kind.
        recompute = self.context.case.recompute and self.context.traits.recomputing_shows
        module = self.context.model.build(0, recompute)
        self._casts, self._parameters = casts, dict(module.named_parameters())
        self._unload()
        self.module = cast_as_the_engine_does(module.to(self.context.env.device), casts)
        self._parameters = dict(module.named_parameters())
        self.trainable = {n: p for n, p in self._parameters.items() if p.requires_grad}

    def judged_sizes(self, start: Start) -> dict[str, int]:
        judged = start.weights.holders.judged
        return {name: judged[name].size for name in self.trainable if name in judged}

    def delivery(self, start: Start, **receivers: Receiver) -> Delivery:
        return Delivery(start.weights.holders, receivers, eager=self.heavy)

    def micro_batches(
        self, start: Start, step: int, delivery: Delivery
    ) -> Iterator[tuple[int, Batch | None]]:
        """Yields each micro-batch that this rank computes, and None once all ranks have.

        Of a heavy model, what was put into `delivery` has arrived by then.
        """
        recipe, context = self.setup.recipe, self.context
        buffers = rounded(self._of_all_stages(start.buffers), recipe.buffers_of) | dict(
            start.unrounded_buffers or {}
        )
        load_buffers(self.module, buffers)
        shares_buffers = recipe.broadcasts_buffers and context.traits.running_stats
        settles_every = max(WAITING_ELEMENTS // context.traits.elements, 1)
        takes_turns = len(self.computing.turns) > 1
        for index, batch in enumerate(self.setup.batches(step)):
            if shares_buffers and (index == 0 or not context.case.no_sync):
                for buffer in self.module.buffers():
                    dist.broadcast(buffer, 0)
            for turn in self.computing.turns:
                if takes_turns or index == 0:
                    self._load(start, turn)
                if context.env.rank in turn:
                    with self.computing.cores_of_those_that_wait():
                        yield index, batch
                if takes_turns:
                    self._unload()
                if (index + 1) % settles_every == 0 or self.heavy:
                    delivery.settle()
            yield index, None
        self._unload()

    def forward(self, losses: list[float], delivery: Delivery) -> Forward:
        """Ends a step."""
        delivery.settle()
        loss = sum(losses) / len(losses) if losses else 0.0
        if len(self.computing.ranks) < self.context.env.world_size:
            loss = from_all_ranks(loss)[self.computing.stand_in]
        return Forward(loss, copied(dict(self.module.named_buffers())))

    def _of_all_stages(self, own: Tensors) -> Tensors:
        """Under a pipeline, this rank holds only some of the buffers."""
        placement, buffers = self.setup.placement, dict(own)
        if placement.data_size < self.context.env.world_size and self.setup.initial_buffers:
            for data_rank, held in from_all_ranks((placement.data_rank, own)):
                buffers = dict(held) | buffers if data_rank == placement.data_rank else buffers
        return buffers

    @torch.no_grad()
    def _load(self, start: Start, ranks: tuple[int, ...]) -> None:
        recipe, seed = self.setup.recipe, start.jitter_seed
        draw = None if seed is None else torch.Generator().manual_seed(seed)
        for name, weight in join_on(ranks, start.weights):
            parameter = self._parameters[name]
            if draw is not None:
                eps = torch.finfo(recipe.coarsest).eps
                weight = weight + weight * torch.empty(weight.shape).uniform_(
                    -eps, eps, generator=draw
                )
            if self.heavy:
                parameter.data = parameter.new_empty(parameter.shape)
            parameter.copy_(weight.to(recipe.weights_of(name)))

    def _unload(self) -> None:
        for name, parameter in self._parameters.items() if self.heavy else ():
            one = torch.empty(
                (), dtype=self._casts.weights_of(name), device=self.context.env.device
            )
            parameter.data = one.expand(parameter.shape)
        self.context.tidy()


class Outbox:
    """Where a replica's hooks put gradients. They hold this, so it holds no parameter."""

    delivery: Delivery | None = None

    def put(self, receiver: str, name: str, gradient: Tensor) -> None:
        assert self.delivery is not None
        # The ranks that lent this one their cores are busy in a round.
        with on_cores(1) if torch.get_num_threads() > 1 else contextlib.nullcontext():
            self.delivery.put(receiver, name, gradient)
