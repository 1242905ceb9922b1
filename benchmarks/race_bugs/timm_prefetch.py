"""Training on batches that timm copies to the GPU on a side stream."""

import torch
from common import import_alone
from torch import nn

UNUSED = ["timm.data.dataset", "timm.data.scheduled_sampler", "timm.data.transforms_factory"]
loader = import_alone("timm.data.loader", UNUSED)

images = torch.randint(256, (6, 4, 3, 8, 8), dtype=torch.uint8).pin_memory()
labels = torch.randint(10, (6, 4)).pin_memory()
model = nn.Sequential(nn.Flatten(), nn.Linear(192, 10)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def step(batch: torch.Tensor, targets: torch.Tensor) -> None:
    nn.functional.cross_entropy(model(batch), targets).backward()
    optimizer.step()
    optimizer.zero_grad()


for batch, targets in loader.PrefetchLoader(list(zip(images, labels, strict=True))):
    step(batch, targets)
