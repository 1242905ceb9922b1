"""The forward passes that go into the next step's gradient."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from harness.scripts.blobs import digest_of
from harness.scripts.records import Pass
from harness.scripts.watching.inputs import data_in, main_of, samples_of, tensors_in
from harness.scripts.watching.loaders import Loaders
from harness.scripts.watching.models import Model


@dataclass(eq=False)
class OpenPass:
    record: Pass
    model: Model | None
    device: torch.device
    random_state: str
    is_used: bool = False  # a backward pass has reached its output
    has_ended: bool = False

    def use(self) -> None:
        if not self.is_used and (state := _random_state(self.device)) != self.random_state:
            self.record.random_state = state
        self.is_used = True


class Passes:
    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        self._open: list[OpenPass] = []
        self._frozen: list[OpenPass] = []
        # By model, what was given the samples of the pass that is under way.
        self._readers: dict[tuple[Model | None, bool], object] = {}

    @property
    def has_gradient(self) -> bool:
        return any(each.is_used and not each.record.is_cleared for each in self._open)

    def begin(self, called: object, model: Model | None, inputs: Any) -> OpenPass:
        """A script that calls its layers one by one gives the samples to the first."""
        data = data_in(inputs)
        kind = model, getattr(called, "training", True)  # an evaluation may take another way in
        reads = bool(data) and self._readers.setdefault(kind, called) is called
        record = Pass(
            digest="".join(digest_of(tensor) for _, tensor in data),
            samples=samples_of(data) if reads else None,
            draw=self._loaders.take(main_of(data)) if reads else None,
            batch_norm=_batch_norm(model.root) if model and reads else "",
        )
        device = next((tensor.device for _, tensor in tensors_in(inputs)), torch.device("cpu"))
        self._open.append(OpenPass(record, model, device, _random_state(device)))
        return self._open[-1]

    def end(self, own: OpenPass, output: Any) -> None:
        def backward_reached(_: object) -> None:
            own.use()
            for each in frozen:
                each.is_used = True

        own.has_ended = True
        results = [tensor for _, tensor in tensors_in(output) if tensor.grad_fn is not None]
        # A model's frozen first layers are part of the pass that their output goes into.
        frozen = [each for each in self._frozen if each.model is own.model] if results else []
        self._frozen = [each for each in self._frozen if each not in frozen]
        for tensor in results:
            tensor.register_hook(backward_reached)
        if not results:
            self._frozen.append(own)

    def note_backward(self) -> None:
        for each in self._open:
            if each.model is None and not each.has_ended:
                each.use()

    def clear(self, models: list[Model]) -> None:
        for each in self._open:
            each.record.is_cleared |= each.is_used and each.model in (*models, None)

    def take(self) -> list[Pass]:
        used = [each.record for each in self._open if each.is_used]
        self._open, self._frozen, self._readers = [], [], {}
        return used


def _batch_norm(root: nn.Module) -> str:
    layers = [m for m in root.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    layers = [layer for layer in layers if layer.training or layer.running_mean is None]
    if not layers:
        return ""
    return "synced" if all(isinstance(layer, nn.SyncBatchNorm) for layer in layers) else "own"


def _random_state(device: torch.device) -> str:
    on_device = digest_of(torch.cuda.get_rng_state(device)) if device.type == "cuda" else ""
    return digest_of(torch.get_rng_state()) + on_device
