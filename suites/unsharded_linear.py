"""One pass through a whole linear layer, for a sharded one to be compared with."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from suites.layouts import part_of, small_integers


@dataclass(frozen=True)
class LinearLayouts:
    input: str
    weight: str  # as it is stored: (out, in)
    bias: str
    output: str


class UnshardedLinear:
    def __init__(
        self,
        input_shape: tuple[int, ...],
        out_features: int,
        device: torch.device,
        bias: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        """With a `dtype` its numbers are real ones. Otherwise they are small, exact integers."""

        def drawn(shape: tuple[int, ...], seed: int) -> Tensor:
            if dtype is None:
                return small_integers(shape, seed, device)
            return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(
                device, dtype
            )

        self.input = drawn(input_shape, 0)
        self.weight = drawn((out_features, input_shape[-1]), 1)
        self.bias = drawn((out_features,), 2) if bias else None
        self.output_gradient = drawn((*input_shape[:-1], out_features), 3)

    def module(self) -> nn.Linear:
        """A new layer with a copy of the weights, for a library to shard in place."""
        out_features, in_features = self.weight.shape
        layer = nn.Linear(in_features, out_features, bias=self.bias is not None)
        layer.weight = nn.Parameter(self.weight.clone())
        if self.bias is not None:
            layer.bias = nn.Parameter(self.bias.clone())
        return layer

    def expected(self, layouts: LinearLayouts, rank: int) -> dict[str, Tensor]:
        """The rank's part of the output and of each gradient."""
        layer = self.module()
        features = self.input.clone().requires_grad_()
        output = layer(features)
        leaves = {"input": features, **dict(layer.named_parameters())}
        gradients = torch.autograd.grad(output, list(leaves.values()), self.output_gradient)
        return {"output": part_of(output, layouts.output, rank)} | {
            f"{name} gradient": part_of(gradient, getattr(layouts, name), rank)
            for name, gradient in zip(leaves, gradients, strict=True)
        }


def results_of(output: Tensor, leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    """What a sharded pass computed, under the names that `UnshardedLinear.expected` uses."""
    return {"output": output} | {
        f"{name} gradient": leaf.grad for name, leaf in leaves.items() if leaf.grad is not None
    }
