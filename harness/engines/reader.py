"""Reads an engine's state by the plain model's names, and changes none of it.

A read that refreshes a stale copy hides a bug, so readers call none of the engine's own gathering.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.emulated import races
from harness.events.records import INSIDE
from harness.judge.slices import Region, Slice, local, plain

Tensors = dict[str, Tensor]
# For each parameter that this rank holds, its slice or else the whole tensor. Live ones will do.
Held = Mapping[str, Tensor | Slice]
# For each parameter, what torch's optimizer keeps under each key, such as step or exp_avg.
OptimizerState = dict[str, dict[str, Any]]
# For each parameter, the places of the first and the last element of a rank's shard.
ShardEnds = dict[str, tuple[int, int]]


class Given(NamedTuple):
    """The gradient that an optimizer is about to step with."""

    gradient: Slice
    stepped_shape: tuple[int, ...]  # of the tensor that the optimizer holds it in


class StateReader:
    """Every rank calls each method."""

    # By plain name, the modules that run on this rank.
    modules: Mapping[str, nn.Module]

    def masters(self) -> Held:
        """The parameters as the optimizer holds them, frozen ones too, each in its own dtype."""
        raise NotImplementedError(f"{type(self).__name__} has neither `masters` nor a `reader`")

    def optimizer_state(self) -> OptimizerState:
        """Of those that have any yet. What is kept for each element lies as the masters do."""
        raise NotImplementedError(f"{type(self).__name__} has no `optimizer_state`")

    def working_weights(self) -> Held:
        """What this rank's next forward pass will read, or will gather from this rank."""
        raise NotImplementedError(f"{type(self).__name__} has no `working_weights`")

    def gradients(self, optimizer: torch.optim.Optimizer) -> Mapping[str, Given]:
        """Called as any optimizer's step begins, so it must not wait for another rank.

        A gradient that is never seen here is recovered from Adam's or SGD's momentum.
        """
        return {}

    def buffers(self) -> Tensors:
        """This rank's live buffers."""
        return {
            f"{path}.{name}".lstrip("."): buffer
            for path, module in self.modules.items()
            for name, buffer in module.named_buffers(recurse=False)
        }

    def padding(self, name: str) -> int:
        """How many elements, at the end of what this rank's module holds, the engine added."""
        return 0

    def shard_ends(self) -> ShardEnds:
        """Of what this rank steps, in the flattened tensors that its modules compute with.

        Overflows are planted there. An end may lie in padding, past the tensor's own.
        """
        return {}

    def loss_scale(self) -> float:
        """What the next step's loss will be multiplied by."""
        return 1.0

    def set_aside(self) -> dict[str, Any]:
        """This rank's copies of the parts that `put_back` can restore, by part.

        The parts are "masters", "working weights", "moments", "step" and "loss scale".
        """
        return {}

    def put_back(self, part: str, kept: Any) -> None:
        """Restores by hand a part that a checkpoint lost, so that one gap hides no other."""
        raise KeyError(part)


class Span(NamedTuple):
    """Where a region of a parameter lies in a tensor that the optimizer steps."""

    name: str
    region: Region
    stepped: Tensor  # as the optimizer knows it
    offset: int = 0
    weights: Tensor | None = None  # if `stepped` holds them only during the step
    # In place of `offset`, where the region is spread over several runs of the flattened tensor.
    runs: Sequence[range] | None = None

    def cut(self, like_stepped: Any) -> Slice:
        if self.runs is not None:
            return Slice(self.region, joined(plain(local(like_stepped)).reshape(-1), self.runs))
        return Slice.within(self.region, local(like_stepped), self.offset)

    @property
    def at_rest(self) -> Tensor:
        return self.stepped if self.weights is None else self.weights


def joined(flat: Tensor, runs: Sequence[range]) -> Tensor:
    parts = [flat[run.start : run.stop] for run in runs] or [flat[:0]]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def gradients_in(spans: Iterable[Span], optimizer: torch.optim.Optimizer) -> dict[str, Given]:
    """Of the tensors that it holds just now: some engines step one group at a time."""
    held = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
    return {
        span.name: Given(span.cut(span.stepped.grad), tuple(span.stepped.shape))
        for span in spans
        if id(span.stepped) in held and span.stepped.grad is not None
    }


