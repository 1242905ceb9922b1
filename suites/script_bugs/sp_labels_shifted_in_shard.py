"""Fine-tunes with Ulysses sequence parallelism: ranks trade positions for heads in attention."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--shift", choices=["before-split", "after-split"], default="before-split")
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
VOCAB, LENGTH, HIDDEN, HEADS, IGNORE = 50, 64, 32, 4, -100


def exchange(x: torch.Tensor, scatter: int, gather: int) -> torch.Tensor:
    if world == 1:
        return x
    sent = torch.stack(x.chunk(world, dim=scatter)).contiguous()
    return torch.cat(all_to_all_single(torch.empty_like(sent), sent).unbind(), dim=gather)


class CausalLM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCAB, HIDDEN)
        self.embed_positions = nn.Embedding(LENGTH, HIDDEN)
        self.qkv_proj = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False)
        self.o_proj = nn.Linear(HIDDEN, HIDDEN)
        self.mlp = nn.Sequential(nn.Linear(HIDDEN, 64), nn.GELU(), nn.Linear(64, HIDDEN))
        self.norm, self.lm_head = nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, VOCAB, bias=False)

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        x = self.embed_tokens(input_ids) + self.embed_positions(position_ids)
        qkv = exchange(self.qkv_proj(x).unflatten(-1, (HEADS, -1)), scatter=2, gather=1)
        mixed = F.scaled_dot_product_attention(*qkv.transpose(1, 2).chunk(3, -1), is_causal=True)
        x = x + self.o_proj(exchange(mixed.transpose(1, 2), scatter=1, gather=2).flatten(2))
        return self.lm_head(self.norm(x + self.mlp(x)))


def my_part(x: torch.Tensor) -> torch.Tensor:
    return x.chunk(world, dim=1)[rank]


def shifted(labels: torch.Tensor) -> torch.Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORE)


torch.manual_seed(42)
examples = []
for _ in range(20):
    input_ids = torch.randint(VOCAB, (LENGTH,))
    is_prompt = torch.arange(LENGTH) < torch.randint(4, 20, ())
    examples.append({"input_ids": input_ids, "labels": input_ids.masked_fill(is_prompt, IGNORE)})
model = DistributedDataParallel(CausalLM()) if world > 1 else CausalLM()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)

for batch in DataLoader(examples, batch_size=4, shuffle=True):
    if args.shift == "before-split":
        labels = my_part(shifted(batch["labels"]))
    else:
        labels = shifted(my_part(batch["labels"]))
    logits = model(my_part(batch["input_ids"]), my_part(torch.arange(LENGTH)[None]))
    loss_sum = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    totals = torch.stack([loss_sum.detach(), (labels != IGNORE).sum()])
    if world > 1:
        dist.all_reduce(totals)
    # DDP averages over the ranks, whose parts of the loss should add up.
    (loss_sum * world / totals[1]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"loss {totals[0] / totals[1]:.6f}")
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
