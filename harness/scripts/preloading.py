"""Imports the installed libraries that a script is going to import, without running the script.

It reads the script's top-level statements in order, and those of the script's own modules as they
are imported. An import of a library is carried out. So is a statement that only works out a path,
or sets `os.environ` or `sys.path`, since it decides what later imports do; that is undone at the
end, and the script does it again. Every other statement is skipped.

What is imported after a skipped statement comes earlier than it would have, and so do
`torch._dynamo` and lazy attributes such as `transformers.Trainer`, which scripts import as they
run. That could matter in two ways. The script may patch a library or move its folders: then
nothing more is imported. Or it may set a variable that such an import has read already: these
variables are noted, so that a fork can give up when it sets one.

Scripts that do such things in ways that are not recognised are why a wrong gradient is reported
only after a real start of the baseline.
"""

import ast
import contextlib
import importlib
import importlib.util
import os
import random
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# What a statement may use and call, if it is to be carried out.
_SET_UP_MODULES = ("os", "os.path", "sys", "pathlib")
_SET_UP_CALLS = {
    "Path", "absolute", "abspath", "append", "dirname", "expanduser", "get", "getcwd", "getenv",
    "insert", "join", "normpath", "realpath", "resolve", "setdefault", "str", "update",
}  # fmt: skip
# Compiled code reads these as torch or NumPy is loaded, where Python does not see it.
_NATIVE_VARIABLES = (
    "OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "NPY_",
    "ATEN_", "TORCH_", "PYTORCH_",
)  # fmt: skip


class _CannotGoOn(Exception):
    """A further import might come out otherwise than in the script."""


