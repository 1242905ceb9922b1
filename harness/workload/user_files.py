"""Imports a user's file of models."""

import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType

from harness.case import UsageError


def load_user_file(path: Path) -> ModuleType:
    """Runs the file once. It can import its neighbours, as it could if run as a script."""
    path = path.expanduser().resolve()
    # Not the file's own name, which may be that of an installed module.
    name = f"shardcheck_models_{zlib.crc32(bytes(path)):08x}"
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
