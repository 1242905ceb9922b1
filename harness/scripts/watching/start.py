"""Imported straight after torch, in every Python of a watched command.

The watcher's hooks go in at once, before other libraries bind torch's functions. It learns of its
run at once too, unless this Python is a paused baseline: then each fork has a run of its own.
"""

import faulthandler
import os
from pathlib import Path

from harness.sandbox.joining import NODE
from harness.scripts import paused
from harness.scripts.watching.refusing import refuse
from harness.startup.imports import WATCHED, import_after

try:
    from harness.events.log import for_the_owner
    from harness.scripts.folder import STACK_SIGNAL, RunFolder
    from harness.scripts.watching import hooks, unsharding
    from harness.scripts.watching.watcher import Watcher
except ImportError as error:
    refuse(f"its Python lacks {error.name}: install shardcheck there too")


def _begin_run() -> None:
    folder = RunFolder(Path(os.environ[WATCHED]), os.environ.get(NODE, ""))

    def answer_with_the_stack() -> None:
        """The supervisor asks for it by a signal, when the ranks hang."""
        path = folder.stack_file(os.getpid())
        file = for_the_owner(str(path), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.register(STACK_SIGNAL, file, all_threads=False)

    answer_with_the_stack()
    os.register_at_fork(after_in_child=answer_with_the_stack)
    unsharding.install()
    watcher.begin_run(folder)


watcher = Watcher()
hooks.install(watcher)
unsharding.install()
paused.when_the_run_begins(_begin_run)
import_after("deepspeed.runtime.engine", f"{__package__}.deepspeed_steps")
import_after("deepspeed.runtime.pipe.engine", f"{__package__}.deepspeed_steps", "watch_pipeline")
import_after("colossalai.zero", f"{__package__}.colossalai_steps", "watch_zero")
import_after(
    "colossalai.booster.plugin.hybrid_parallel_plugin",
    f"{__package__}.colossalai_steps",
    "watch_hybrid_plugin",
)
for _module, _function in {
    "optimizer.optimizer": "watch_optimizers",
    "pipeline_parallel.schedules": "watch_schedules",
    "distributed.fsdp.mcore_fsdp_adapter": "watch_fsdp",
    "models.common.language_module.language_module": "watch_vocabularies",
}.items():
    import_after(f"megatron.core.{_module}", f"{__package__}.megatron_steps", _function)
import_after("torch.distributed.fsdp", f"{__package__}.fsdp_clipping")
import_after("torch.distributed.pipelining.schedules", f"{__package__}.torch_pipelining")
_meshes = f"{__package__}.torch_meshes"
import_after("torch.distributed.tensor._api", _meshes, "watch_activations")
for _home in ("_attention", "_context_parallel._attention"):  # it has moved
    import_after(
        f"torch.distributed.tensor.experimental.{_home}", _meshes, "watch_context_parallelism"
    )
