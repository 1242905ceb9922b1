"""The plain model under an engine's casts, and whether a user's model can take them."""

import functools

import torch
from torch import nn

from harness.engines.recipe import Recipe
from harness.judge.verdict import CannotJudge
from harness.workload.model import Model
from harness.workload.objective import Batch, cast_floats
from harness.workload.out_of_memory import stop_if_out_of_memory
from harness.workload.user_files import described


def cast_as_the_engine_does(module: nn.Module, recipe: Recipe) -> nn.Module:
    for name, parameter in module.named_parameters():
        parameter.data = parameter.data.to(recipe.weights_of(name))
    for name, buffer in module.named_buffers():
        buffer.data = cast_floats(buffer.data, recipe.buffers_of(name))
    return module


def cast_inputs(batch: Batch, recipe: Recipe, label_too: bool) -> Batch:
    data, label = batch
    dtype = recipe.weights
    return Batch(cast_floats(data, dtype), cast_floats(label, dtype) if label_too else label)


@functools.cache
def takes_label_as_input(model: Model, device: torch.device, recipe: Recipe, engine: str) -> bool:
    """A model without a criterion may compute with its batch's last part as with the others.

    Raises `CannotJudge` if the casts break the model either way.
    """
    if model.is_built_in or recipe.compute == torch.float32:
        return False
    module = cast_as_the_engine_does(model.build(0).to(device), recipe)
    objective, problems = model.objective(device), []
    for label_too in (False, True):
        batch = cast_inputs(model.batches_on(device, [0])[0], recipe, label_too)
        try:
            with torch.autocast(device.type, recipe.compute, recipe.autocast):
                loss = objective(module, batch)
            loss.backward()
        except Exception as error:
            stop_if_out_of_memory(error, f"running the model in {recipe.compute}")
            problems.append(described(error))
        else:
            for name, parameter in module.named_parameters():
                if parameter.dtype != recipe.weights_of(name):
                    raise CannotJudge(f"the model undoes {engine}'s cast of {name}: train in fp32")
            return label_too
    raise broken_by_casts(engine, recipe, problems[0])


def broken_by_casts(engine: str, recipe: Recipe, problem: str) -> CannotJudge:
    weights, buffers, compute = (
        str(dtype).removeprefix("torch.")
        for dtype in (recipe.weights, recipe.buffers, recipe.compute)
    )
    casts = f"its weights and inputs in {weights} and its buffers in {buffers}"
    casts = f"autocast to {compute}" if recipe.autocast else casts
    return CannotJudge(f"{engine}'s casts break the model: with {casts}, it raises {problem}")
