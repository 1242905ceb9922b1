"""Imports a user's file of models."""

import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType

from components_to_test.registry import non_distributed_component_funcs
from harness.case import UsageError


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
    return f"shardcheck_models_{zlib.crc32(bytes(path.resolve())):08x}"


def load_user_file(path: Path) -> ModuleType:
    """Runs the file once. It can import its neighbours, as it could if run as a script."""
    path = path.expanduser().resolve()
    name = _module_name(path)
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"there is no Python file {path}")
    sys.path.append(str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise UsageError(f"{path} raised {type(error).__name__}: {error}") from error
    return module
