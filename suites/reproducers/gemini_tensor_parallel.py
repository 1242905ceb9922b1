"""What the reproducers of Gemini with tp_size share."""

from typing import Any
from unittest.mock import Mock

import torch
import torch.distributed as dist

from colossalai_hybrid_training import batch_for
from gemini_on_cpu import boost


def boost_in_parallel(model: Any, **plugin_arguments: Any) -> Any:
    """The model and its optimizer, on two tensor-parallel ranks unless `tp_size` is given."""
    from colossalai.accelerator import get_accelerator

    accelerator = get_accelerator()
    if dist.get_backend() == "gloo":
        torch.Tensor.cuda = lambda self: self  # type: ignore[method-assign, assignment, misc]
        accelerator.get_rng_state = accelerator.set_rng_state = accelerator.manual_seed = Mock()
    return boost(model, **{"tp_size": 2} | plugin_arguments)


def trained(model: Any, **plugin_arguments: Any) -> Any:
    """Its optimizer after one step on the model's own loss, with one batch on all ranks."""
    from colossalai.accelerator import get_accelerator

    batch = batch_for(model, 1)
    model, optimizer = boost_in_parallel(model, **plugin_arguments)
    device = get_accelerator().get_current_device()
    optimizer.backward(model(**{key: ids.to(device) for key, ids in batch.items()}).loss)
    optimizer.step()
    return optimizer
