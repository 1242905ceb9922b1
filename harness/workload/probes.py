"""Runs a model to find its traits. It builds it twice, and again only where a probe must."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.case import UsageError
from harness.judge.verdict import CannotJudge
from harness.workload import repeatability, side_effects
from harness.workload.model import Model
from harness.workload.out_of_memory import stop_if_out_of_memory
from harness.workload.own_optimizer import identify, training_fault
from harness.workload.plain import without_collectives
from harness.workload.size import build_within, count_elements
from harness.workload.specimen import FirstPass, Specimen
from harness.workload.traits import HEAVY_ELEMENTS, ModelTraits

# Enough for a model that routes by its data to take more than one route.
BATCHES_PROBED = 8

Traits = dict[str, Any]
_NOTHING = "so there is nothing to judge"


class _Start(NamedTuple):
    first: FirstPass
    names: set[str]


def probe(model: Model, device: torch.device, most_elements: int | None) -> ModelTraits:
    with model.running(), without_collectives():
        module = model.build(0) if most_elements is None else build_within(model, most_elements)
        traits, start = _of_two_builds(model, Specimen(model, module, device), device)
        del module
        if traits["draws"] and traits["repeatable"]:
            twins = (Specimen(model, model.build(0), device) for _ in range(2))
            traits["repeatable"] = repeatability.go_on_alike(*twins)
        optimizer = identify(model.optimizer_factory)
        return ModelTraits(
            **traits,
            **_recomputing(model, device, start),
            float64=model.is_built_in or _runs_in_float64(model, device),
            compiled=model.compiled,
            own_loss=model.has_own_loss,
            own_optimizer=optimizer.kind,
            foreign_optimizer=optimizer.foreign,
        )


def _of_two_builds(model: Model, one: Specimen, device: torch.device) -> tuple[Traits, _Start]:
    other = Specimen(model, model.build(0), device)
    if set(one.module.parameters()) & set(other.module.parameters()):
        raise UsageError("the model's builder must make a new model, with new weights, each time")
    weights = {n: p.detach().to("cpu", copy=True) for n, p in other.module.named_parameters()}
    model.batches(range(BATCHES_PROBED))  # reading the loader draws too
    before = repeatability.generators(device)
    if not other.trainable:
        raise CannotJudge(f"the model has no parameter that needs a gradient, {_NOTHING}")
    first = other.first_pass(other.loss())
    if sparse := [name for name, gradient in first.gradients.items() if gradient.is_sparse]:
        raise CannotJudge(f"{min(sparse)} gets a sparse gradient: build it with sparse=False")
    draws = repeatability.generators(device) != before
    repeatable = repeatability.start_alike(first, one.first_pass(one.loss()))

    evaluates = side_effects.evaluates(other)
    remembers = not model.is_built_in and side_effects.remembers(other, first.loss)
    traits = {
        **_structure(one),
        **_use_of_parameters(one, first),
        "repeatable": repeatable,
        "draws": draws,
        "places_tokens": any(_places_tokens(b.data) for b in model.batches(range(BATCHES_PROBED))),
        **({} if model.is_built_in else _activations(one)),
        "evaluates": evaluates and not remembers,
        "remembers": remembers,
        "rewrites": side_effects.rewritten(other, weights),
        # Last, since it steps the weights.
        "optimizer_fault": training_fault(model.optimizer_factory, other.trainable),
    }
    return traits, _Start(first._replace(gradients={}), set(weights))


def _places_tokens(data: Any) -> bool:
    if not isinstance(data, dict):
        return False
    mask = data.get("attention_mask")
    return "position_ids" in data or (isinstance(mask, Tensor) and not mask.all())


def _structure(specimen: Specimen) -> Traits:
    module = specimen.module
    parameters = list(module.parameters())
    return {
        "class_name": f"{type(module).__module__}.{type(module).__name__}",
        "elements": count_elements(module),
        "largest": max(parameter.numel() for parameter in parameters),
        "blocks": len(module) if isinstance(module, nn.Sequential) else 0,
        "frozen": len(specimen.trainable) < len(parameters),
        "tied": len(list(module.named_parameters(remove_duplicate=False))) > len(parameters),
        "mixed_dtypes": any(p.is_floating_point() and p.itemsize == 2 for p in parameters),
        "float_buffers": any(buffer.is_floating_point() for buffer in module.buffers()),
        "scalar": any(parameter.ndim == 0 for parameter in parameters),
        "attention": _attention(module),
    }


def _attention(module: nn.Module) -> str:
    """Of the outermost transformers model in it."""
    configs = (getattr(part, "config", None) for part in module.modules())
    kinds = (getattr(config, "_attn_implementation", None) for config in configs)
    return next((kind for kind in kinds if isinstance(kind, str)), "")


def _use_of_parameters(specimen: Specimen, first: FirstPass) -> Traits:
    """Of one that has made its first pass."""
    calls: list[nn.Module] = []
    for layer in specimen.module.modules():
        if list(layer.parameters(recurse=False)):
            layer.register_forward_pre_hook(lambda called, _: calls.append(called))
    reused, uniform = False, True
    moves, losses = _moves(first.gradients), [first.loss.item()]

    def used_by(position: int, afresh: bool) -> frozenset[str]:
        nonlocal reused, uniform, moves
        calls.clear()
        loss = specimen.loss(position, afresh)
        reused |= len(calls) > len(set(calls))
        gradients = specimen.gradients_of(loss)
        losses.append(loss.item())
        moves = moves or _moves(gradients)
        uniform = uniform and side_effects.same_tensors(
            [*gradients.values()], [*first.gradients.values()]
        )
        return frozenset(gradients)

    # Afresh, so that only the batch differs.
    used_sets = {used_by(position, afresh=True) for position in range(1, BATCHES_PROBED)}
    used_sets.add(frozenset(first.gradients))
    if not any(map(math.isfinite, losses)):
        raise CannotJudge(f"the model's loss is {losses[0]} without any engine, {_NOTHING}")
    if not moves:
        how = "is zero" if any(used_sets) else "reaches no parameter"
        raise CannotJudge(f"the gradient of the model's loss {how}, {_NOTHING}")

    def changed_a_buffer() -> bool:
        first, now = specimen.first_buffers, specimen.module.named_buffers()
        return any(not torch.equal(buffer, first[name]) for name, buffer in now if name in first)

    def alternates() -> bool:
        last = BATCHES_PROBED - 1
        last_used = used_by(last, afresh=False)
        return last_used not in used_sets or any(
            used_by(last, afresh=False) != last_used for _ in range(BATCHES_PROBED)
        )

    # With no buffer to reset, the passes so far were in a row: enough, where each takes seconds.
    is_heavy = count_elements(specimen.module) > HEAVY_ELEMENTS
    is_steady = is_heavy and len(used_sets) == 1 and not changed_a_buffer()
    alternating = not is_steady and alternates()
    return {
        "unused": alternating or used_sets != {frozenset(specimen.trainable)},
        "routed": len(used_sets) > 1,
        "alternating": alternating,
        "reused": reused,
        "uniform": uniform,
        "running_stats": changed_a_buffer(),
    }


def _activations(specimen: Specimen) -> Traits:
    sizes: dict[int, int] = {}

    def count(saved: Tensor) -> Tensor:
        if saved.layout == torch.strided:
            sizes[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved.detach()  # an output that held itself would never be freed

    try:
        with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
            loss = specimen.loss()
    except RuntimeError as error:  # torch.func refuses the hooks
        stop_if_out_of_memory(error, "running the model without any engine")
        return {}
    weights = {tensor.untyped_storage().data_ptr() for tensor in specimen.module.parameters()}
    return {
        "activation_bytes": sum(size for place, size in sizes.items() if place not in weights),
        "fused_scores": _fused_scores(loss, kept=set(sizes)),
    }


def _fused_scores(loss: Tensor, kept: set[int]) -> int:
    """How many attention scores would be held at once, if fused attention were unfused.

    `kept` has the addresses of what the pass saved: a layer that recomputes keeps no scores.
    """
    total = largest = 0
    for node in _graph_of(loss):
        if node.name().startswith("ScaledDotProduct"):
            query, key = node._saved_query, node._saved_key
            scores = query.shape[:-1].numel() * key.shape[-2]
            largest = max(largest, scores)
            if query.untyped_storage().data_ptr() in kept:
                total += scores
    # The layer at work also holds the gradients before and after its softmax.
    return total + 2 * largest


def _moves(gradients: dict[str, Tensor]) -> bool:
    return any(gradient.any() for gradient in gradients.values())


def _runs_in_float64(model: Model, device: torch.device) -> bool:
    module = model.build(0)
    try:
        specimen = Specimen(model, module, device, torch.float64)
        gradients = specimen.gradients_of(specimen.loss())
    except Exception as error:  # a cast to fp32 in its code, an assertion, or a missing kernel
        stop_if_out_of_memory(error, "running the model in float64, which the true gradient needs")
        return False
    # A mask made of float64's smallest number is -inf after such a cast.
    return all(bool(gradient.isfinite().all()) for gradient in gradients.values())


def _recomputing(model: Model, device: torch.device, plain: _Start) -> Traits:
    if not model.can_recompute:
        return {"can_recompute": False}
    try:
        specimen = Specimen(model, model.build(0, recompute=True), device)
        loss = specimen.loss()
        reentrant = _has_reentrant_segment(loss)
        specimen.gradients_of(loss)
    except Exception as error:  # which concerns only the cases that ask for it
        stop_if_out_of_memory(error, "running the model with checkpoint=True")
        return {"can_recompute": False}
    module = specimen.module
    same_names = dict(module.named_parameters()).keys() == plain.names
    same_buffers = side_effects.same_tensors(list(module.buffers()), plain.first.buffers)
    shows = not (same_names and same_buffers)
    return {"can_recompute": True, "reentrant": reentrant, "recomputing_shows": shows}


def _has_reentrant_segment(loss: Tensor) -> bool:
    return any(node.name() == "CheckpointFunctionBackward" for node in _graph_of(loss))


def _graph_of(loss: Tensor) -> list[Any]:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:  # which grows on the way
        further = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= further
        nodes += further
    return nodes
