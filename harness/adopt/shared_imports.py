"""Finds the modules that a suite's ranks can import once, before they are forked.

Under torchrun each process imports everything by itself, with its own `RANK` set. Most of that is
the same on all of them. So pytest's own process, which collects the suite first, notes who imports
whom, and which imports read one of torchrun's variables. A module is *per rank* if it has read one,
if pytest must import it itself, or if it imports or lies within a module that is per rank. Whatever
else the modules that are per rank import is shared.
"""

import builtins
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import pytest


class ImportWatch:
    def __init__(self, variables: Collection[str]) -> None:
        #: Each importer and what it imported, as an ordered set.
        self._imports: dict[tuple[str, str], None] = {}
        self._readers: set[str] = set()
        self._patches = pytest.MonkeyPatch()
        import_module, look_up = builtins.__import__, type(os.environ).__getitem__

        def noting_import(
            name: str,
            globals: Any = None,
            locals: Any = None,
            fromlist: Sequence[str] | None = (),
            level: int = 0,
        ) -> Any:
            __tracebackhide__ = True
            module = import_module(name, globals, locals, fromlist or (), level)
            if globals and "__name__" in globals:
                imported = getattr(module, "__name__", name) if level else name
                submodules = [f"{imported}.{attribute}" for attribute in fromlist or ()]
                for found in filter(sys.modules.__contains__, [imported, *submodules]):
                    self._imports[globals["__name__"], found] = None
            return module

        def noting_look_up(environment: Any, name: str) -> str:
            # A copy of the whole environment is meant for a subprocess.
            if name in variables and sys._getframe(1).f_code.co_name not in ("copy", "__iter__"):
                self.note_dependence_on_rank()
            return look_up(environment, name)

        self._patches.setattr(builtins, "__import__", noting_import)
        self._patches.setattr(type(os.environ), "__getitem__", noting_look_up)

    def note_dependence_on_rank(self) -> None:
        """Of all the modules that are being imported now."""
        frame: Any = sys._getframe()
        while frame:
            name = frame.f_globals.get("__name__", "")
            if frame.f_code.co_name == "<module>" and name != "__main__":  # which is pytest
                self._readers.add(name)
            frame = frame.f_back

    def stop(self) -> None:
        self._patches.undo()

    def shared(self, of_pytest: Iterable[str]) -> tuple[str, ...]:
        """In the order of their imports. `of_pytest` are the test files and conftests."""
        dependents = defaultdict(set)
        for importer, imported in self._imports:
            dependents[imported].add(importer)
        for name in list(sys.modules):
            dependents[name.rpartition(".")[0]].add(name)

        per_rank: set[str] = set()
        pending = [*of_pytest, *self._readers]
        while pending:
            name = pending.pop()
            if name and name not in per_rank:
                per_rank.add(name)
                pending += dependents[name]

        names = [name for importer, name in self._imports if importer in per_rank]
        return tuple(name for name in dict.fromkeys(names) if name not in per_rank)
