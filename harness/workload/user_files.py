"""Imports a user's file of models."""

import importlib.util
import inspect
import site
import sys
import sysconfig
import traceback
import zlib
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from types import ModuleType

from components_to_test.registry import Components, non_distributed_component_funcs
from harness.case import UsageError, require_known

MODULE_PREFIX = "shardcheck_models_"
_HARNESS = f"{Path(__file__).parents[1]}/"


class BrokenFile(UsageError):
    """A user's file that fails as it is imported or read."""


@dataclass(frozen=True)
class FunctionInFile:
    """Called, it is that function. Only then is the file run, since it may ask for a GPU."""

    path: Path
    name: str

    @classmethod
    def find(cls, path: Path, name: str) -> "FunctionInFile":
        path = path.expanduser().resolve()
        if not path.is_file():
            raise UsageError(f"there is no Python file {path}")
        _let_it_import(path)  # ranks take their `sys.path` from this process, at every call
        return cls(path, name)

    def __call__(self) -> Components:
        names = vars(load_user_file(self.path))
        functions = [name for name, value in names.items() if inspect.isfunction(value)]
        require_known(f"function of {self.path.name}", self.name, functions)
        return names[self.name]()


def register_models(path: Path) -> None:
    """A file that registers nothing is an error: the run would pass without the user's models."""
    known = non_distributed_component_funcs.names()
    loaded = _module_name(path) in sys.modules
    load_user_file(path)
    if not loaded and non_distributed_component_funcs.names() == known:
        raise UsageError(
            f"{path} registers no model; decorate each function with "
            "@non_distributed_component_funcs.register(name=...)"
        )


def _module_name(path: Path) -> str:
    # Not the file's own name, which may be that of an installed module.
    own = f"{MODULE_PREFIX}{zlib.crc32(bytes(path.resolve())):08x}"
    return ".".join([*(package.name for package in _packages(path)[::-1]), own])


def _packages(path: Path) -> list[Path]:
    """Those that hold the file, the innermost first."""
    return list(takewhile(_is_package, path.resolve().parents))


def _is_package(folder: Path) -> bool:
    return folder.name.isidentifier() and (folder / "__init__.py").exists()


def _make_importable(folder: Path) -> None:
    """Before what is installed, and after PYTHONPATH, where a bisection puts its version."""
    installed = {*site.getsitepackages(), site.getusersitepackages()}
    places = [place for place, entry in enumerate(sys.path) if entry in installed]
    if str(folder) not in sys.path:
        sys.path.insert(min(places, default=len(sys.path)), str(folder))


def _let_it_import(path: Path) -> None:
    """Its neighbours, the package that it lies in, and those in the current folder."""
    packages = _packages(path)
    _make_importable(packages[-1].parent if packages else path.parent)
    for folder in map(str, (path.parent, Path.cwd())):
        if folder not in sys.path:
            sys.path.append(folder)  # last, as its modules were not named to stand alone


def load_user_file(path: Path) -> ModuleType:
    """Runs the file once."""
    path = path.expanduser().resolve()
    name = _module_name(path)
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"there is no Python file {path}")
    _let_it_import(path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        hint = ""
        if isinstance(error, SystemExit):
            hint = '; put its script under if __name__ == "__main__"'
        raise BrokenFile(f"{path} raised {described(error)}{hint}") from error
    return module


def described(error: BaseException) -> str:
    """With the last place on its way that is in the user's own code, if any is."""
    not_theirs = ("<", sysconfig.get_path("stdlib"), *site.getsitepackages(), _HARNESS)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(not_theirs)]
    place = (theirs or frames)[-1]
    return f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
