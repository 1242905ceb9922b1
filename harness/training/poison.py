"""Makes one element of one gradient non-finite, through the model and not through the engine.

The owner of the parameter passes its output through a function that also takes the parameter.
So the value comes out of autograd as a real overflow would, before any engine's hook sees it.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from harness.causes import Cause
from harness.causes.updates import planted_value
from harness.collectives.messages import from_all_ranks, on_any_rank
from harness.emulated import races
from harness.engines.reader import ShardEnds
from harness.reference.casts import cast_as_the_engine_does
from harness.training.engine_run import EngineRun


@dataclass(frozen=True)
class Poison:
    """Places are shares, from 0 for the first to 1 for the last.

    The first and the last element are those of a shard, where an engine's checks tend to slip.
    """

    value: float
    rank: float
    tensor: float
    element: float
    micro_batch: float


class _Target(NamedTuple):
    name: str
    element: int | None  # if it is a shard's end inside the tensor
    data_rank: int
    earlier_calls: int  # of its owner, in the micro-batches before the chosen one
    # Its owner's other parameters in use. They get a second use too: torch's zero-bubble
    # schedules can crash on a bias that has one when its weight has not.
    siblings: tuple[str, ...]


def at_share(share: float, count: int) -> int:
    return min(int(share * count), count - 1)


class Trap:
    """A poison that waits for its step.

    It is set before the first step, on every rank, and until sprung adds a gradient of zero.
    Engines replay the order of parameter uses, which must not change between steps or ranks.
    """

    def __init__(self, run: EngineRun, step: int, poison: Poison) -> None:
        self.step = step
        self._run = run
        self._poison = poison
        self._rank = at_share(poison.rank, run.context.env.world_size)
        ends = from_all_ranks(run.engine.reader.shard_ends()) if poison.element in (0, 1) else []
        chosen: list[Any] = [None]
        if run.context.env.rank == self._rank:
            chosen = [_choose(run, step, poison, ends)]
        dist.broadcast_object_list(chosen, self._rank)
        self._target: _Target = chosen[0]
        self.name = self._target.name
        self._calls_to_go = 0
        self._fired = False
        path, _, self._attribute = self.name.rpartition(".")
        if path in run.engine.modules:
            run.engine.modules[path].register_forward_hook(self._tap, prepend=True)

    @property
    def planted(self) -> Cause:
        micro_batch = at_share(self._poison.micro_batch, self._run.context.case.accumulate) + 1
        return planted_value(self._poison.value, self.name, self._rank, micro_batch)

    def spring(self) -> None:
        """Takes the poisoned step."""
        self._calls_to_go = self._target.earlier_calls + 1
        self._run.step(self.step)
        self._calls_to_go = 0
        if not on_any_rank(self._fired):
            raise RuntimeError(f"could not plant {self.planted}: no backward pass reached it")

    def _tap(self, module: nn.Module, _: Any, output: Tensor) -> Tensor:
        # A clone is an ordinary use of a parameter, which engines that gather on use can see.
        attributes = (self._attribute, *self._target.siblings)
        clones = (getattr(module, attribute).clone() for attribute in attributes)
        return _Tap.apply(output, self._spoil, *clones)

    @races.unwatched()
    def _spoil(self, local: Tensor) -> None:
        self._calls_to_go -= 1
        if self._calls_to_go != 0:
            return
        engine = self._run.engine
        # Ranks that each hold the whole of a model-parallel replica's tensor overflow together.
        whole = local.shape == self._run.layout.shapes[self.name]
        same_replica = engine.placement.data_rank == self._target.data_rank
        elements = local.numel() - engine.reader.padding(self.name)
        if elements and (self._run.context.env.rank == self._rank or (whole and same_replica)):
            element = self._target.element
            if element is None or element >= elements:
                element = at_share(self._poison.element, elements)
            local.view(-1)[element] = self._poison.value
            self._fired = True


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Tensor, spoil: Any, *parameters: Tensor) -> Tensor:
        context.gradients = [
            torch.zeros_like(parameter, memory_format=torch.contiguous_format)
            for parameter in parameters
        ]
        context.spoil = spoil
        return output.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient = context.gradients[0]
        context.spoil(gradient.to_local() if isinstance(gradient, DTensor) else gradient)
        return gradients[0], None, *context.gradients


def _choose(run: EngineRun, step: int, poison: Poison, ends: Sequence[ShardEnds]) -> _Target:
    """Runs the plain model to see which parameters the chosen micro-batch reaches here."""
    context, engine = run.context, run.engine
    plain = dataclasses.replace(run.recipe, buffers=run.recipe.weights)
    model = cast_as_the_engine_does(context.model.build(0).to(context.env.device), plain)
    calls: Counter[str] = Counter()
    for path, module in model.named_modules():
        module.register_forward_hook(functools.partial(_count, calls, path))
    objective = context.model.objective(context.env.device)
    for earlier_step in range(1, step) if context.traits.alternating else ():
        for batch in run.setup.batches(earlier_step):
            objective(model, batch)
    calls.clear()
    for batch in run.setup.batches(step)[
        : at_share(poison.micro_batch, context.case.accumulate) + 1
    ]:
        earlier = calls.copy()
        loss = objective(model, batch)
    loss.backward()

    # An engine may replace a module under each of its names, and then call it by another.
    aliases = dict(model.named_modules(remove_duplicate=False)).keys() - dict(model.named_modules())
    taken_apart = {model.get_submodule(path) for path in aliases & engine.modules.keys()}

    def reached(name: str) -> bool:
        path, _, attribute = name.rpartition(".")
        if path not in engine.modules or calls[path] == earlier[path]:
            return False
        if model.get_submodule(path) in taken_apart:
            return False
        padding = engine.reader.padding(name)
        only_padding = padding and padding == getattr(engine.modules[path], attribute).numel()
        return model.get_parameter(name).grad is not None and not only_padding

    names = list(filter(reached, run.layout.trainable))
    if not names:
        raise LookupError("no module with a trainable parameter returns a tensor on this rank")
    places = _places({name: run.layout.shapes[name].numel() for name in names}, poison, ends)
    name, element = places[at_share(poison.tensor, len(places))]
    owner = name.rpartition(".")[0]
    others = (other.rpartition(".") for other in names if other != name)
    siblings = tuple(attribute for path, _, attribute in others if path == owner)
    return _Target(name, element, engine.placement.data_rank, earlier[owner], siblings)


def _places(
    sizes: dict[str, int], poison: Poison, ends: Sequence[ShardEnds]
) -> list[tuple[str, int | None]]:
    """Where shards begin or end inside tensors, and the model's own first or last element."""
    at_last = poison.element == 1
    cuts: dict[tuple[str, int | None], None] = {}
    for name, size in sizes.items():
        for first, last in sorted(own[name] for own in ends if name in own):
            if last < size - 1 if at_last else 0 < first < size:
                cuts[name, last if at_last else first] = None
    whole: list[tuple[str, int | None]] = [(name, None) for name in sizes]
    if not cuts:
        return whole
    return [*cuts, whole[-1]] if at_last else [whole[0], *cuts]


def _count(calls: Counter[str], path: str, module: nn.Module, inputs: Any, output: Any) -> None:
    calls[path] += isinstance(output, Tensor)
