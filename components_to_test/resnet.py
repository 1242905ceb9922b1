"""A residual convolutional network with batch norm."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from components_to_test.batches import LabelledFeatures, train_and_test_loaders
from components_to_test.checkpointing import checkpoint_activations
from components_to_test.registry import Components, non_distributed_component_funcs
from components_to_test.weights import perturb_weights

IMAGE_SHAPE = (3, 5, 5)
CHANNELS = 5
CLASSES = 7


def normalized_convolution(in_channels: int) -> nn.Sequential:
    return nn.Sequential(
        # Batch norm cancels a bias, whose gradient would then be nothing but rounding.
        nn.Conv2d(in_channels, CHANNELS, kernel_size=3, padding=1, bias=False),
        nn.BatchNorm2d(CHANNELS),
        nn.GELU(),
    )


class ResidualBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch = normalized_convolution(CHANNELS)

    def forward(self, images: Tensor) -> Tensor:
        return images + self.branch(images)


def build(checkpoint: bool = False) -> nn.Module:
    stem = normalized_convolution(IMAGE_SHAPE[0])
    block = ResidualBlock()
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNELS, CLASSES))
    model = nn.Sequential(stem, block, head)
    perturb_weights(model)
    if checkpoint:
        checkpoint_activations(block)
    return model


@non_distributed_component_funcs.register(name="resnet")
def components() -> Components:
    """Batch norm: running statistics that are lost, cast, or shared between ranks by mistake."""
    train, test = train_and_test_loaders(LabelledFeatures(IMAGE_SHAPE, CLASSES))
    return build, train, test, torch.optim.Adam, cross_entropy
