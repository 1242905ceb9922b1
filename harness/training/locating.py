"""Watches every module through one step, in the engine and in both references."""

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from harness.collectives.messages import from_all_ranks
from harness.emulated import races
from harness.judge import activations
from harness.judge.activations import Call
from harness.judge.slices import local
from harness.reference.expectation import Expectations
from harness.training.engine_run import EngineRun

# Of one pass. What comes after it is not compared, so that a large batch cannot fill the memory.
MOST_ELEMENTS = 2**27


class Flows:
    """What went into and out of each module's calls, in the order in which they ended."""

    def __init__(self) -> None:
        self.by_call: dict[Call, dict[str, Tensor]] = {}
        self._calls: Counter[str] = Counter()
        self._open: list[dict[str, Tensor]] = []
        self._elements = 0

    @contextlib.contextmanager
    def watching(self, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for path, module in modules.items():
                # Outside the engine's own hooks, which shard inputs and gather outputs.
                enter = module.register_forward_pre_hook(
                    self._enter, prepend=True, with_kwargs=True
                )
                hooks.enter_context(enter)
                hooks.enter_context(
                    module.register_forward_hook(functools.partial(self._leave, path))
                )
            yield

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if _recomputes():
            return None
        # A view of its own tells this call's gradient from that of the tensor's other readers.
        views: dict[int, Tensor] = {}

        def viewed(value: Any) -> Any:
            is_tracked = _is_an_activation(value) and torch.is_grad_enabled()
            return views.setdefault(id(value), value.view_as(value)) if is_tracked else value

        args, kwargs = tuple(map(viewed, args)), {key: viewed(v) for key, v in kwargs.items()}
        self._open.append({})
        self._keep(self._open[-1], "input", (args, kwargs))
        return args, kwargs

    def _leave(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        if not _recomputes():
            flow = self.by_call[path, self._calls[path]] = self._open.pop()
            self._calls[path] += 1
            self._keep(flow, "output", dict(output) if isinstance(output, Mapping) else output)

    def _keep(self, flow: dict[str, Tensor], side: str, tree: Any) -> None:
        """Masks and the like are left out: an engine may hand on another form of them."""
        floats = (t for t in tree_leaves(tree) if isinstance(t, Tensor) and t.is_floating_point())
        tensors = [tensor for tensor in floats if tensor.ndim]
        for number, tensor in enumerate([t for t in tensors if t.requires_grad] or tensors[:1]):
            self._store(flow, f"{side} {number}", tensor)
            if tensor.requires_grad and tensor.grad_fn:
                tensor.register_hook(
                    functools.partial(self._store, flow, f"{side} gradient {number}")
                )

    @races.unwatched()
    def _store(self, flow: dict[str, Tensor], key: str, tensor: Tensor | None) -> None:
        if tensor is not None and self._elements < MOST_ELEMENTS:
            self._elements += tensor.numel()
            values = local(tensor.detach())
            values = values.wait() if hasattr(values, "wait") else values
            wide = torch.promote_types(values.dtype, torch.float32)
            flow[key] = values.as_subclass(Tensor).to("cpu", wide, copy=True)


def _is_an_activation(value: Any) -> bool:
    """What a pipeline stage receives is a leaf, as a weight is."""
    return isinstance(value, Tensor) and value.requires_grad and not isinstance(value, nn.Parameter)


def _recomputes() -> bool:
    return torch._C._current_graph_task_id() != -1


class Locator:
    def __init__(self, run: EngineRun, expectations: Expectations) -> None:
        self._run, self._expectations = run, expectations
        self._engine, self._truth, self._baseline = Flows(), Flows(), Flows()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        truth, baseline = self._expectations.truth, self._expectations.baseline
        plain, held = dict(truth.module.named_modules()), self._run.engine.modules
        owners = [path for path, module in plain.items() if [*module.parameters(recurse=False)]]
        # A pipeline stage holds only a part of the outer modules.
        absent = [path for path in owners if path not in held]
        whole = {
            path: module
            for path, module in held.items()
            if not any(other.startswith(f"{path}." if path else "") for other in absent)
        }
        with (
            self._engine.watching(whole),
            self._truth.watching(plain),
            self._baseline.watching(dict(baseline.module.named_modules())),
        ):
            yield

    def first_module(self, scale: float, wrong_weights: Collection[str]) -> tuple[str, str] | None:
        """`scale` is what the step's loss was multiplied by. Every rank calls this."""
        run, count = self._run, self._run.context.case.accumulate
        eps, baseline = torch.finfo(run.recipe.coarsest).eps, self._baseline.by_call
        expected = {
            call: activations.expected_of(flow, baseline.get(call, {}), scale / count, eps)
            for call, flow in self._truth.by_call.items()
        }
        placement = run.engine.placement
        if placement.data_size < run.context.env.world_size:
            expected = from_all_ranks(expected)[self._expectations.truth.computing.stand_in]
        divisors = (count, 1, count * placement.data_size, placement.data_size)
        own = activations.best_scale(self._engine.by_call, expected, [scale / d for d in divisors])
        _, scale = max(filter(None, from_all_ranks(own)), default=(0, scale))
        found = list(activations.suspects(self._engine.by_call, expected, scale, wrong_weights))
        return activations.first_module([each for own in from_all_ranks(found) for each in own])
