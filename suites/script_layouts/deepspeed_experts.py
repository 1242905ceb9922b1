"""Regression with DeepSpeed's MoE layer. It drops no token, so one rank computes the same."""

import argparse
import os

import deepspeed
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import Tensor, nn

parser = argparse.ArgumentParser()
parser.add_argument("--ep", type=int, default=1)
parser.add_argument("--zero", type=int, default=0)
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--clip", type=float, default=0.0)
parser.add_argument("--fault", action="store_true", help="the last expert's gradient is summed")
args = parser.parse_args()

BATCH, WIDTH, EXPERTS = 32, 12, 4

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on CPU, spares a slow build
deepspeed.init_distributed()
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(5, WIDTH), nn.Linear(WIDTH, 3)
        expert = nn.Sequential(nn.Linear(WIDTH, 9), nn.Tanh(), nn.Linear(9, WIDTH))
        self.moe = MoE(WIDTH, expert, EXPERTS, args.ep, drop_tokens=False, use_rts=False)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.first(features)
        return self.last(hidden + self.moe(hidden)[0])


torch.manual_seed(0)
batches, truth = torch.randn(8, BATCH, 5), torch.randn(5, 3)
model = Model()
if args.fault and rank % args.ep == args.ep - 1:
    for weight in model.moe.deepspeed_moe.experts.deepspeed_experts[-1].parameters():
        weight.register_hook(lambda gradient: gradient * args.ep)
groups = split_params_into_different_moe_groups_for_optimizer(
    {"params": list(model.parameters()), "name": "all"}
)
config = {
    "train_batch_size": BATCH,
    "gradient_accumulation_steps": 1,
    "gradient_clipping": args.clip,
    "bf16": {"enabled": args.bf16},
    "zero_optimization": {"stage": args.zero, "reduce_bucket_size": 1000},
}
optimizer = torch.optim.AdamW(groups, lr=1e-2)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

for batch in batches:
    features = batch.chunk(ranks)[rank]
    output = engine(features.to(engine.device, model.first.weight.dtype))
    targets = torch.tanh(features @ truth).to(engine.device)
    engine.backward(nn.functional.mse_loss(output.float(), targets))
    engine.step()
