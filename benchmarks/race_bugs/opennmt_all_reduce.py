"""Data parallelism by OpenNMT's own gradient all-reduce."""

import torch
import torch.distributed as dist
from common import STEPS, import_alone, join_ranks, loss_of, network

distributed = import_alone("onmt.utils.distributed")

join_ranks()
model = network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(STEPS):
    loss_of(model).backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    distributed.all_reduce_and_rescale_tensors(gradients, dist.get_world_size())
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
