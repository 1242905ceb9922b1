"""Megatron's DDP with two optimizer instances, built on a side stream as its trainer builds it."""

import argparse

import torch
import torch.distributed as dist
from common import STEPS, WIDTH, join_ranks, loss_of, network, rewrite
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup
from megatron.core.transformer import TransformerConfig

parser = argparse.ArgumentParser()
parser.add_argument("--fix", action="store_true")
if parser.parse_args().fix:
    for method in ("start_grad_sync", "finish_grad_sync"):
        rewrite(getattr(_ParamAndGradBucketGroup, method), "default_stream()", "current_stream()")

join_ranks()
parallel_state.initialize_model_parallel(num_distributed_optimizer_instances=2)
config = TransformerConfig(num_layers=1, hidden_size=WIDTH, num_attention_heads=1)
reduction = DistributedDataParallelConfig(
    overlap_grad_reduce=True,
    use_distributed_optimizer=True,
    num_distributed_optimizer_instances=2,
    bucket_size=2000,
)
module, side = network(), torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    model = DistributedDataParallel(config, reduction, module)
torch.cuda.current_stream().wait_stream(side)
for _ in range(STEPS):
    model.zero_grad_buffer()
    loss_of(model).backward()
    model.finish_grad_sync()
dist.destroy_process_group()
