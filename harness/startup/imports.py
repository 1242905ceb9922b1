"""Adds to torch as soon as it is imported, in the processes that import it."""

import importlib
import importlib.util
import os
import sys

EMULATED = "SHARDCHECK_EMULATED_GPUS"
WATCHED = "SHARDCHECK_RECORDING"  # the folder that a script's steps are recorded in


def switch_on() -> None:
    """What the environment asks for. Once torch has it, it keeps it."""
    if os.environ.get(EMULATED):
        import_after("torch", "harness.emulated.device")
    if os.environ.get(WATCHED):
        import_after("torch", "harness.scripts.watching.start")


def import_after(awaited: str, follower: str) -> None:
    if awaited in sys.modules:
        importlib.import_module(follower)
    else:
        sys.meta_path.insert(0, _Watcher(awaited, follower))


class _Watcher:
    def __init__(self, awaited: str, follower: str) -> None:
        self._awaited, self._follower = awaited, follower
        self._is_searching = False

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
        if name != self._awaited or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_follow(module: object) -> None:
                execute(module)  # type: ignore[arg-type]
                importlib.import_module(self._follower)

            vars(spec.loader)["exec_module"] = execute_and_follow
        return spec
