"""A script for GPUs that overlaps its gradients' all-reduces. It forgets a wait, unless --fixed.

shardcheck compare --backend emulated -- torchrun --nproc-per-node 2 examples/overlap.py
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 3)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(dist.get_rank())

for inputs in torch.randn(10, 8, 10).cuda():
    nn.functional.cross_entropy(model(inputs), inputs[:, :3].argmax(1)).backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    handles = [dist.all_reduce(each, dist.ReduceOp.AVG, async_op=True) for each in gradients]
    for handle in handles if "--fixed" in sys.argv else handles[:-1]:
        handle.wait()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
