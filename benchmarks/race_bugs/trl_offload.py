"""TRL's activation offloading, which copies saved tensors to the host on a side stream."""

import argparse

import torch
from common import STEPS, WIDTH, import_alone, network
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--side-stream", action="store_true", help="compute off the default stream")
parser.add_argument("--shift-labels", action="store_true", help="save a view with an offset")
args = parser.parse_args()
offloading = import_alone("trl.models.activation_offloading").OffloadActivations()

if args.side_stream:
    torch.cuda.set_stream(torch.cuda.Stream())
model = network()


def step() -> None:
    labels = torch.randint(WIDTH, (257,), device="cuda")
    labels = labels[1:] if args.shift_labels else labels[:-1]
    # TRL's trainer too runs both passes in this context.
    with offloading:
        loss = nn.functional.cross_entropy(model(torch.randn(256, WIDTH, device="cuda")), labels)
        loss.backward()


for _ in range(STEPS):
    step()
