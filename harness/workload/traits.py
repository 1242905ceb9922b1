"""What a model is like, found by running it. Adapters refuse by trait, never by model name."""

import copy
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.judge.verdict import CannotJudge
from harness.workload.buffers import load_buffers
from harness.workload.freeing import give_back_memory
from harness.workload.model import Model, find_model
from harness.workload.objective import Batch, cast_floats
from harness.workload.repeatability import try_repeating
from harness.workload.side_effects import SideEffects, try_side_effects

# Enough for a model that routes by its data to take more than one route.
BATCHES_PROBED = 8
# From here on, the checks spend time to save memory.
HEAVY_ELEMENTS = 2**24


@dataclass(frozen=True)
class ModelTraits:
    class_name: str  # with its module: "transformers.models.gpt2.modeling_gpt2.GPT2LMHeadModel"
    elements: int
    blocks: int  # the length of an nn.Sequential, which a pipeline can cut; else 0
    frozen: bool  # some parameter needs no gradient
    tied: bool  # some parameter has two names
    scalar: bool  # some parameter has no dimensions
    unused: bool  # some trainable parameter gets no gradient from some batch
    routed: bool  # which parameters get a gradient depends on the batch
    reused: bool  # some module with parameters of its own is called twice in a pass
    running_stats: bool  # a forward pass changes some buffer, as batch norm does
    can_recompute: bool  # it trains when built with `checkpoint=True`
    repeatable: bool  # two runs from one seed give the same losses and gradients
    alternating: bool = False  # which parameters get a gradient changes from pass to pass
    reentrant: bool = False  # it recomputes with use_reentrant=True
    recomputing_shows: bool = False  # in its parameters' names, or in its buffers
    evaluates: bool = True  # in evaluation mode it gives a loss, and changes no state
    float64: bool = True  # it trains with its weights and inputs in float64
    draws: bool = False  # it draws random numbers as it trains, if to no effect that was seen
    rewrites: tuple[str, ...] = ()  # the parameters that its forward pass changes
    remembers: bool = False  # it keeps state outside its parameters and buffers

    @property
    def heavy(self) -> bool:
        return self.elements > HEAVY_ELEMENTS

    @property
    def varies(self) -> bool:
        """Not every pass uses the same parameters."""
        return self.routed or self.alternating


@functools.cache
def traits_of(model_name: str, full_size: bool = False) -> ModelTraits:
    return _traits_of(find_model(model_name, full_size))


@functools.cache
def _traits_of(model: Model) -> ModelTraits:
    with model.running():
        traits = _probe(model)
    if traits.heavy:
        give_back_memory()
    return traits


def _probe(model: Model) -> ModelTraits:
    module = model.build(seed=0)
    parameters = dict(module.named_parameters())
    trainable = {name for name, parameter in parameters.items() if parameter.requires_grad}
    first_buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    calls: list[nn.Module] = []
    for layer in module.modules():
        if list(layer.parameters(recurse=False)):
            layer.register_forward_pre_hook(lambda called, _: calls.append(called))

    objective = model.objective(torch.device("cpu"))
    reused = False

    def used_by(batch: Batch) -> frozenset[str]:
        nonlocal reused
        calls.clear()
        module.zero_grad()
        loss = objective(module, copy.deepcopy(batch))
        reused |= len(calls) > len(set(calls))
        loss.backward()
        gradients = {name: g for name in trainable if (g := parameters[name].grad) is not None}
        if sparse := [name for name, gradient in gradients.items() if gradient.is_sparse]:
            raise CannotJudge(f"{min(sparse)} gets a sparse gradient: build it with sparse=False")
        return frozenset(gradients)

    batches, used_sets = model.batches(range(BATCHES_PROBED)), set()
    for batch in batches:
        load_buffers(module, first_buffers)  # so that only the batch differs
        used_sets.add(used_by(batch))
    last_used = used_by(batches[-1])
    alternating = last_used not in used_sets or any(
        used_by(batches[-1]) != last_used for _ in batches
    )
    module.zero_grad()
    recomputing = _try_recomputing(model)
    repeating, evaluates = try_repeating(model), _evaluates(model)
    effects = SideEffects() if model.is_built_in else try_side_effects(model, evaluates)
    return ModelTraits(
        class_name=f"{type(module).__module__}.{type(module).__name__}",
        elements=sum(parameter.numel() for parameter in parameters.values()),
        blocks=len(module) if isinstance(module, nn.Sequential) else 0,
        frozen=len(trainable) < len(parameters),
        tied=len(list(module.named_parameters(remove_duplicate=False))) > len(parameters),
        scalar=any(parameter.ndim == 0 for parameter in parameters.values()),
        unused=alternating or used_sets != {frozenset(trainable)},
        routed=len(used_sets) > 1,
        reused=reused,
        can_recompute=recomputing is not None,
        repeatable=repeating.alike,
        running_stats=any(
            not torch.equal(buffer, first_buffers[name])
            for name, buffer in module.named_buffers()
            if name in first_buffers
        ),
        alternating=alternating,
        reentrant=bool(recomputing and recomputing.reentrant),
        recomputing_shows=bool(recomputing and recomputing.shows),
        evaluates=evaluates and not effects.remembers,
        float64=model.is_built_in or _runs_in_float64(model),
        draws=repeating.draws,
        rewrites=effects.rewrites,
        remembers=effects.remembers,
    )


class _Recomputing(NamedTuple):
    reentrant: bool
    shows: bool


def _first_loss(model: Model, module: nn.Module) -> Tensor:
    return model.objective(torch.device("cpu"))(module, copy.deepcopy(model.batches([0])[0]))


def _same(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def _runs_in_float64(model: Model) -> bool:
    module = model.build(seed=0).double()
    batch = cast_floats(copy.deepcopy(model.batches([0])[0]), torch.float64)
    try:
        loss = model.objective(torch.device("cpu"), torch.float64)(module, batch)
        loss.backward()
    except Exception:  # a cast to fp32 in its code, an assertion, or a kernel that lacks the dtype
        return False
    # A mask made of float64's smallest number is -inf after such a cast.
    return all(bool(p.grad.isfinite().all()) for p in module.parameters() if p.grad is not None)


def _evaluates(model: Model) -> bool:
    module = model.build(seed=0).eval()
    before = [buffer.clone() for buffer in module.buffers()]
    try:
        with torch.no_grad():
            _first_loss(model, module).item()
    except Exception:  # many models return predictions there, which the criterion cannot take
        return False
    return _same(list(module.buffers()), before)


def _try_recomputing(model: Model) -> _Recomputing | None:
    if not model.can_recompute:
        return None
    try:
        module = model.build(seed=0, recompute=True)
        loss = _first_loss(model, module)
        reentrant = _has_reentrant_segment(loss)
        loss.backward()
    except Exception:  # which concerns only the cases that ask for it
        return None
    plain = model.build(seed=0)
    _first_loss(model, plain)
    same_names = dict(module.named_parameters()).keys() == dict(plain.named_parameters()).keys()
    same_buffers = _same(list(module.buffers()), list(plain.buffers()))
    return _Recomputing(reentrant, shows=not (same_names and same_buffers))


def _has_reentrant_segment(loss: Tensor) -> bool:
    nodes: list[Any] = [loss.grad_fn]
    seen = set(nodes)
    for node in nodes:  # which grows on the way
        further = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= further
        nodes += further
    return any(node.name() == "CheckpointFunctionBackward" for node in nodes)
