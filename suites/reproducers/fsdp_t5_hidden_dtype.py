"""Under FSDP's mixed precision, T5 casts its hidden state to the dtype of an fp32 shard."""

from pathlib import Path

from verdict import conclude, raises

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers.models.t5 import modeling_t5 as t5

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    model = FullyShardedDataParallel(
        t5.T5DenseActDense(t5.T5Config(d_model=4, d_ff=4)),
        mixed_precision=MixedPrecision(param_dtype=torch.bfloat16),
        auto_wrap_policy=ModuleWrapPolicy([torch.nn.Linear]),
        device_id=torch.device("cpu"),
    )
    return raises(lambda: model(torch.ones(1, 4)), "to have the same dtype")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
