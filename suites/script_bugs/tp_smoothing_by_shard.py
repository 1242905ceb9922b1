"""Trains with label smoothing and a vocabulary that is split over hand-made tensor groups."""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per data-parallel rank")
parser.add_argument("--tensor-parallel", type=int, default=1)
parser.add_argument("--smooth-over", choices=["shard", "vocabulary"], default="vocabulary")
args = parser.parse_args()

VOCAB, HIDDEN, SMOOTHING = 96, 24, 0.1
dist.init_process_group("gloo")
tp_size = args.tensor_parallel
dp_size = dist.get_world_size() // tp_size
dp_rank, tp_rank = divmod(dist.get_rank(), tp_size)
grid = torch.arange(dist.get_world_size()).view(dp_size, tp_size)
tp_group = [dist.new_group(ranks) for ranks in grid.tolist()][dp_rank]
dp_group = [dist.new_group(ranks) for ranks in grid.T.tolist()][tp_rank]


def summed(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(tensor, group=tp_group)
    return tensor


class SumInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return summed(tensor)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor

    @staticmethod
    def backward(ctx, gradient):
        return summed(gradient)


def shard_of_master(rows: int, columns: int, dim: int) -> nn.Parameter:
    """Every rank draws the whole matrix, so that the model does not depend on the layout."""
    master = torch.empty(rows, columns).normal_(std=0.1)
    return nn.Parameter(master.chunk(tp_size, dim)[tp_rank].clone())


def in_my_vocabulary(tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    size = VOCAB // tp_size
    return tokens % size, tokens // size == tp_rank


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.word_embeddings = shard_of_master(VOCAB, HIDDEN, dim=0)
        self.layernorm = nn.LayerNorm(HIDDEN)
        self.fc1 = shard_of_master(4 * HIDDEN, HIDDEN, dim=0)
        self.fc1_bias = nn.Parameter(torch.zeros(4 * HIDDEN // tp_size))
        self.fc2 = shard_of_master(HIDDEN, 4 * HIDDEN, dim=1)
        self.fc2_bias = nn.Parameter(torch.zeros(HIDDEN))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        rows, is_mine = in_my_vocabulary(tokens)
        x = SumInForward.apply(F.embedding(rows, self.word_embeddings) * is_mine[..., None])
        inner = F.gelu(F.linear(SumInBackward.apply(self.layernorm(x)), self.fc1, self.fc1_bias))
        x = x + SumInForward.apply(F.linear(inner, self.fc2)) + self.fc2_bias
        return F.linear(SumInBackward.apply(x), self.word_embeddings)


def smoothed_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    highest = logits.detach().amax(dim=-1, keepdim=True)
    dist.all_reduce(highest, dist.ReduceOp.MAX, group=tp_group)
    logits = logits - highest
    normalizer = SumInForward.apply(logits.exp().sum(dim=-1)).log()
    rows, is_mine = in_my_vocabulary(labels)
    target = SumInForward.apply(logits.gather(-1, rows[..., None]).squeeze(-1) * is_mine)
    if args.smooth_over == "shard":
        mean = logits.mean(dim=-1)
    else:
        mean = SumInForward.apply(logits.sum(dim=-1)) / VOCAB
    return (normalizer - (1 - SMOOTHING) * target - SMOOTHING * mean).mean()


torch.manual_seed(1234)
dataset = TensorDataset(torch.randint(VOCAB, (40, 13)))
loader = DataLoader(dataset, args.batch, sampler=DistributedSampler(dataset, dp_size, dp_rank))
model = LanguageModel()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, betas=(0.9, 0.95))

for (tokens,) in loader:
    loss = smoothed_loss(model(tokens[:, :-1]), tokens[:, 1:])
    loss.backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, group=dp_group)
        parameter.grad /= dp_size
    optimizer.step()
    optimizer.zero_grad()
    reported = loss.detach() / dp_size
    dist.all_reduce(reported, group=dp_group)
    if dist.get_rank() == 0:
        print(f"loss {reported.item():.6f}")
dist.barrier()
dist.destroy_process_group()
