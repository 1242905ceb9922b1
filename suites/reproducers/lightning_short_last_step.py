"""Lightning's Trainer divides an epoch's short last step by the full accumulate_grad_batches."""

from typing import Any

from verdict import conclude

import lightning
import torch
from torch.utils.data import DataLoader

gradients: list[float] = []


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return (self.weight * batch).mean()

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        assert self.weight.grad is not None
        gradients.append(self.weight.grad.item())

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def bug_shows() -> bool:
    trainer = lightning.Trainer(
        accelerator="cpu", accumulate_grad_batches=2, max_epochs=1, barebones=True
    )
    samples: Any = [1.0] * 3
    trainer.fit(Module(), DataLoader(samples))
    print(f"each sample's gradient is 1; the steps' means: expected [1.0, 1.0], got {gradients}")
    return gradients != [1.0, 1.0]


if __name__ == "__main__":
    conclude(bug_shows())
