"""Regression with Lightning on a stream of records."""

import argparse
from collections.abc import Iterator

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--shard", action="store_true", help="give each rank its own records")
args = parser.parse_args()


class Records(IterableDataset):
    def __init__(self, rank: int, world: int) -> None:
        self.rank, self.world = rank, world

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        source = torch.Generator().manual_seed(1)
        for number in range(48):
            features = torch.randn(10, generator=source)
            if not args.shard or number % self.world == self.rank:
                yield features, features[:3].tanh()


class Regression(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(Records(self.global_rank, self.trainer.world_size), args.batch)


L.seed_everything(0)
trainer = L.Trainer(
    accelerator="cpu",
    devices=args.devices,
    max_steps=6,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Regression())
