"""Under FSDP's mixed precision with flat parameters, ALBERT builds its mask in fp32."""

from pathlib import Path

from verdict import conclude, raises

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers.models.albert import modeling_albert as albert

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    sizes = {"vocab_size": 4, "hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4}
    config = albert.AlbertConfig(**sizes, attn_implementation="eager")
    model = FullyShardedDataParallel(
        albert.AlbertForSequenceClassification(config),
        mixed_precision=MixedPrecision(param_dtype=torch.bfloat16),
        auto_wrap_policy=ModuleWrapPolicy([albert.AlbertLayerGroup]),
        device_id=torch.device("cpu"),
    )
    return raises(
        lambda: model(torch.ones(1, 2, dtype=torch.long)), "expected scalar type Float but found"
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
