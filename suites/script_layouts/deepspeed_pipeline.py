"""A language model with a tied embedding, as DeepSpeed's pipeline or as an nn.Sequential."""

import argparse
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--stages", type=int, default=1)
parser.add_argument("--zero", type=int, default=0)
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--clip", type=float, default=0.0)
parser.add_argument("--extras", action="store_true", help="weights that only one end reads")
parser.add_argument("--recompute", action="store_true")
parser.add_argument("--fault", choices=["tie", "unlisted"])
args = parser.parse_args()

BATCH, MICRO_BATCHES, VOCABULARY, WIDTH, LENGTH = 8, 2, 23, 16, 6


class Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.3 * torch.randn(VOCABULARY, WIDTH))
        if args.extras:
            self.positions = nn.Parameter(0.3 * torch.randn(LENGTH, WIDTH))
            self.bias = nn.Parameter(0.3 * torch.randn(VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = nn.functional.embedding(tokens, self.weight)
        return hidden + self.positions if args.extras else hidden


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + torch.tanh(self.linear(self.norm(hidden)))


def logits_of(embedding: Embedding, hidden: Tensor) -> Tensor:
    return nn.functional.linear(hidden, embedding.weight, embedding.bias if args.extras else None)


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


torch.manual_seed(0)
text = torch.randint(VOCABULARY, (64, LENGTH + 1))
dataset = TensorDataset(text[:, :-1], text[:, 1:])

if "RANK" not in os.environ:
    embedding, head = Embedding(), nn.Linear(WIDTH, VOCABULARY, bias=False)
    head.weight = embedding.weight
    if args.extras:
        head.bias = embedding.bias
        del embedding.bias
    model: Any = nn.Sequential(embedding, Block(), Block(), head)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for tokens, labels in DataLoader(dataset, BATCH):
        loss_of(model(tokens), labels).backward()
        if args.clip:
            nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        optimizer.step()
        optimizer.zero_grad()
else:
    import deepspeed
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on CPU, spares a slow build
    deepspeed.init_distributed()
    tied = [] if args.fault == "unlisted" else ["weight"]
    layers = [
        TiedLayerSpec("embedding", Embedding, tied_weight_attr=tied),
        LayerSpec(Block),
        LayerSpec(Block),
        TiedLayerSpec("embedding", Embedding, forward_fn=logits_of, tied_weight_attr=tied),
    ]
    model = PipelineModule(
        layers,
        num_stages=args.stages,
        loss_fn=loss_of,
        partition_method="uniform",
        activation_checkpoint_interval=int(args.recompute),
        checkpointable_layers=["Block"],
    )
    if args.fault == "tie":  # the stages do not sum the embedding's gradient
        model.get_tied_weights_and_groups = list
    config = {
        "train_batch_size": BATCH,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": args.clip,
        "bf16": {"enabled": args.bf16},
        "zero_optimization": {"stage": args.zero, "reduce_bucket_size": 1000},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, config=config, training_data=dataset
    )
    for _ in range(len(dataset) // BATCH):
        engine.train_batch()
