"""A registered model, in the shape that the checks use."""

import functools
import inspect
import itertools
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn

from components_to_test.registry import ComponentsFunction, non_distributed_component_funcs
from harness.case import UsageError, require_known
from harness.workload.objective import Batch, Objective
from harness.workload.optimizer import TORCH_OPTIMIZERS
from harness.workload.user_files import load_user_file


class Model:
    def __init__(self, function: ComponentsFunction) -> None:
        self.function = function
        components = function()
        if not isinstance(components, tuple | list) or len(components) != 5:
            raise UsageError(
                f"{function.__name__} must return (model_builder, train_dataloader, "
                "test_dataloader, optimizer_class, criterion)"
            )
        self._builder, loader, _, self._optimizer_class, self._criterion = components
        self._unread = iter(loader)
        self._read: list[Batch] = []

    def build(self, seed: int, recompute: bool = False) -> nn.Module:
        """A new module in training mode, whose weights the seed alone decides."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self._builder(checkpoint=recompute).train()

    def objective(self, dtype: torch.dtype = torch.float32) -> Objective:
        return Objective(self._criterion, dtype)

    def batches(self, positions: Iterable[int]) -> list[Batch]:
        """The training batches at these positions. A short loader starts over."""
        positions = list(positions)
        missing = max(max(positions) + 1 - len(self._read), 0)
        self._read += itertools.starmap(Batch, itertools.islice(self._unread, missing))
        if not self._read:
            raise UsageError("the model's training loader gives no batch")
        return [self._read[position % len(self._read)] for position in positions]

    @property
    def optimizer(self) -> str:
        """The model's own optimizer if the judge can replay it, else AdamW."""
        kinds = {optimizer: kind for kind, optimizer in TORCH_OPTIMIZERS.items()}
        return kinds.get(self._optimizer_class, "adamw")


@functools.cache
def find_model(name: str) -> Model:
    """By its name in the registry, or as `file.py:function`."""
    file, colon, function_name = name.rpartition(":")
    if not colon or not file.endswith(".py"):
        require_known("model", name, non_distributed_component_funcs.names())
        return Model(non_distributed_component_funcs.get_callable(name))
    module = load_user_file(Path(file))
    functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
    require_known(f"function of {file}", function_name, functions)
    return Model(getattr(module, function_name))


def portable_name(name: str) -> str:
    """A name that finds the model in a process where no user's file has registered it."""
    function = find_model(name).function
    if ":" in name or function.__module__.startswith("components_to_test."):
        return name
    return f"{inspect.getfile(function)}:{function.__name__}"
