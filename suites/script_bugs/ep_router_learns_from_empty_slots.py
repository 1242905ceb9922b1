"""Fine-tunes a mixture of experts; every rank sees all tokens and holds some of the experts."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--mask-slots", action="store_true", help="those of other ranks' experts")
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
VOCAB, HIDDEN, INNER, EXPERTS, TOP_K = 60, 24, 16, 8, 2


def summed(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(tensor)
    return tensor


def with_summed_gradient(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.view_as(tensor)
    if tensor.requires_grad:
        tensor.register_hook(summed)
    return tensor


class Router(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.2 * torch.randn(EXPERTS, HIDDEN))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return tuple(F.linear(x, self.weight).softmax(dim=-1).topk(TOP_K))


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(0.2 * torch.randn(EXPERTS, 2 * INNER, HIDDEN))
        self.down_proj = nn.Parameter(0.2 * torch.randn(EXPERTS, HIDDEN, INNER))

    def forward(self, x: torch.Tensor, scores: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        # A slot whose expert is on another rank has an index past the end, and a score of zero.
        held = len(self.down_proj)
        if args.mask_slots:
            scores = scores.masked_fill(chosen == held, 0)
        chosen = chosen.clamp(max=held - 1)
        gate, up = torch.einsum("tkoh,th->tko", self.gate_up_proj[chosen], x).chunk(2, dim=-1)
        outputs = torch.einsum("tkhi,tki->tkh", self.down_proj[chosen], F.silu(gate) * up)
        return (outputs * scores[..., None]).sum(dim=1)


class MoeModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens, self.norm = nn.Embedding(VOCAB, HIDDEN), nn.LayerNorm(HIDDEN)
        self.gate, self.experts = Router(), Experts()
        self.lm_head = nn.Linear(HIDDEN, VOCAB, bias=False)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        x = self.embed_tokens(input_ids).flatten(0, 1)
        normed = self.norm(x)
        return self.lm_head(x + self.experts(normed, *self.gate(normed)))


def distribute_experts(model: MoeModel) -> None:
    held = EXPERTS // world
    for name, whole in list(model.experts.named_parameters()):
        setattr(model.experts, name, nn.Parameter(whole.detach().chunk(world)[rank].clone()))

    def keep_my_slots(router, inputs, output):
        scores, chosen = output
        elsewhere = chosen // held != rank
        scores = with_summed_gradient(scores).masked_fill(elsewhere, 0)
        return scores, (chosen % held).masked_fill(elsewhere, held)

    def enter_experts(experts, inputs):
        x, scores, chosen = inputs
        return with_summed_gradient(x), with_summed_gradient(scores), chosen

    def add_other_ranks(experts, inputs, output):
        return output + (summed(output.detach()) - output.detach())

    model.gate.register_forward_hook(keep_my_slots)
    model.experts.register_forward_pre_hook(enter_experts)
    model.experts.register_forward_hook(add_other_ranks)


torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randint(VOCAB, (40, 13))), batch_size=8)
model = MoeModel()
if world > 1:
    distribute_experts(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for (tokens,) in loader:
    loss = F.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"loss {loss.item():.6f}")
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
