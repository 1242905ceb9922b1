"""Imported after FSDP, whose first version clips by a method of its own."""

from collections.abc import Callable
from typing import Any

from torch.distributed.fsdp import FullyShardedDataParallel

from harness.scripts.watching.patching import around
from harness.scripts.watching.start import watcher


@around(FullyShardedDataParallel, "clip_grad_norm_")
def _clip(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    with watcher.clipping.measured(list(model.parameters())):
        return original(model, *args, **kwargs)
