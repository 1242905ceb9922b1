"""ZeroRedundancyOptimizer, under which each rank steps whole parameters of its own."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from harness.engines.reader import ModelReader, Span


class ZeroRedundancyReader(ModelReader):
    def __init__(
        self, model: nn.Module, optimizer: Any, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        # Not through consolidate_state_dict, which also copies settings to the local optimizer.
        super().__init__(model, optimizer.optim, scaler)

    def spans(self) -> Iterable[Span]:
        own = {tensor for group in self.optimizer.param_groups for tensor in group["params"]}
        return (span for span in super().spans() if span.stepped in own)
