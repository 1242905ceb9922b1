"""A registered model, in the shape that the checks use."""

import functools
import itertools
from collections.abc import Iterable

import torch
from torch import nn

from components_to_test.registry import ComponentsFunction, non_distributed_component_funcs
from harness.case import UsageError, require_known
from harness.workload.objective import Batch, Objective
from harness.workload.optimizer import TORCH_OPTIMIZERS


class Model:
    def __init__(self, function: ComponentsFunction) -> None:
        self.function = function
        self._builder, loader, _, self._optimizer_class, self._criterion = function()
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
    require_known("model", name, non_distributed_component_funcs.names())
    return Model(non_distributed_component_funcs.get_callable(name))
