"""Trainer leaves samples out where an epoch's batches are no multiple of the accumulation steps."""

import tempfile

from verdict import conclude

import torch
import transformers

seen: list[int] = []


class Model(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> tuple[torch.Tensor]:  # type: ignore[override]
        seen.append(len(input))
        return (super().forward(input).mean(),)


def bug_shows() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            num_train_epochs=2,
            report_to="none",
        )
        samples = [{"input": torch.ones(1)}] * 10
        transformers.Trainer(Model(1, 1), settings, train_dataset=samples).train()
    print(f"samples trained on in two epochs: expected 20, got {sum(seen)}")
    return sum(seen) != 20


if __name__ == "__main__":
    conclude(bug_shows())
