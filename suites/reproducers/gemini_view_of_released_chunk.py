"""Gemini frees the memory behind a slice of a parameter that the backward pass still needs."""

from verdict import conclude

import torch

from colossalai_on_cpu import run
from gemini_on_cpu import backward, boost, ones


class AboutToReadFreedMemory(Exception):
    """Stops the backward pass short of a segmentation fault."""


class Scaled(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.factors = torch.nn.Parameter(torch.ones(4))
        self.head = ones()

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        factor = self.factors[0]
        product = factor * features.requires_grad_()

        def before_the_product_is_differentiated(gradient: torch.Tensor) -> None:
            if factor.untyped_storage().nbytes() == 0:
                raise AboutToReadFreedMemory

        product.register_hook(before_the_product_is_differentiated)
        return self.head(product)


def bug_shows(rank: int, world_size: int) -> bool:
    try:
        backward(*boost(Scaled()))
    except AboutToReadFreedMemory:
        print("expected memory behind the slice that the backward pass reads, got none")
        return True
    print("expected memory behind the slice that the backward pass reads, and got it")
    return False


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
