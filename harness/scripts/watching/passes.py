"""Keeps the forward passes that go into the next step's gradient."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from harness.engines.layout_protocol import Chunks
from harness.events.records import Batch, ForwardPass, Samples
from harness.events.samples import data_in, main_input, samples_of, tensors_in
from harness.events.tensors import digest_of
from harness.scripts.watching.loaders import Loaders
from harness.scripts.watching.models import Model

BatchNorm = Literal["", "local", "synced"]


@dataclass(eq=False, kw_only=True)
class OpenPass:
    """A forward pass since the last step. Its fields are explained at `ForwardPass`."""

    model: Model | None
    device: torch.device
    digest: str
    random_state_before: str
    micro_batch: int = 0
    samples: Samples | None = None
    batch: Batch | None = None
    batch_norm: BatchNorm = ""
    random_state: str = ""
    is_training: bool = True
    has_ended: bool = False
    is_used: bool = False  # a backward pass has reached its output
    is_cleared: bool = False
    takes_activations: bool = False

    def use(self) -> None:
        if not self.is_used and (state := _random_state(self.device)) != self.random_state_before:
            self.random_state = state
        self.is_used = True

    def record(self) -> ForwardPass:
        return ForwardPass(
            digest=self.digest,
            micro_batch=self.micro_batch,
            samples=self.samples,
            batch=self.batch,
            batch_norm=self.batch_norm,
            random_state=self.random_state,
            is_cleared=self.is_cleared,
            takes_activations=self.takes_activations,
        )


class Passes:
    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        self._open: list[OpenPass] = []
        self._frozen: list[OpenPass] = []  # whose output needs no gradient
        # By model and mode, the module or function that was given the samples in this step.
        self._entry_points: dict[tuple[Model | None, bool], object] = {}
        # How often the step has called each module or function at which a micro-batch begins.
        self._calls: dict[int, int] = {}
        self.micro_batch = 0  # the number of the latest

    @property
    def next_micro_batch(self) -> int:
        return next(iter(self._calls.values()), 0)

    def count_call(self, called: object, model: Model | None) -> None:
        """A micro-batch begins at the first module that trains, and anew at a pipeline's chunks."""
        trains = not (model and model.is_frozen)
        is_a_chunk = model is not None and isinstance(model.root, Chunks)
        if trains and (is_a_chunk or not self._calls or id(called) in self._calls):
            self.micro_batch = self._calls.get(id(called), 0)
            self._calls[id(called)] = self.micro_batch + 1

    @property
    def has_gradient(self) -> bool:
        return any(forward.is_used and not forward.is_cleared for forward in self._open)

    def begin(self, called: object, model: Model | None, inputs: Any) -> OpenPass:
        """A script that calls its layers one by one gives the samples to the first."""
        data = data_in(inputs)
        device = next((tensor.device for _, tensor in tensors_in(inputs)), torch.device("cpu"))
        forward = OpenPass(
            model=model,
            device=device,
            micro_batch=self.micro_batch,
            digest="".join(digest_of(tensor) for _, tensor in data),
            random_state_before=_random_state(device),
            takes_activations=any(tensor.requires_grad for _, tensor in tensors_in(inputs)),
        )
        forward.is_training = getattr(called, "training", True)
        way_in = model, forward.is_training  # an evaluation may take another
        if data and self._entry_points.setdefault(way_in, called) is called:
            forward.samples = samples_of(data)
            forward.batch = self._loaders.take(main_input(data))
            forward.batch_norm = _batch_norm(model.root) if model else ""
        self._open.append(forward)
        return forward

    def end(self, forward: OpenPass, output: Any) -> None:
        forward.has_ended = True
        results = [tensor for _, tensor in tensors_in(output) if tensor.grad_fn is not None]
        if not results:
            self._frozen.append(forward)
            return
        # A model's frozen first layers are part of the pass that their output goes into.
        first_layers = [frozen for frozen in self._frozen if frozen.model is forward.model]
        self._frozen = [frozen for frozen in self._frozen if frozen.model is not forward.model]

        def backward_reached(gradient: object) -> None:
            forward.use()
            for frozen in first_layers:
                frozen.is_used = True

        for tensor in results:
            tensor.register_hook(backward_reached)

    def note_backward(self) -> None:
        """For a compiled function that runs the backward pass before it returns."""
        for forward in self._open:
            if forward.model is None and not forward.has_ended:
                forward.use()

    def clear(self, models: list[Model]) -> None:
        for forward in self._open:
            if forward.is_used and (forward.model is None or forward.model in models):
                forward.is_cleared = True

    def take(self) -> list[ForwardPass]:
        used = [forward for forward in self._open if forward.is_used]
        if not used:
            # A pipeline's stage may be frozen, or start its backward pass behind its output.
            used = [forward for forward in self._open if forward.is_training]
        self._open, self._frozen, self._entry_points = [], [], {}
        self._calls, self.micro_batch = {}, 0
        return [forward.record() for forward in used]


def _batch_norm(root: nn.Module) -> BatchNorm:
    layers = [m for m in root.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    layers = [layer for layer in layers if layer.training or layer.running_mean is None]
    if not layers:
        return ""
    return "synced" if all(isinstance(layer, nn.SyncBatchNorm) for layer in layers) else "local"


def _random_state(device: torch.device) -> str:
    on_device = digest_of(torch.cuda.get_rng_state(device)) if device.type == "cuda" else ""
    return digest_of(torch.get_rng_state()) + on_device
