"""Adds to torch and other libraries as soon as they are imported, in the processes that do so.

Every Python of a command loads this file, also a tool's own that lacks shardcheck's dependencies.
So it uses only the standard library, and little of that.
"""

import gc
import importlib
import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

EMULATED = "SHARDCHECK_EMULATED_GPUS"
WATCHED = "SHARDCHECK_RECORDING"  # the folder that a script's steps are recorded in
WARM = "SHARDCHECK_WARM"  # the folder of a baseline whose Python pauses, to be forked for each run
START = "SHARDCHECK_START"  # the recording's file that says how this Python was started
CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml")
# With this before its name, a variable overrules what the user's line sets. An empty one unsets it.
ENFORCED = "SHARDCHECK_ENFORCED_"


def switch_on() -> None:
    """What the environment asks for. Once torch has it, it keeps it."""
    if os.environ.get(EMULATED):
        import_after("torch", "harness.emulated.device")
        import_after("pynvml", "harness.emulated.nvml", "install")
        import_after("kernels", "harness.emulated.hub_kernels", "fetch_nothing")
    if os.environ.get(WATCHED):
        _note_the_start()
        _enforce_variables()
        watching = "harness.scripts.watching"
        import_after("torch", f"{watching}.start")
        import_after("huggingface_hub.hf_api", f"{watching}.hub", "skip_writes")
        import_after("huggingface_hub.repocard", f"{watching}.hub", "allow_cards_without_a_repo")
        import_after("fsspec.spec", f"{watching}.remote_stores", "guard_fsspec")
        import_after("botocore.endpoint", f"{watching}.remote_stores", "guard_botocore")
        sys.meta_path.insert(0, _WithoutCollections("torch"))


def _note_the_start() -> None:
    """A baseline is derived from this. The workers of `multiprocessing` keep their parent's."""
    if "--multiprocessing-fork" in sys.argv or not hasattr(sys, "orig_argv"):
        return
    os.environ[START] = f"start-{os.urandom(8).hex()}"
    partial = os.path.join(os.environ[WATCHED], f"partial-{os.environ[START]}")
    try:
        configs = []  # a shell script may have written them, in its sandbox
        if any(word.endswith(CONFIG_SUFFIXES) for word in sys.argv):
            configs = list(importlib.import_module("harness.startup.helps").configs().values())
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            start = sys.executable, sys.orig_argv, os.getcwd(), dict(os.environ), configs
            file.write(ascii(start))
        os.replace(partial, os.path.join(os.environ[WATCHED], os.environ[START]))
    except OSError:  # the folder is gone or full, which the supervisor reports
        pass


def _enforce_variables() -> None:
    for name, value in list(os.environ.items()):
        if not name.startswith(ENFORCED):
            continue
        if value:
            os.environ[name[len(ENFORCED) :]] = value
        else:
            os.environ.pop(name[len(ENFORCED) :], None)


def import_after(awaited: str, follower: str, function: str = "") -> None:
    """If a function of the follower is named, it is then called with the awaited module."""
    if awaited in sys.modules:
        _follow(sys.modules[awaited], follower, function)
    else:
        sys.meta_path.insert(0, _Followed(awaited, follower, function))


def _follow(awaited: object, follower: str, function: str) -> None:
    module = importlib.import_module(follower)
    if function:
        getattr(module, function)(awaited)


class _ImportHook:
    """A finder that leaves the finding to the others, and has `execute` run the module's code."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._is_searching = False

    def execute(self, run_its_code: "Callable[[Any], None]", module: object) -> None:
        raise NotImplementedError

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
        if name != self._module or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            run_its_code = spec.loader.exec_module
            vars(spec.loader)["exec_module"] = lambda module: self.execute(run_its_code, module)
        return spec


class _Followed(_ImportHook):
    def __init__(self, awaited: str, follower: str, function: str) -> None:
        super().__init__(awaited)
        self._follower = follower
        self._function = function

    def execute(self, run_its_code: "Callable[[Any], None]", module: object) -> None:
        run_its_code(module)
        _follow(module, self._follower, self._function)


class _WithoutCollections(_ImportHook):
    """The garbage collector would go through torch's objects again and again, and free none.

    That is a fifth of a small script's time. No tensor is older than torch, so none is kept alive.
    """

    def execute(self, run_its_code: "Callable[[Any], None]", module: object) -> None:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            run_its_code(module)
        finally:
            gc.freeze()
            if was_enabled:
                gc.enable()
