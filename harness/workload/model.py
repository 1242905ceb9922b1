"""A registered model, in the shape that the checks use."""

import contextlib
import copy
import inspect
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from components_to_test.registry import ComponentsFunction
from harness.case import UsageError
from harness.workload import dropout
from harness.workload.objective import LABEL_KEYS, Batch, Objective, cast_floats
from harness.workload.plain import require_plain, uncompiled
from harness.workload.user_files import MODULE_PREFIX

FEWEST_BATCHES_READ = 64


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Users' code draws from the global generators, and must draw the same on every rank."""
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            numpy.random.set_state(numpy_state)


def is_ours(function: ComponentsFunction) -> bool:
    module = function.__module__
    return module.startswith("components_to_test.") and MODULE_PREFIX not in module


class Model:
    def __init__(self, function: ComponentsFunction) -> None:
        self.function = function
        with _seeded(0):
            components = function()
        if not isinstance(components, tuple | list) or len(components) != 5:
            raise UsageError(
                "a model's function must return (model_builder, train_dataloader, "
                "test_dataloader, optimizer_class, criterion)"
            )
        self._builder, _, _, self.optimizer_factory, self._criterion = components
        if isinstance(self._builder, nn.Module):
            raise UsageError("return a builder of the model, such as its class, not the model")
        if isinstance(self._criterion, type):
            raise UsageError(f"return a criterion, not its class: {self._criterion.__name__}()")
        self._read: list[Batch] = []
        self._asked_for = 0
        self._forward: inspect.Signature | None = None
        self.had_dropout = False
        self.was_cast = False
        self.compiled = "off"
        self._keeps_dtypes: bool | None = None

    @property
    def is_built_in(self) -> bool:
        return is_ours(self.function)

    @property
    def has_own_loss(self) -> bool:
        return self._criterion is None

    @property
    def can_recompute(self) -> bool:
        try:
            inspect.signature(self._builder).bind(checkpoint=True)
        except TypeError:
            return False
        return True

    def build(
        self, seed: int, recompute: bool = False, keep_dropout: bool = False, lazily: bool = False
    ) -> nn.Module:
        """A new module in training mode and without dropout, decided by the seed alone.

        `lazily` says that an engine makes its parameters, which are then left as they are.
        """
        with _seeded(seed):
            module = self._builder(checkpoint=recompute) if self.can_recompute else self._builder()
            if not isinstance(module, nn.Module):
                raise UsageError(
                    f"the model's builder must return an nn.Module, not {type(module)}"
                )
            if not self.is_built_in:
                module, self.compiled = uncompiled(module)
            self._forward = self._forward or inspect.signature(module.forward)
            if not self.is_built_in and not lazily:
                self._complete(module)
        self.had_dropout |= dropout.zero_rates(module, keep_plain=keep_dropout)
        return module.train()

    def _complete(self, module: nn.Module) -> None:
        require_plain(module)
        if any(map(nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
            self._pass(module.eval())
        coarse = [
            p for p in module.parameters() if p.is_floating_point() and p.dtype != torch.float32
        ]
        if coarse and self._keeps_dtypes is None:
            is_frozen_base = all(p.dtype.itemsize == 2 and not p.requires_grad for p in coarse)
            self._keeps_dtypes = is_frozen_base and self._runs(copy.deepcopy(module))
        if coarse and not self._keeps_dtypes:
            self.was_cast = True
            module.float()

    def _pass(self, module: nn.Module) -> None:
        device = next(module.parameters()).device
        with torch.no_grad():
            self.objective(device)(module, self.batches_on(device, [0])[0])

    def _runs(self, module: nn.Module) -> bool:
        try:
            with _seeded(0):  # or the first build would draw more than later ones
                self._pass(module)
        except RuntimeError:  # it counts on autocast
            return False
        return True

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Inside, the dropout that its code calls at a rate of its own is off too."""
        if self.is_built_in:  # whose rates its layers hold
            yield
            return
        with dropout.calls_without_effect() as rates:
            yield
        self.had_dropout |= bool(rates)

    def objective(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Objective:
        criterion = self._criterion
        if isinstance(criterion, nn.Module):  # it may hold class weights
            criterion = copy.deepcopy(criterion).to(device, dtype)
        if self._forward is None:
            self.build(0)
        return Objective(criterion, dtype, self._forward)

    def batches(self, positions: Iterable[int]) -> list[Batch]:
        """The training batches at these positions.

        Past the loader's end they are drawn at random: going round it in order could give
        every rank the same ones, and an engine that never reduces would pass.
        """
        positions = list(positions)
        if max(positions) >= self._asked_for:
            self._read_from_the_start(max(2 * max(positions), FEWEST_BATCHES_READ))
        count = len(self._read)
        return [
            self._read[p if p < count else random.Random(p).randrange(count)] for p in positions
        ]

    def batches_on(self, device: torch.device, positions: Iterable[int]) -> list[Batch]:
        """Copies, because a model may write into its input."""
        return tree_map_only(Tensor, lambda t: t.to(device, copy=True), self.batches(positions))

    def _read_from_the_start(self, count: int) -> None:
        """A loader left half read would keep its workers, and depend on the cases before."""
        with _seeded(0):
            batches = list(map(_as_batch, itertools.islice(self.function()[1], count)))
        if all(_same_tensors(batch, batches[0]) for batch in batches[1:]):
            raise UsageError(
                "the model's training loader must give at least two batches that differ, "
                "or all ranks would compute the same gradient and reducing it would go unchecked"
            )
        self._read, self._asked_for = batches, count


def _same_tensors(ours: Batch, theirs: Batch) -> bool:
    if not any(map(torch.is_tensor, tree_leaves(ours.data))):  # an object hides them
        return ours.data is theirs.data
    ones, others = ([t for t in tree_leaves(b) if torch.is_tensor(t)] for b in (ours, theirs))
    return len(ones) == len(others) and all(map(torch.equal, ones, others))


def _as_batch(item: Any) -> Batch:
    data: Any
    if isinstance(item, Mapping):
        data = dict(item)
        label = next((data[key] for key in LABEL_KEYS if key in data), data)
    elif isinstance(item, tuple | list) and len(item) >= 2:
        *inputs, label = item
        data = inputs[0] if len(inputs) == 1 else tuple(inputs)
    else:
        raise UsageError("the model's training loader must yield (data, label) pairs, or dicts")
    if isinstance(data, Mapping):  # a tokenizer's own class would hide its tensors
        data = dict(data)
    return Batch(cast_floats(data, torch.float32), label)
