"""By default, Trainer averages the ranks' mean losses, however many tokens each rank has."""

import os
from pathlib import Path
from typing import Any

from verdict import conclude

import torch
import transformers

from torch_ranks import differs, run


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, labels: torch.Tensor, **kwargs: Any) -> tuple[torch.Tensor]:
        """A token's gradient is its label."""
        return ((self.weight * labels[labels != -100]).sum() / kwargs["num_items_in_batch"],)


def bug_shows(rank: int, folder: Path) -> bool:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    settings = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        per_device_train_batch_size=1,
        max_steps=1,
        optim="sgd",
        learning_rate=1,
        max_grad_norm=0,
        report_to="none",
    )
    texts = [{"labels": torch.tensor(labels)} for labels in ([4, -100, -100], [0, 0, 0])]
    transformers.Trainer(model := Model(), settings, train_dataset=texts).train()
    return differs("the mean gradient of four tokens", -model.weight.detach(), torch.ones(1))


if __name__ == "__main__":
    conclude(run(bug_shows, 2))
