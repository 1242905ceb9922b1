"""What the reproducers of Shardformer's dropout share."""

from typing import Any

from torch import Tensor

from colossalai_hybrid_training import boost, tiny_model, train_step


def masks_of(path: str, recompute: bool) -> list[Tensor]:
    """Those that one dropout of GPT-2 applies in one step, on two tensor-parallel ranks."""
    model: Any = tiny_model("gpt2")
    model.get_submodule(path).p = 0.5
    if recompute:
        model.gradient_checkpointing_enable()
    boosted = boost(model, tp_size=2)
    masks: list[Tensor] = []
    model.get_submodule(path).register_forward_hook(lambda _, __, out: masks.append(out.cpu() != 0))
    train_step(boosted)
    return masks
