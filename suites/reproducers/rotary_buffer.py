"""What the reproducers of rounded buffers share."""

import torch
from torch import Tensor, nn

FREQUENCY = 0.01
DISTANCE = 100_000


class Rotary(nn.Linear):
    """Gives the angle between two distant tokens, computed in fp32 as transformers does."""

    inv_freq: Tensor

    def __init__(self) -> None:
        super().__init__(2, 2)
        self.register_buffer("inv_freq", torch.tensor(FREQUENCY), persistent=False)

    def forward(self, distance: Tensor) -> Tensor:
        return distance * self.inv_freq.float()


def angle_is_wrong(model: nn.Module) -> bool:
    angle = model(torch.tensor(DISTANCE, device=next(model.parameters()).device)).item()
    print(f"expected an angle of {FREQUENCY * DISTANCE:.2f} radians, actual {angle:.2f}")
    return abs(angle - FREQUENCY * DISTANCE) > 0.01
