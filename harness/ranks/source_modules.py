"""Loads on a rank the very files that the parent's functions came from.

A name is not enough: a script is ``__main__``, and pytest imports test files under names that
``sys.path`` may not lead to.
"""

import ast
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

#: A script's name on a rank, as in multiprocessing, so that its ``__main__`` guard stays shut.
MAIN_ON_RANKS = "__mp_main__"


class SourceModule(NamedTuple):
    name: str
    file: str
    package: str | None
    rewrite_asserts: bool


#: The modules that a forkserver imports, by name. The last may be a test's file.
Preload = tuple[str | SourceModule, ...]


def locate(name: str) -> SourceModule | None:
    """Where a module of this process came from, if from a Python file."""
    attributes = getattr(sys.modules.get(name), "__dict__", {})
    file = attributes.get("__file__")
    if not file or not (file.endswith(".py") or (name == "__main__" and Path(file).is_file())):
        return None
    rewritten = type(attributes.get("__loader__")).__name__ == "AssertionRewritingHook"
    return SourceModule(name, file, attributes.get("__package__"), rewritten)


def source_of(name: str) -> SourceModule | str:
    """How a `Preload` names this test module."""
    return locate(name) or name


def load(source: SourceModule) -> None:
    if _is_loaded(source):
        return
    if source.name == "__main__":
        sys.modules["__main__"] = _execute(source, MAIN_ON_RANKS)
        return
    _import_package(source.name.rpartition(".")[0])
    if _is_loaded(source):
        return
    if not source.rewrite_asserts and _is_found_by_name(source):
        importlib.import_module(source.name)
    else:
        _execute(source, source.name)


def _is_loaded(source: SourceModule) -> bool:
    module = sys.modules.get(source.name)
    if module is None:
        return False
    if getattr(module, "__file__", None) == source.file:
        return True
    # Test files in different folders can share a name. A library must never be loaded twice.
    return not source.rewrite_asserts and source.name != "__main__"


def _is_found_by_name(source: SourceModule) -> bool:
    try:
        spec = importlib.util.find_spec(source.name)
    except (ImportError, ValueError):
        return False
    return spec is not None and spec.origin == source.file


def _import_package(name: str) -> None:
    if not name or name in sys.modules:
        return
    _import_package(name.rpartition(".")[0])
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        # pytest's importlib mode makes up packages from folder names.
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = []


def _execute(source: SourceModule, name: str) -> ModuleType:
    text = Path(source.file).read_bytes()
    tree = ast.parse(text, source.file)
    if source.rewrite_asserts:
        from _pytest.assertion.rewrite import rewrite_asserts

        rewrite_asserts(tree, text, source.file)
    spec = importlib.util.spec_from_file_location(name, source.file)
    if spec is None or source.name == "__main__":
        module = ModuleType(name)
    else:
        module = importlib.util.module_from_spec(spec)
    module.__file__ = source.file
    module.__package__ = source.package
    sys.modules[name] = module
    exec(compile(tree, source.file, "exec", dont_inherit=True), module.__dict__)
    package, _, child = name.rpartition(".")
    if package:
        setattr(sys.modules[package], child, module)
    return module
