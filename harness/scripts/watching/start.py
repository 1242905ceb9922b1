"""Imported straight after torch, in every Python of a watched command."""

import faulthandler
import os
from pathlib import Path

from harness.scripts.folder import STACK_SIGNAL, RunFolder, for_the_owner
from harness.startup.imports import WATCHED, import_after

_folder = RunFolder(Path(os.environ[WATCHED]))


def _answer_with_the_stack() -> None:
    file = for_the_owner(
        str(_folder.stack_file(os.getpid())), os.O_WRONLY | os.O_CREAT | os.O_APPEND
    )
    faulthandler.register(STACK_SIGNAL, file, all_threads=False)


_answer_with_the_stack()
os.register_at_fork(after_in_child=_answer_with_the_stack)
try:
    from harness.scripts.watching import hooks
    from harness.scripts.watching.watcher import Watcher
except ImportError as error:
    _folder.tell("refusal", f"its Python lacks {error.name}: install shardcheck there too")
else:
    watcher = Watcher()
    hooks.install(watcher)
    watcher.begin_run(_folder)
    import_after("deepspeed.runtime.engine", f"{__package__}.deepspeed_steps")
    import_after("colossalai.zero", f"{__package__}.colossalai_steps")
    import_after("torch.distributed.fsdp", f"{__package__}.fsdp_clipping")
