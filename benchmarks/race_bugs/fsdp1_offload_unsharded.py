"""FSDP1 without sharding, with offloaded original parameters."""

import argparse

import torch
import torch.distributed as dist
from common import join_ranks, network, rewrite, train
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

parser = argparse.ArgumentParser()
parser.add_argument("--fix", action="store_true")
if parser.parse_args().fix:
    record = "self.flat_param.data.record_stream(torch.cuda.default_stream())"
    rewrite(FlatParamHandle.pre_unshard, "non_blocking=True)", f"non_blocking=True); {record}")

join_ranks()
model = fsdp.FullyShardedDataParallel(
    network(),
    auto_wrap_policy=ModuleWrapPolicy({nn.Linear}),
    sharding_strategy=fsdp.ShardingStrategy.NO_SHARD,
    cpu_offload=fsdp.CPUOffload(offload_params=True),
    use_orig_params=True,
    # It copies the next parameters in before the blocking copy of this gradient to the host.
    backward_prefetch=fsdp.BackwardPrefetch.BACKWARD_POST,
    device_id=torch.cuda.current_device(),
)
train(model, torch.optim.SGD(model.parameters(), lr=0.1))
dist.destroy_process_group()
