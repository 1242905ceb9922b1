"""Imported straight after torch, in every Python of a watched command."""

import faulthandler
import os
from pathlib import Path

from harness.events.log import for_the_owner
from harness.scripts import paused
from harness.scripts.folder import STACK_SIGNAL, RunFolder
from harness.startup.imports import WATCHED, import_after


def _folder() -> RunFolder:
    return RunFolder(Path(os.environ[WATCHED]))


def _answer_with_the_stack() -> None:
    """The supervisor asks for it by a signal, when the ranks hang."""
    path = _folder().stack_file(os.getpid())
    file = for_the_owner(str(path), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(STACK_SIGNAL, file, all_threads=False)


def _begin_run() -> None:
    _answer_with_the_stack()
    os.register_at_fork(after_in_child=_answer_with_the_stack)
    watcher.begin_run(_folder())


try:
    from harness.scripts.watching import hooks
    from harness.scripts.watching.watcher import Watcher
except ImportError as error:
    _folder().tell("refusal", f"its Python lacks {error.name}: install shardcheck there too")
else:
    watcher = Watcher()
    hooks.install(watcher)
    paused.when_the_run_begins(_begin_run)
    import_after("deepspeed.runtime.engine", f"{__package__}.deepspeed_steps")
    import_after("colossalai.zero", f"{__package__}.colossalai_steps")
    import_after("torch.distributed.fsdp", f"{__package__}.fsdp_clipping")