@races.unwatched()
def number_of(value: Any) -> float | None:
    """For what a step reports. Reading it waits for the GPU, which must not hide a race."""
    if value is None:
        return None
    return float(value.full_tensor() if hasattr(value, "full_tensor") else value)


def plain_name(name: str) -> str:
    """A module's or a parameter's name without FSDP's wrappers."""
    return ".".join(part for part in name.split(".") if part != "_fsdp_wrapped_module")


def by_first_name(every_name: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Leaves out the later names of parameters or modules that have several."""
    firsts: dict[int, tuple[str, Any]] = {}
    for name, parameter in every_name:
        firsts.setdefault(id(parameter), (name, parameter))
    return dict(firsts.values())


def _unpacked(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A quantized moment is a tensor subclass around its codes and scales, each read by itself."""
    for key, value in state.items():
        value = local(value)
        if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
            inner = value.__tensor_flatten__()[0]
            yield from _unpacked({f"{key}{INSIDE}{name}": getattr(value, name) for name in inner})
        else:
            yield key, value


class ModelReader(StateReader):
    """Of a model whose own, whole parameters are stepped. Subclasses say where else they lie."""

    def __init__(
        self, model: nn.Module, optimizer: Any, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        self.model = model.module if isinstance(model, DistributedDataParallel) else model
        self.optimizer = optimizer  # torch's, inside whatever wraps it
        self.scaler = scaler
        self.modules = {plain_name(path): module for path, module in self.model.named_modules()}
        self.parameters: dict[str, Any] = dict(self.model.named_parameters())

    def spans(self) -> Iterable[Span]:
        return (Span(name, Region.whole(p.shape), p) for name, p in self.parameters.items())

    def every_name(self) -> Iterable[tuple[str, Any]]:
        """This rank's parameters, a tied one under each of its names."""
        return self.model.named_parameters(remove_duplicate=False)

    def first_names(self) -> dict[str, str]:
        """By each name of a parameter, its first. Tied parameters have several."""
        firsts: dict[int, str] = {}
        return {name: firsts.setdefault(id(p), name) for name, p in self.every_name()}

    def stored(self, name: str, parameter: Any) -> Tensor | Slice:
        """What this rank keeps of a working weight."""
        return parameter

    def masters(self) -> Held:
        stepped = {span.name: span.cut(span.at_rest) for span in self.spans()}
        frozen = ((n, p) for n, p in self.parameters.items() if not p.requires_grad)
        return {n: self.stored(n, p) for n, p in frozen if n not in stepped} | stepped

    def gradients(self, optimizer: torch.optim.Optimizer) -> Mapping[str, Given]:
        return (
            gradients_in(self.spans(), optimizer) if optimizer.state is self.optimizer.state else {}
        )

    def optimizer_state(self) -> OptimizerState:
        state: OptimizerState = {}
        for span in self.spans():
            shape = local(span.at_rest).shape
            for key, value in _unpacked(self.optimizer.state.get(span.stepped, {})):
                by_element = isinstance(value, Tensor) and key != "step" and value.shape == shape
                state.setdefault(span.name, {})[key] = span.cut(value) if by_element else value
        return state

    def working_weights(self) -> Held:
        return {name: self.stored(name, parameter) for name, parameter in self.every_name()}

    def shard_ends(self) -> ShardEnds:
        runs = {span.name: span.region.span for span in self.spans()}
        return {name: (run[0], run[-1]) for name, run in runs.items() if run}

    def loss_scale(self) -> float:
        return 1.0 if self.scaler is None else self.scaler.get_scale()

    def set_aside(self) -> dict[str, Any]:
        if self.scaler is None:
            return {}
        return {"loss scale": copy.deepcopy(self.scaler.state_dict())}

    def put_back(self, part: str, kept: Any) -> None:
        if part != "loss scale" or self.scaler is None:
            raise KeyError(part)
        self.scaler.load_state_dict(kept)
