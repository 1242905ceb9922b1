"""Imported straight after torch, in every Python of a watched command."""

import os
from pathlib import Path

from harness.scripts.folder import RunFolder
from harness.startup.imports import WATCHED, import_after

_folder = RunFolder(Path(os.environ[WATCHED]))
try:
    from harness.scripts.watching import hooks
    from harness.scripts.watching.watcher import Watcher
except ImportError as error:
    _folder.tell("refusal", f"its Python lacks {error.name}: install shardcheck there too")
else:
    watcher = Watcher(_folder)
    hooks.install(watcher)
    import_after("deepspeed.runtime.engine", f"{__package__}.deepspeed_steps")
    import_after("colossalai.zero", f"{__package__}.colossalai_steps")
    import_after("torch.distributed.fsdp", f"{__package__}.fsdp_clipping")