class Preloader:
    def __init__(self) -> None:
        self._followed: set[str] = set()  # the script's own modules
        self._attributes: list[tuple[ModuleType, str]] = []  # of libraries, that the script names
        self._has_skipped = False  # a statement that does something
        self._may_patch = False
        self._seeding_functions: set[str] = set()  # and classes, of the user's
        self._may_have_seeded = False
        self.drew_too_early = False  # an import drew a number that a seed would have come before
        self._read_early: dict[str, str | None] = {}  # variables, with the values that they had
        self._torch_came_early = False
        self._replaced: dict[str, str | None] = {}  # what the script's statements overwrote
        self._added_to_path: list[str] = []

    def preload(self, script: str | None, module: str | None) -> None:
        """For `python script`, or for `python -m module`."""
        with contextlib.suppress(_CannotGoOn, ImportError):
            if script:
                self._follow(script, "__main__", package="")
            elif module:
                self._follow_main_module(module)
            self._has_skipped = True
            with self._importing():
                if "torch" in sys.modules:
                    importlib.import_module("torch._dynamo")  # as each optimizer does
                for library, name in self._attributes:
                    with contextlib.suppress(Exception):  # the script may never get to it
                        getattr(library, name)
        for entry in self._added_to_path:
            sys.path.remove(entry)
        for name, value in self._replaced.items():
            set_variable(name, value)

    def has_missed(self, variable: str, value: str | None) -> bool:
        """Whether a library that came early would have seen this value, and saw another."""
        if variable in self._read_early:
            return value != self._read_early[variable]
        is_native = variable.startswith(_NATIVE_VARIABLES) and variable not in self._replaced
        return self._torch_came_early and is_native

    def _follow_main_module(self, name: str) -> None:
        """It is never imported, even if it is installed."""
        spec = _find(name)
        if spec.submodule_search_locations is not None:
            name = f"{name}.__main__"
            spec = _find(name)
        package = name.rpartition(".")[0]
        if package and _is_library(package):
            with self._importing():
                importlib.import_module(package)
        elif package:
            self._follow_module(package)
        self._follow(str(spec.origin), "__main__", package)

    def _follow_module(self, name: str) -> None:
        if name in self._followed:
            return
        parent = name.rpartition(".")[0]
        if parent:
            self._follow_module(parent)
        spec = _find(name)
        self._followed.add(name)
        if spec.origin:  # a folder without an __init__.py has none
            is_package = spec.submodule_search_locations is not None
            self._follow(spec.origin, name, package=name if is_package else parent)

    def _follow(self, file: str, name: str, package: str) -> None:
        if not os.path.isfile(file) or file.endswith((".so", ".pyc", ".zip")):
            raise _CannotGoOn
        with open(file, "rb") as opened:
            source = _Source(ast.parse(opened.read(), file), file, name, package)
        self._go_through(source.tree.body, source)
        for node in ast.walk(source.tree):
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                library = source.libraries.get(node.value.id)
                if isinstance(library, ModuleType):
                    self._attributes.append((library, node.attr))

    def _go_through(self, statements: Sequence[ast.stmt], source: "_Source") -> None:
        for statement in statements:
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    self._import(alias.name, ast.Import([alias]), source)
            elif isinstance(statement, ast.ImportFrom):
                name = "." * statement.level + (statement.module or "")
                self._import(importlib.util.resolve_name(name, source.package), statement, source)
            elif isinstance(statement, ast.Try) and _only_imports(statement.body):
                try:
                    self._go_through(statement.body, source)
                    rest: list[ast.AST] = [*statement.orelse, *statement.finalbody]
                except ImportError:
                    rest = [*statement.handlers, *statement.finalbody]
                for node in rest:
                    self._skip(node, source)
            elif isinstance(statement, ast.If) and _is_the_main_guard(statement):
                if source.name == "__main__":
                    self._go_through(statement.body, source)
            elif not self._set_up(statement, source):
                self._skip(statement, source)

    def _import(self, name: str, statement: ast.Import | ast.ImportFrom, source: "_Source") -> None:
        if _is_library(name):
            if isinstance(statement, ast.ImportFrom):
                statement = ast.ImportFrom(name, statement.names, level=0)
            imported: dict[str, Any] = {}
            with self._importing():
                _execute(statement, imported)
            del imported["__builtins__"]
            source.libraries |= imported
            if name in _SET_UP_MODULES:
                source.set_up_names |= imported
            return
        self._follow_module(name)
        if isinstance(statement, ast.ImportFrom):
            for alias in statement.names:
                with contextlib.suppress(ModuleNotFoundError):  # it is no module, but a name in one
                    self._follow_module(f"{name}.{alias.name}")

    def _set_up(self, statement: ast.stmt, source: "_Source") -> bool:
        """Carries it out if it is such as `os.environ["A"] = "1"`. Returns whether it did."""
        if not _only_sets_up(statement):
            return False
        variables, path = dict(os.environ), list(sys.path)
        try:
            _execute(statement, source.set_up_names)
        except Exception:  # it needs something that only the script has
            return False
        finally:
            for name, value in os.environ.items():
                if variables.get(name) != value:
                    self._replaced.setdefault(name, variables.get(name))
            added = list(sys.path)
            for entry in path:
                added.remove(entry)
            self._added_to_path += added
        return True

    def _skip(self, statement: ast.AST, source: "_Source") -> None:
        nodes = list(ast.walk(statement))
        self._may_patch |= any(_patches(node, source) for node in nodes)
        calls = [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]
        if any(map(self._may_seed, calls)):
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                self._seeding_functions.add(statement.name)
            else:
                self._may_have_seeded = True
        if not isinstance(statement, ast.FunctionDef):
            self._has_skipped = True
        for node in nodes:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                source.set_up_names.pop(node.id, None)  # its value is no longer known

    def _may_seed(self, function: str) -> bool:
        if "seed" in function or "random" in function:
            return True
        return not self._seeding_functions.isdisjoint(function.split("."))

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        if not self._has_skipped:
            yield
            return
        if self._may_patch:
            raise _CannotGoOn
        environment: Any = type(os.environ)
        get, had_torch = environment.__getitem__, "torch" in sys.modules
        random_state = random.getstate()

        def get_and_note(variables: Any, name: Any) -> Any:
            value = None
            try:
                value = get(variables, name)
                return value
            finally:
                # A copy of the whole environment, as for a subprocess, reads nothing in particular.
                if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):
                    self._read_early.setdefault(name, value)

        environment.__getitem__ = get_and_note
        try:
            yield
        finally:
            environment.__getitem__ = get
            self._torch_came_early |= "torch" in sys.modules and not had_torch
            if self._may_have_seeded and random.getstate() != random_state:
                self.drew_too_early = True


