"""Python imports this by its name. It then runs the `sitecustomize` that it stands in front of."""

import importlib.machinery
import importlib.util
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
if importlib.util.find_spec("harness") is None:  # a plain checkout
    sys.path.append(os.path.abspath(os.path.join(_here, "..", "..")))

if "SHARDCHECK_SANDBOX" in os.environ:
    with open("/proc/self/status", "rb") as _status:
        if b"TracerPid:\t0\n" in _status.read():  # a daemon has started this Python
            importlib.import_module("harness.sandbox.joining").join_or_exit()
    _libraries = importlib.import_module("harness.sandbox.libraries")
    _libraries.skip_the_tracer(os.environ["SHARDCHECK_SANDBOX"])

# By its path: the package around it would slow the start of every Python.
_spec = importlib.util.spec_from_file_location("imports", os.path.join(_here, "imports.py"))
assert _spec is not None
assert _spec.loader is not None
_imports = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_imports)
_imports.switch_on()

if (_next := importlib.machinery.PathFinder.find_spec(__name__)) and _next.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(_next)
    _next.loader.exec_module(sys.modules[__name__])

if _imports.WARM in os.environ:
    importlib.import_module("harness.scripts.paused").pause()

if _imports.WATCHED in os.environ and {"SHARDCHECK_INSTEAD", "SHARDCHECK_CONFIG"} & set(os.environ):
    importlib.import_module("harness.startup.helps").before_the_script(os.environ[_imports.WATCHED])
