"""Regression with Lightning, which can stop and resume in the middle of an epoch."""

import argparse
import itertools
from collections.abc import Iterator

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--resume", help="a checkpoint")
parser.add_argument("--keep-position", action="store_true", help="save the loader's position too")
args = parser.parse_args()


class ResumableLoader(DataLoader):
    served = 0

    def __iter__(self) -> Iterator:  # type: ignore[override]
        for batch in itertools.islice(super().__iter__(), self.served, None):
            self.served += 1
            yield batch
        self.served = 0

    def state_dict(self) -> dict[str, int]:
        return {"served": self.served}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.served = state["served"]


class Regression(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


L.seed_everything(0)
inputs = torch.randn(64, 10)
dataset = TensorDataset(inputs, torch.tanh(inputs @ torch.randn(10, 3)))
loader = (ResumableLoader if args.keep_position else DataLoader)(dataset, args.batch, shuffle=True)
trainer = L.Trainer(
    accelerator="cpu",
    devices=args.devices,
    max_steps=args.steps,
    callbacks=ModelCheckpoint("out/mid_epoch", "{step}", every_n_train_steps=3, save_top_k=-1),
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Regression(), loader, ckpt_path=args.resume)
