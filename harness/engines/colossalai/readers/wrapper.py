"""What ColossalAI's optimizer wrappers have in common: masters, and a loss scale of their own."""

import copy
from typing import Any

from torch import nn

from harness.engines.reader import ModelReader, Tensors


class WrapperReader(ModelReader):
    def __init__(self, model: nn.Module, optimizer: Any, scaling: Any) -> None:
        """`scaling` is the object that holds the wrapper's `grad_scaler`, in fp16."""
        super().__init__(model, optimizer.unwrap())
        self.wrapper = optimizer
        self._scaling = scaling if hasattr(scaling, "grad_scaler") else None

    def restorable(self) -> dict[str, Tensors]:
        """By part, the live tensors that its checkpoints are known to lose."""
        return {"masters": {span.name: span.at_rest for span in self.spans()}}

    def loss_scale(self) -> float:
        return self._scaling.loss_scale if self._scaling else 1.0

    def set_aside(self) -> dict[str, Any]:
        kept = {
            part: {name: tensor.data.clone() for name, tensor in live.items()}
            for part, live in self.restorable().items()
        }
        if self._scaling:
            kept["loss scale"] = copy.deepcopy(self._scaling.grad_scaler)
        return kept

    def put_back(self, part: str, kept: Any) -> None:
        if part == "loss scale" and self._scaling:
            self._scaling.grad_scaler = copy.deepcopy(kept)
            return
        for name, live in self.restorable()[part].items():
            live.data = live.data.to(kept[name].dtype).copy_(kept[name])

    def moments(self) -> Tensors:
        return {
            f"{span.name}.{key}": value
            for span in self.spans()
            for key, value in self.optimizer.state.get(span.stepped, {}).items()
            if key != "step"
        }
