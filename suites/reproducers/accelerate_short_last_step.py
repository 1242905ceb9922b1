"""Accelerate divides an epoch's short last step by the full number of accumulation steps."""

from verdict import conclude

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset


def bug_shows() -> bool:
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    plain = torch.nn.Linear(1, 1, bias=False)
    sgd, samples = torch.optim.SGD(plain.parameters(), lr=0.1), TensorDataset(torch.ones(3, 1))
    model, optimizer, loader = accelerator.prepare(plain, sgd, DataLoader(samples))
    gradients = []
    for (batch,) in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).mean())
            if accelerator.sync_gradients:
                gradients.append(model.weight.grad.item())
            optimizer.step()
            optimizer.zero_grad()
    print(f"each sample's gradient is 1; the steps' means: expected [1.0, 1.0], got {gradients}")
    return gradients != [1.0, 1.0]


if __name__ == "__main__":
    conclude(bug_shows())
