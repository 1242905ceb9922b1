"""Adds to torch and other libraries as soon as they are imported, in the processes that do so."""

import importlib
import importlib.util
import os
import sys

EMULATED = "SHARDCHECK_EMULATED_GPUS"
WATCHED = "SHARDCHECK_RECORDING"  # the folder that a script's steps are recorded in
WARM = "SHARDCHECK_WARM"  # the folder of a baseline whose Python pauses, to be forked for each run
# With this before its name, a variable overrules what the user's line sets. An empty one unsets it.
ENFORCED = "SHARDCHECK_ENFORCED_"


def switch_on() -> None:
    """What the environment asks for. Once torch has it, it keeps it."""
    if os.environ.get(EMULATED):
        import_after("torch", "harness.emulated.device")
    if os.environ.get(WATCHED):
        _enforce_variables()
        watching = "harness.scripts.watching"
        import_after("torch", f"{watching}.start")
        import_after("huggingface_hub.hf_api", f"{watching}.hub", "skip_writes")
        import_after("huggingface_hub.repocard", f"{watching}.hub", "allow_cards_without_a_repo")
        import_after("fsspec.spec", f"{watching}.remote_stores", "guard_fsspec")
        import_after("botocore.endpoint", f"{watching}.remote_stores", "guard_botocore")


def _enforce_variables() -> None:
    for name in [name for name in os.environ if name.startswith(ENFORCED)]:
        if value := os.environ[name]:
            os.environ[name[len(ENFORCED) :]] = value
        else:
            os.environ.pop(name[len(ENFORCED) :], None)


def import_after(awaited: str, follower: str, function: str = "") -> None:
    """If a function of the follower is named, it is then called with the awaited module."""
    if awaited in sys.modules:
        _follow(sys.modules[awaited], follower, function)
    else:
        sys.meta_path.insert(0, _Watcher(awaited, follower, function))


def _follow(awaited: object, follower: str, function: str) -> None:
    module = importlib.import_module(follower)
    if function:
        getattr(module, function)(awaited)


class _Watcher:
    def __init__(self, awaited: str, follower: str, function: str) -> None:
        self._awaited, self._follower, self._function = awaited, follower, function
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
                _follow(module, self._follower, self._function)

            vars(spec.loader)["exec_module"] = execute_and_follow
        return spec