class _Source:
    """A file of the user's, and what is known of its global names."""

    def __init__(self, tree: ast.Module, file: str, name: str, package: str) -> None:
        self.tree, self.name, self.package = tree, name, package
        self.libraries: dict[str, Any] = {}  # what it has imported from them
        self.set_up_names: dict[str, Any] = {"__builtins__": {"str": str}, "__file__": file}


def set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def is_installed(file: str) -> bool:
    """Whether it belongs to Python, to an installed library or to shardcheck."""
    ours = os.path.dirname(os.path.dirname(__file__))
    if file.startswith((f"{_STANDARD_LIBRARY}/", f"{ours}/")):
        return True
    return "/site-packages/" in file or "/dist-packages/" in file


def _is_library(module: str) -> bool:
    spec = _find(module.partition(".")[0])
    if spec.origin in ("built-in", "frozen"):
        return True
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return all(map(is_installed, places))


def _find(module: str) -> ModuleSpec:
    """Unlike importlib, it does not import the packages around it."""
    first, *others = module.split(".")
    spec = importlib.util.find_spec(first)
    for name in others:
        if spec:
            spec = PathFinder.find_spec(name, list(spec.submodule_search_locations or []))
    if spec is None:
        raise ModuleNotFoundError(module)
    return spec


def _execute(statement: ast.stmt, names: dict[str, Any]) -> None:
    module = ast.fix_missing_locations(ast.Module([statement], type_ignores=[]))
    exec(compile(module, "<preloading>", "exec"), names)


def _only_imports(statements: Sequence[ast.stmt]) -> bool:
    """A flag such as `has_wandb = True` may be among them."""
    return all(isinstance(s, ast.Import | ast.ImportFrom | ast.Assign) for s in statements)


def _is_the_main_guard(statement: ast.If) -> bool:
    return ast.unparse(statement.test) == "__name__ == '__main__'" and not statement.orelse


def _only_sets_up(statement: ast.stmt) -> bool:
    for node in ast.walk(statement):
        if isinstance(node, ast.stmt) and not isinstance(node, ast.Assign | ast.Expr | ast.If):
            return False
        if isinstance(node, ast.Call):
            function = ast.unparse(node.func)
            if function.rpartition(".")[2] not in _SET_UP_CALLS:
                return False
        if isinstance(node, ast.Attribute):
            is_of_sys = ast.unparse(node.value) == "sys"
            if not isinstance(node.ctx, ast.Load) or (is_of_sys and node.attr != "path"):
                return False
        is_an_item_set = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
        if is_an_item_set and not ast.unparse(node).startswith(("os.environ[", "environ[")):
            return False
    return True


def _patches(node: ast.AST, source: _Source) -> bool:
    """Whether it changes a library, or where libraries are found."""
    if isinstance(node, ast.Call):
        function = ast.unparse(node.func)
        if function == "setattr" and node.args:
            return ast.unparse(node.args[0]).partition(".")[0] in source.libraries
        return function.startswith(("sys.path.insert", "sys.modules.", "sys.meta_path."))
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        target = ast.unparse(node)
        root, *attributes = target.split(".")
        if target.startswith("os.environ[") or "backends" in attributes or "config" in attributes:
            return False  # a setting, such as `torch.backends.cudnn.benchmark`
        return root in source.libraries
    return False
