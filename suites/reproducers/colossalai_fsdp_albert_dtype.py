"""Under FSDP's mixed precision, ALBERT builds its attention mask in fp32 and cannot run."""

from verdict import conclude, raises

import torch

from colossalai_on_cpu import run
from colossalai_torch_plugins_setup import boost


def bug_shows(rank: int, world_size: int) -> bool:
    from colossalai.booster.plugin import TorchFSDPPlugin
    from torch.distributed.fsdp import MixedPrecision
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy
    from transformers.models.albert import modeling_albert as albert

    config = albert.AlbertConfig(
        vocab_size=4,
        hidden_size=4,
        num_attention_heads=1,
        intermediate_size=4,
        attn_implementation="eager",
    )
    plugin = TorchFSDPPlugin(
        mixed_precision=MixedPrecision(param_dtype=torch.bfloat16),
        auto_wrap_policy=ModuleWrapPolicy([albert.AlbertLayerGroup]),
    )
    _, model, _ = boost(plugin, albert.AlbertForSequenceClassification(config), None)
    return raises(
        lambda: model(torch.ones(1, 2, dtype=torch.long)), "expected scalar type Float but found"
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
