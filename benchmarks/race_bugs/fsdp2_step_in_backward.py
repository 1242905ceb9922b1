"""FSDP2 with offloaded parameters, each of which is stepped as soon as it has its gradient."""

import argparse

import torch
import torch.distributed as dist
from common import STEPS, join_ranks, loss_of, network, rewrite
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives

parser = argparse.ArgumentParser()
parser.add_argument("--undo-fix", action="store_true")
if parser.parse_args().undo_fix:
    rewrite(_fsdp_collectives.foreach_reduce, "and not has_post_acc_grad_hook", "")


@torch.no_grad()
def step(parameter: torch.Tensor) -> None:
    parameter.to_local().sub_(parameter.grad.to_local(), alpha=0.1)
    parameter.grad = None


join_ranks()
model = network()
for part in (*model, model):
    fully_shard(part, offload_policy=CPUOffloadPolicy())
for parameter in model.parameters():
    parameter.register_post_accumulate_grad_hook(step)
for _ in range(STEPS):
    loss_of(model).backward()
dist.destroy_process_group()
