"""What the reproducers of Gemini with tp_size share."""

from typing import Any
from unittest.mock import Mock

import torch
import torch.distributed as dist

from colossalai_hybrid_training import batch_for
from gemini_on_cpu import boost


def trained(model: Any, **plugin_arguments: Any) -> Any:
    """Its optimizer after one step on the model's own loss, with one batch on all ranks."""
    from colossalai.accelerator import get_accelerator

    accelerator = get_accelerator()
    if dist.get_backend() == "gloo":
        torch.Tensor.cuda = lambda self: self  # type: ignore[method-assign, assignment, misc]
        accelerator.get_rng_state = accelerator.set_rng_state = accelerator.manual_seed = Mock()
    batch = batch_for(model, 1)
    model, optimizer = boost(model, **{"tp_size": 2} | plugin_arguments)
    device = accelerator.get_current_device()
    optimizer.backward(model(**{key: ids.to(device) for key, ids in batch.items()}).loss)
    optimizer.step()
    return optimizer
