"""Fine-tunes pretrained weights in bf16 with DeepSpeed ZeRO-2."""

import argparse

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--load", choices=["before-engine", "after-engine"], default="before-engine")
args = parser.parse_args()

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on CPU, spares a slow build
deepspeed.init_distributed("gloo")


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))


torch.manual_seed(0)
inputs = torch.randn(48, 10)
dataset = TensorDataset(inputs, torch.tanh(inputs @ torch.randn(10, 3)))
loader = DataLoader(dataset, args.batch, sampler=DistributedSampler(dataset))
pretrained = build().state_dict()
model = build()
if args.load == "before-engine":
    model.load_state_dict(pretrained)
config = {
    "train_micro_batch_size_per_gpu": args.batch,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
}
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
if args.load == "after-engine":
    engine.module.load_state_dict(pretrained)

for features, targets in loader:
    loss = nn.functional.mse_loss(engine(features.bfloat16()).float(), targets)
    engine.backward(loss)
    engine.step()
    if dist.get_rank() == 0:
        print(f"loss {loss.item():.6f}")
dist.destroy_process_group()
