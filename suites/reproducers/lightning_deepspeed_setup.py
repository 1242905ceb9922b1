"""What the reproducers of Lightning's Trainer over DeepSpeed share. Needs a GPU."""

import os
from typing import Any

import lightning
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return (self.weight * batch).sum()

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=1)


def move_in_an_epoch(batches: int) -> float:
    """Of a weight under SGD at rate 1, with gradients of 1, two of which make a step."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    config = {"zero_optimization": {"stage": 1, "reduce_bucket_size": 100}, "gradient_clipping": 0}
    config |= {"zero_allow_untested_optimizer": True, "train_micro_batch_size_per_gpu": 1}
    trainer = lightning.Trainer(
        devices=1,
        strategy=DeepSpeedStrategy(config=config),
        accumulate_grad_batches=2,
        max_epochs=1,
        barebones=True,
    )
    samples: Any = [1.0] * batches
    trainer.fit(module := Module(), DataLoader(samples))
    return -module.weight[0].item()
