"""One transformer block, which DeepSpeed trains with an `mpu`: the script's own, or Ulysses's."""

import argparse
import os
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

parser = argparse.ArgumentParser()
parser.add_argument("--tp", type=int, default=1, help="ranks that the script cuts its MLP among")
parser.add_argument("--sp", type=int, default=1, help="Ulysses's ranks")
parser.add_argument("--zero", type=int, default=0)
parser.add_argument("--fault", action="store_true")
args = parser.parse_args()

BATCH, LENGTH, VOCABULARY, WIDTH, HEADS = 8, 8, 23, 16, 2
rank, ranks = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))


class SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        gradient = gradient.clone()
        dist.all_reduce(gradient, group=mpu.get_model_parallel_group())
        return gradient


def summed(tensor: Tensor) -> Tensor:
    total = tensor.detach().clone()
    dist.all_reduce(total, group=mpu.get_model_parallel_group())
    return total + (tensor - tensor.detach())


def attention(*qkv: Tensor) -> Tensor:
    heads_first = (tensor.transpose(1, 2) for tensor in qkv)
    output = nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)  # type: ignore[arg-type]
    return output.transpose(1, 2).contiguous()


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.qkv = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 40, bias=False), nn.Linear(40, WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.attention: Any = attention

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        qkv = [part.unflatten(-1, (HEADS, -1)) for part in self.qkv(hidden).chunk(3, dim=-1)]
        batch_dimension = [0] if args.sp > 1 else []
        hidden = hidden + self.attention(*qkv, *batch_dimension).flatten(2)
        normed = self.norm(hidden)
        if args.tp > 1 and not args.fault:
            normed = SumGradient.apply(normed)
        mixed = self.down(torch.tanh(self.up(normed)))
        return self.head(hidden + (summed(mixed) if args.tp > 1 else mixed))


def tensor_parallel_mpu() -> Any:
    grid = torch.arange(ranks).view(-1, args.tp)
    model_group = dist.new_subgroups_by_enumeration(grid.tolist())[0]
    data_group = dist.new_subgroups_by_enumeration(grid.T.tolist())[0]
    return SimpleNamespace(
        get_model_parallel_group=lambda: model_group,
        get_model_parallel_rank=model_group.rank,
        get_model_parallel_world_size=model_group.size,
        get_data_parallel_group=lambda: data_group,
        get_data_parallel_rank=data_group.rank,
        get_data_parallel_world_size=data_group.size,
    )


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


torch.manual_seed(0)
batches = torch.randint(VOCABULARY, (8, BATCH, LENGTH + 1))
model = Model()

if "RANK" not in os.environ:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for text in batches:
        loss_of(model(text[:, :-1]), text[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
else:
    import deepspeed
    from deepspeed.runtime.sequence_parallel import parallel_state_sp
    from deepspeed.sequence.layer import DistributedAttention

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on CPU, spares a slow build
    deepspeed.init_distributed()
    if args.sp > 1:
        mpu = parallel_state_sp
        mpu.initialize_sequence_parallel(args.sp)
        model.attention = DistributedAttention(attention, mpu.get_sequence_parallel_group(), 2, 1)
        if args.fault:  # its gradient is averaged over the parts of a sequence, and not summed
            model.up.weight.register_hook(lambda gradient: gradient / args.sp)
    else:
        mpu = tensor_parallel_mpu()
        for layer, dimension in ((model.up, 0), (model.down, 1)):
            layer.weight.data = layer.weight.data.chunk(args.tp, dimension)[rank % args.tp].clone()
    replica_size = args.tp * args.sp
    config = {
        "train_micro_batch_size_per_gpu": BATCH * replica_size // ranks,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": args.zero, "reduce_bucket_size": 1000},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)
    for batch in batches:
        text = batch.chunk(ranks // replica_size)[rank // replica_size]
        tokens, labels = (t.chunk(args.sp, 1)[rank % args.sp] for t in (text[:, :-1], text[:, 1:]))
        # DeepSpeed sums the gradients of a sequence's parts.
        engine.backward(loss_of(engine(tokens), labels) / args.sp)
        engine.step()
