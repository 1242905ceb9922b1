"""One build of a model, for the probes to run."""

import copy
import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from harness.workload.buffers import load_buffers
from harness.workload.model import Model
from harness.workload.objective import cast_floats

# As a step would move them: a teacher that follows its student starts as its copy.
NUDGE = 1e-3
# Of a larger gradient only a sketch is kept, so that probing needs little more than the weights.
SKETCH_ELEMENTS = 2**16


class FirstPass(NamedTuple):
    loss: Tensor
    gradients: dict[str, Tensor]  # of the parameters that got one, or their sketches
    buffers: list[Tensor]  # afterwards


class Specimen:
    def __init__(
        self,
        model: Model,
        module: nn.Module,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.module = module.to(device) if dtype == torch.float32 else module.to(device, dtype)
        self.trainable = {n: p for n, p in module.named_parameters() if p.requires_grad}
        for parameter in () if model.is_built_in else self.trainable.values():
            parameter.data = parameter.data + NUDGE
        self.first_buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        self._model, self._device, self._dtype = model, device, dtype
        self._objective = model.objective(device, dtype)
        self._sketches: dict[str, Tensor] = {}
        for name, parameter in self.trainable.items():
            if parameter.numel() > SKETCH_ELEMENTS:
                hook = functools.partial(_sketch, self._sketches, name)
                parameter.register_post_accumulate_grad_hook(hook)

    def loss(self, position: int = 0, afresh: bool = True) -> Tensor:
        """Of the batch at this position. `afresh` first undoes what passes did to the buffers."""
        if afresh:
            load_buffers(self.module, self.first_buffers)
        (batch,) = copy.deepcopy(self._model.batches_on(self._device, [position]))
        if self._dtype != torch.float32:
            batch = cast_floats(batch, self._dtype)
        return self._objective(self.module, batch)

    def gradients_of(self, loss: Tensor) -> dict[str, Tensor]:
        loss.backward()
        gradients = {name: p.grad for name, p in self.trainable.items() if p.grad is not None}
        gradients |= self._sketches
        self.module.zero_grad()
        self._sketches.clear()
        return gradients

    def first_pass(self, loss: Tensor) -> FirstPass:
        buffers = [buffer.clone() for buffer in self.module.buffers()]
        return FirstPass(loss.detach(), self.gradients_of(loss), buffers)

    def passes_within(self, elements: int, fewest: int, most: int) -> int:
        """Many of a small model, and few of a large one."""
        own = sum(parameter.numel() for parameter in self.module.parameters())
        return min(max(elements // max(own, 1), fewest), most)


def _sketch(sketches: dict[str, Tensor], name: str, parameter: Tensor) -> None:
    if parameter.grad is not None and not parameter.grad.is_sparse:
        flat, parameter.grad = parameter.grad.reshape(-1), None
        sample = flat[:: len(flat) // SKETCH_ELEMENTS | 1]
        sketch = torch.cat([sample, torch.stack(flat.aminmax())])
        sketches[name] = sketches[name] + sketch if name in sketches else sketch
