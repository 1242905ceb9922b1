"""HSDP on two replicas of two shards, whose all-reduce has a stream of its own."""

import argparse

import torch
import torch.distributed as dist
from common import join_ranks, network, rewrite, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives

parser = argparse.ArgumentParser()
parser.add_argument("--offload", action="store_true")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--drop-reduced", action="store_true", help="undoes a fix")
args = parser.parse_args()

if args.drop_reduced:
    kept = "all_reduce_input = reduce_output"
    rewrite(_fsdp_collectives.foreach_reduce, kept, "pass")

join_ranks()
options = {"mesh": init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicas", "shards"))}
if args.offload:
    options["offload_policy"] = CPUOffloadPolicy()
if args.bf16:
    options["mp_policy"] = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
model = network()
for part in (*model, model):
    fully_shard(part, **options)
train(model, torch.optim.SGD(model.parameters(), lr=0.1))
dist.destroy_process_group()
