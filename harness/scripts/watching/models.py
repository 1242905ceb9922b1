"""Finds the whole models that a script's modules and parameters are part of."""

import functools
import gc
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from harness.engines.layout_protocol import CHUNK, Chunks
from harness.engines.layouts import CHUNK_FINDERS, modules_in
from harness.events.records import NO_MODULE

# The attributes under which DDP, FSDP, torch.compile, Lightning and the like keep what they wrap.
_WRAPPERS = {
    "module",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
    "_original_module",
}


@dataclass(eq=False)
class Model:
    root: nn.Module  # with all its wrappers
    prefix: str  # of its parameters' names: "" for the first, and then "model2." or "frozen1."

    @property
    def is_frozen(self) -> bool:
        return self.prefix.startswith("frozen")

    def is_all_in(self, module: nn.Module) -> bool:
        """Whether nothing but wrappers lies around the module. Each chunk counts as all."""
        roots = self.root.children() if isinstance(self.root, Chunks) else [self.root]
        return any(_only_wraps(root, module) for root in roots)

    def name_of(self, wrapped_name: str) -> str:
        return self.prefix + _without_wrappers(wrapped_name)


def _only_wraps(outer: nn.Module, module: nn.Module) -> bool:
    while outer is not module:
        wrapped = [child for name, child in outer._modules.items() if name in _WRAPPERS]
        if not wrapped or wrapped[0] is None:
            return False
        outer = wrapped[0]
    return True


@functools.cache
def _without_wrappers(name: str) -> str:
    *path, last = name.split(".")
    kept = [part for part in path if part not in _WRAPPERS and not part.startswith(CHUNK)]
    return ".".join([*kept, last])


class Models:
    """The first keeps its parameters' own names. Others are numbered as they are met."""

    def __init__(self) -> None:
        self.all: list[Model] = []
        self.searched_optimizers: set[int] = set()  # whose tensors' owners have been sought
        self._by_module: dict[int, tuple[nn.Module, Model]] = {}  # held, so that ids stay unique

    def of(self, module: nn.Module) -> Model | None:
        """None for a module without parameters that is part of no known model."""
        if id(module) in self._by_module:
            return self._by_module[id(module)][1]
        if next(nn.Module.parameters(module), None) is None:
            return None
        return self._add(_root_of(module, _live_modules()))

    def find_owners(self, tensors: Iterable[object]) -> None:
        """Of parameters whose modules were never seen to run, as inside a compiled function."""
        live = _live_modules()
        owners = {id(p): module for module in live for p in module._parameters.values()}
        for owner in (owners[key] for key in map(id, tensors) if key in owners):
            if id(owner) not in self._by_module:
                self._add(_root_of(owner, live))

    def add_without_a_module(self, tensors: list[Tensor]) -> None:
        holder = nn.Module()
        parameters: dict[str, Any] = holder._parameters
        parameters.update({f"tensor{number}": t for number, t in enumerate(tensors, start=1)})
        self.all.append(Model(holder, self._next_prefix(NO_MODULE)))

    def _next_prefix(self, kind: str) -> str:
        # The first model that trains has no prefix.
        number = 1 + sum((model.prefix or "model").startswith(kind) for model in self.all)
        return "" if (kind, number) == ("model", 1) else f"{kind}{number}."

    def _add(self, root: nn.Module) -> Model:
        inside = [self._by_module[id(m)][1] for m in modules_in(root) if id(m) in self._by_module]
        if inside:  # it has been wrapped, or has grown, since it was met
            model = inside[0]
            # The uncut model may still be there, around a pipeline's chunks.
            if isinstance(root, Chunks) or not isinstance(model.root, Chunks):
                model.root = root
            self.all = [other for other in self.all if other is model or other not in inside]
        else:
            trains = any(parameter.requires_grad for parameter in nn.Module.parameters(root))
            model = Model(root, self._next_prefix("model" if trains else "frozen"))
            self.all.append(model)
        self._by_module |= {id(module): (module, model) for module in modules_in(root)}
        return model


def _live_modules() -> list[nn.Module]:
    # By type, since `isinstance` would ask lazy objects for their class.
    modules = (thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module))
    return [module for module in modules if "_modules" in vars(module)]


def _root_of(module: nn.Module, live: list[nn.Module]) -> nn.Module:
    """The chunks of which this module is a part, or else the largest module that holds it."""
    for find_chunks in CHUNK_FINDERS:
        for chunks in find_chunks(live):
            if any(part is module for part in modules_in(chunks)):
                return chunks
    parents = defaultdict(list)
    for parent in live:
        for child in parent._modules.values():
            parents[id(child)].append(parent)
    above, unvisited = {id(module): module}, [module]
    while unvisited:
        new = [parent for parent in parents[id(unvisited.pop())] if id(parent) not in above]
        above |= {id(parent): parent for parent in new}
        unvisited += new
    return max(above.values(), key=lambda root: len(modules_in(root)))
