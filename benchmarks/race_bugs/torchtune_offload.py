"""torchtune's activation offloading, with a saved tensor that outlives the node that unpacks it."""

import argparse

import torch
from common import STEPS, WIDTH, import_alone, network
from torch.utils.checkpoint import checkpoint

UNUSED = ["torchao", "torchao.dtypes.nf4tensor", "torchtune.modules", "torchtune.utils"]

parser = argparse.ArgumentParser()
parser.add_argument("--through", choices=["gradient", "checkpoint"], required=True)
args = parser.parse_args()
module = import_alone("torchtune.training._activation_offloading", UNUSED)
module.NF4Tensor = type("NeverUsed", (), {})
module.torchao.__version__ = "0.7.0"


class GradientInForward(torch.autograd.Function):
    """As fused losses do, it computes its gradient early, and its backward pass hands that on."""

    @staticmethod
    def forward(context: torch.autograd.function.FunctionCtx, x: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(2 * x)
        return x.square().sum()

    @staticmethod
    def backward(context: torch.autograd.function.FunctionCtx, _: torch.Tensor) -> torch.Tensor:
        return context.saved_tensors[0]


model = network()
offloading = module.OffloadActivations(use_streams=True, max_fwd_stash_size=1)


def step() -> None:
    x = torch.randn(256, WIDTH, device="cuda")
    with offloading:
        if args.through == "gradient":
            loss = GradientInForward.apply(model(x)) + model(x).square().sum()
        else:
            for block in model:
                x = checkpoint(block, x, use_reentrant=False)
            loss = x.square().mean()
    loss.backward()


for _ in range(STEPS):
    step()
