"""Pinned memory, which a build of torch without CUDA cannot allocate."""

import torch

from harness.engines.standins import stand_in


@stand_in("pinned memory")
def install() -> None:
    # A copy, as the real one is: whoever goes on with the unpinned tensor must be found out.
    torch.Tensor.pin_memory = lambda self, device=None: self.clone()  # type: ignore[method-assign]
