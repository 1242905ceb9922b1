"""Regression with DeepSpeed and LARS, which scales each tensor's step by that tensor's norm."""

import argparse

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--zero", type=int, default=0, help="ZeRO stage")
args = parser.parse_args()

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on CPU, spares a slow build
deepspeed.init_distributed("gloo")


class Lars(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                trust = weight.norm() / (weight.grad.norm() + 1e-8)
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.mul_(group["momentum"]).add_(weight.grad * trust)
                weight.sub_(velocity, alpha=group["lr"])


torch.manual_seed(0)
inputs = torch.randn(48, 10)
dataset = TensorDataset(inputs, torch.tanh(inputs @ torch.randn(10, 3)))
loader = DataLoader(dataset, args.batch, sampler=DistributedSampler(dataset))
model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))
config = {
    "train_micro_batch_size_per_gpu": args.batch,
    "gradient_clipping": 0.0,
    "zero_optimization": {"stage": args.zero, "reduce_bucket_size": 1000},
    "zero_allow_untested_optimizer": True,
}
optimizer = Lars(model.parameters(), {"lr": 0.02, "momentum": 0.9})
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

for features, targets in loader:
    loss = nn.functional.mse_loss(engine(features), targets)
    engine.backward(loss)
    engine.step()
    if dist.get_rank() == 0:
        print(f"loss {loss.item():.6f}")
dist.destroy_process_group()
