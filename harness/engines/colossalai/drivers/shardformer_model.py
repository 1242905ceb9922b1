"""What a model takes, gives and leaves behind once Shardformer has rewritten it."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from harness.engines.layout_protocol import is_instance
from harness.workload.objective import Batch


def inputs_for(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """As a tokenizer gives them: Shardformer's forward passes count on the mask."""
    if isinstance(batch.data, Mapping):
        inputs = dict(batch.data)
    else:
        inputs = {str(model.main_input_name): batch.data}
    if "input_ids" in inputs:
        inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    if is_instance(model, "transformers.models.gpt2.modeling_gpt2", "GPT2LMHeadModel"):
        # Shardformer's forward pass raises without labels. Its own loss goes unused.
        inputs.setdefault("labels", inputs["input_ids"])
    return inputs


def whole_vocabulary(logits: Tensor, head: Any, group: Any) -> Tensor:
    """Gathers what `parallel_output` leaves apart, as a user with a loss of their own must."""
    from colossalai.shardformer.layer import _operation

    if getattr(head, "gather_output", True):
        return logits
    share = head.new_num_embeddings // dist.get_world_size(group)
    logits = pad(logits, (0, share - logits.shape[-1]))
    logits = _operation.gather_forward_split_backward(logits, -1, group)
    return logits[..., : head.old_num_embeddings]


def forget() -> None:
    from colossalai.shardformer.layer.utils import Randomizer
    from colossalai.tensor.d_tensor.api import clear_layout_converter

    # Stages count their layers apart, and the next engine asserts that its ranks agree.
    Randomizer.reset_index()
    # Its plans are found by shape alone, and name this engine's groups.
    clear_layout_converter()
