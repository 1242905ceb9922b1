"""What one rank holds of an engine's state at one moment, and what must hold of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from harness.causes import Cause
from harness.causes.state import (
    elements_in_no_slice,
    held_in_another_dtype,
    missing_parameter,
    other_parameter_shape,
    overlapping_slices,
    unknown_parameter,
)
from harness.judge.holders import Holders, Spread
from harness.judge.slices import left_out
from harness.judge.tensors import Tensors, exact, holds, identical
from harness.judge.trace import Figure


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """Flat slices, on the CPU. State that Adam or SGD has not made yet counts as zero."""

    holders: Holders
    masters: dict[str, Tensor]
    moments: dict[str, dict[str, Tensor]]  # by torch's key, then by parameter
    steps: dict[str, Tensor]  # empty for an optimizer that counts none
    # What an optimizer does not keep element by element, by "parameter.key".
    other_state: dict[str, Tensor] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    loss_scale: float = 1.0
    schedule_position: int = 0
    stale: frozenset[str] = frozenset()  # the working weights that were not the masters, rounded

    @property
    def weights(self) -> Spread:
        return Spread(self.holders, self.masters)

    @property
    def flat_moments(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": tensor
            for key, tensors in self.moments.items()
            for name, tensor in tensors.items()
        }

    def parts(self) -> dict[str, Tensors]:
        """All that resuming must restore but the working weights, as findings name it."""
        return {
            "masters": self.masters,
            "moments": self.flat_moments | self.other_state,
            "step": self.steps,
            "buffers": self.buffers,
            "loss scale": {"": torch.tensor(self.loss_scale)},
            "scheduler": {"": torch.tensor(self.schedule_position)},
        }

    def part_figures(self, part: str, actual: "Snapshot", label: str, cause: Cause) -> list[Figure]:
        """Holds that part of `actual` to this one's, exactly."""
        partial = self.holders.partial if part == "masters" else {}
        if part == "moments":
            slices = self.holders.partial.items()
            partial = {f"{name}.{key}": at for key in self.moments for name, at in slices}
        quantity = f"{label} {part}".lstrip()
        return exact(quantity, actual.parts()[part], self.parts()[part], cause, partial)

    def mapped(self, change: Callable[[str, Tensor], Tensor]) -> "Snapshot":
        """With each slice of the masters and moments changed, by the name of its parameter."""

        def of(tensors: Tensors) -> dict[str, Tensor]:
            return {name: change(name, tensor) for name, tensor in tensors.items()}

        moments = {key: of(tensors) for key, tensors in self.moments.items()}
        return replace(self, masters=of(self.masters), moments=moments)

    def only(self, keeps: Callable[[str], bool]) -> "Snapshot":
        """With the optimizer's state of these parameters alone."""
        moments = {
            key: {name: tensor for name, tensor in tensors.items() if keeps(name)}
            for key, tensors in self.moments.items()
        }
        return replace(self, moments=moments)


@dataclass(frozen=True)
class ParameterLayout:
    """The plain model's parameters, as DDP names and shapes them."""

    shapes: dict[str, torch.Size]
    trainable: tuple[str, ...]
    first_names: dict[str, str]  # every name of a parameter -> the one that `shapes` uses

    @classmethod
    def of(cls, model: torch.nn.Module) -> "ParameterLayout":
        parameters = dict(model.named_parameters())
        names = {id(parameter): name for name, parameter in parameters.items()}
        return cls(
            shapes={name: parameter.shape for name, parameter in parameters.items()},
            trainable=tuple(name for name in parameters if parameters[name].requires_grad),
            first_names={
                name: names[id(parameter)]
                for name, parameter in model.named_parameters(remove_duplicate=False)
            },
        )


def misshapen(holders: Holders, layout: ParameterLayout) -> Iterator[tuple[str, Cause]]:
    """The names and shapes that are not DDP's, each with its fault."""
    for name, regions in holders.of.items():
        if name not in layout.first_names:
            yield name, unknown_parameter(name)
            continue
        shape = tuple(layout.shapes[layout.first_names[name]])
        if other := next((region for region in regions if region.shape != shape), None):
            yield name, other_parameter_shape(name, other.shape, expected=shape)


def uncovered(holders: Holders, layout: ParameterLayout) -> Iterator[tuple[str, Cause]]:
    """The parameters whose slices do not make up the whole, once."""
    for name, shape in layout.shapes.items():
        regions = tuple(holders.of.get(name, ()))
        if not regions and shape.numel():
            yield name, missing_parameter(name)
        elif regions and (missing := left_out(regions)):
            yield name, elements_in_no_slice(name, missing, elements=shape.numel())
        elif sum(region.size for region in regions) > shape.numel():
            yield name, overlapping_slices(name)


def dtype_figures(quantity: str, tensors: Tensors, declared: torch.dtype) -> list[Figure]:
    return [
        Figure(quantity, name, 0.0)
        if tensor.dtype == declared
        else holds(quantity, name, False, held_in_another_dtype(str(tensor.dtype), str(declared)))
        for name, tensor in tensors.items()
    ]


def unchanged_figures(before: Snapshot, after: Snapshot, cause: Cause) -> list[Figure]:
    """What a skipped step must leave bit for bit."""
    parts = ("masters", "moments", "step")
    return [figure for part in parts for figure in before.part_figures(part, after, "", cause)]


def was_left_alone(name: str, before: Snapshot, after: Snapshot) -> bool:
    pairs = [(before.masters, after.masters), (before.steps, after.steps)]
    pairs += [(before.moments[key], after.moments.get(key, {})) for key in before.moments]
    return all(identical(new.get(name), old[name]) for old, new in pairs if name in old)
