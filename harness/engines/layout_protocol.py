"""What a layout is, and what the function that recognises one is given.

A layout is the way in which a library has spread a live model over the ranks. It is recognised by
a function that takes a `LiveModel`, and returns a `Layout`, or None if the model is not that
library's. `layouts.py` lists those functions. They import no library, since a watched script may
not have it, and they wait for no other rank, since they are called inside a script's steps.
"""

import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from harness.engines.reader import ModelReader
from harness.topology import Groups

# Stands for the optimizer where only a model's weights are read.
NO_OPTIMIZER = SimpleNamespace(state={}, param_groups=[])
CHUNK = "_pipeline_chunk"


class Unreadable(Exception):
    """Says what a model or a script does that cannot be judged."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How one model is spread over the ranks, as this rank sees it."""

    engine: str  # as a result shows it, and empty for plain torch
    reader: ModelReader
    # What the ledger of known bugs calls it, such as {"engine": "deepspeed", "stage": 2}.
    settings: Mapping[str, Any] = field(default_factory=dict)
    # The dtypes that it computes or communicates in, and that no tensor shows between steps.
    dtypes: tuple[torch.dtype | None, ...] = ()
    groups: Groups = field(default_factory=Groups)
    # Ranks of its tensor or expert group of which only a run can tell if they share their samples.
    undecided: tuple[int, ...] = ()
    # The engine's own optimizer, if the engine's step goes around that of torch's optimizer.
    wrapper: Any = None
    # Every rank holds all the master weights whole, and should step them alike.
    is_replicated: bool = False
    # A step on this rank also changes weights that other ranks stepped.
    shares_updates: bool = False


class Chunks(nn.Module):
    """Stands for one model of which a rank holds the stages of a pipeline, as separate modules.

    Its children are those modules, with their wrappers and in the order of their layers. It is
    never called. In what `compare` reports, a child's key is left out if it begins with `CHUNK`.
    """

    def __init__(
        self,
        chunks: Sequence[nn.Module],
        pipeline: tuple[int, ...] = (),
        prefixes: Mapping[int, str] | None = None,
    ) -> None:
        """`pipeline` lists the stages' ranks, for a library whose modules do not show them.

        `prefixes` has, by a chunk's index, a word that is to stand before its parameters' names.
        """
        super().__init__()
        self.pipeline = pipeline
        for index, chunk in enumerate(chunks):
            self.add_module((prefixes or {}).get(index, f"{CHUNK}{index}"), chunk)


@dataclass(frozen=True, kw_only=True)
class LiveModel:
    """The arguments of `layout_of`, which describes them, and ways to search the model."""

    root: nn.Module
    optimizer: Any
    scaler: torch.amp.GradScaler | None
    plain: nn.Module | None
    pipeline: tuple[int, ...]
    pieces: Mapping[Any, Sequence[Any]] | None

    @property
    def named(self) -> nn.Module:
        """The module under whose names a reader is to report the parameters."""
        return self.root if self.plain is None else self.plain

    @functools.cached_property
    def modules(self) -> list[nn.Module]:
        return modules_in(self.root)

    @functools.cached_property
    def _classes(self) -> set[type]:
        return set(map(type, self.modules))

    @functools.cached_property
    def parameters(self) -> list[Any]:
        held = (p for module in self.modules for p in module._parameters.values())
        return [parameter for parameter in held if parameter is not None]

    def instances_of(self, module: str, name: str) -> list[Any]:
        """Returns the modules that are instances of a library's class, the outermost first."""
        base = _loaded_class(module, name)
        if base is None or not any(issubclass(kind, base) for kind in self._classes):
            return []
        return [found for found in self.modules if issubclass(type(found), base)]


def is_instance(thing: object, module: str, name: str) -> bool:
    """Tests for a library's class without importing the library, which may not be in use."""
    base = _loaded_class(module, name)
    # The real type, because `isinstance` would ask a lazy object for its `__class__`.
    return base is not None and issubclass(type(thing), base)


def _loaded_class(module: str, name: str) -> type | None:
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) else None


def modules_in(root: nn.Module) -> list[nn.Module]:
    """Like `root.modules()`, which some wrappers override to leave themselves out."""
    found = {id(root): root}
    unvisited = [root]
    while unvisited:
        for child in unvisited.pop()._modules.values():
            if child is not None and id(child) not in found:
                found[id(child)] = child
                unvisited.append(child)
    return list(found.values())


def name_with(wrapper: str, groups: Groups) -> str:
    """Such as "FSDP2 with tensor and pipeline parallelism"."""
    if not groups.axes:
        return wrapper
    *others, last = groups.axes
    axes = f"{', '.join(others)} and {last}" if others else last
    return f"{wrapper} with {axes} parallelism" if wrapper else f"{axes} parallelism"


def ranks_in(group: dist.ProcessGroup | None) -> tuple[int, ...]:
    """Returns a process group as `Groups` wants it: empty if it splits nothing."""
    if group is None or group.size() == 1:
        return ()
    return tuple(dist.get_process_group_ranks(group))
