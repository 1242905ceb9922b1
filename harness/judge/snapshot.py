"""An engine's whole state at one moment, and what must hold of it at any moment."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from harness.judge.tensors import Dtypes, Tensors, checksums, exact, holds, identical, rounded
from harness.judge.trace import Figure


@dataclass(frozen=True)
class Snapshot:
    """Copies on the CPU. Optimizer state that the engine has not made yet counts as zero."""

    masters: dict[str, Tensor]
    moments: dict[str, dict[str, Tensor]]  # by torch's key, then by parameter
    steps: dict[str, Tensor]  # empty for an optimizer that counts none
    working: dict[str, Tensor]
    buffers: dict[str, Tensor]
    loss_scale: float
    schedule_position: int

    @property
    def flat_moments(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": tensor
            for key, tensors in self.moments.items()
            for name, tensor in tensors.items()
        }

    def parts(self) -> dict[str, Tensors]:
        """Everything that resuming must restore, by the names that findings use."""
        return {
            "working weights": self.working,
            "masters": self.masters,
            "moments": self.flat_moments,
            "step": self.steps,
            "buffers": self.buffers,
            "loss scale": {"": torch.tensor(self.loss_scale)},
            "scheduler": {"": torch.tensor(self.schedule_position)},
        }

    def cut(self, spans: Mapping[str, slice]) -> "Snapshot":
        """Views of these stretches of the flattened masters and moments."""

        def of(tensors: Tensors) -> dict[str, Tensor]:
            return {name: tensors[name].reshape(-1)[span] for name, span in spans.items()}

        moments = {key: of(tensors) for key, tensors in self.moments.items()}
        return replace(self, masters=of(self.masters), moments=moments)

    def checksums(self) -> dict[tuple[str, str], int]:
        """Of the parts that every rank must hold alike."""
        return {
            (part, name): value
            for part, tensors in self.parts().items()
            if part not in ("working weights", "buffers")
            for name, value in checksums(tensors).items()
        }


@dataclass(frozen=True)
class Layout:
    """The plain model's parameters, as DDP names and shapes them."""

    shapes: dict[str, torch.Size]
    trainable: tuple[str, ...]
    first_names: dict[str, str]  # every name of a parameter -> the one that `shapes` uses

    @classmethod
    def of(cls, model: torch.nn.Module) -> "Layout":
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


def layout_faults(snapshot: Snapshot, layout: Layout) -> list[Figure]:
    """The names and shapes that are not DDP's. Nothing else can be compared until there is none."""
    faults = [(name, "is missing") for name in layout.shapes if name not in snapshot.masters]
    for tensors in (snapshot.masters, snapshot.working, *snapshot.moments.values()):
        for name, tensor in tensors.items():
            if name not in layout.first_names:
                faults.append((name, "is no parameter of the plain model"))
            elif tensor.shape != (shape := layout.shapes[layout.first_names[name]]):
                faults.append((name, f"has the shape {tuple(tensor.shape)}, not {tuple(shape)}"))
    return [holds("names and shapes", name, False, f"{name} {fault}") for name, fault in faults]


def dtype_figures(quantity: str, tensors: Tensors, declared: torch.dtype) -> list[Figure]:
    return [
        Figure(quantity, name, 0.0)
        if tensor.dtype == declared
        else holds(quantity, name, False, f"held in {tensor.dtype}, not {declared}")
        for name, tensor in tensors.items()
    ]


def working_figures(snapshot: Snapshot, layout: Layout, dtypes: Dtypes) -> list[Figure]:
    """A rank's working weights are the masters, rounded."""
    masters = {name: snapshot.masters[layout.first_names[name]] for name in snapshot.working}
    cause = "the forward pass reads a copy that is not the masters', rounded"
    return [
        figure._replace(tensor=layout.first_names[figure.tensor])
        for figure in exact("working weights", snapshot.working, rounded(masters, dtypes), cause)
    ]


def unchanged_figures(before: Snapshot, after: Snapshot, cause: str) -> list[Figure]:
    """What a skipped step must leave bit for bit."""
    return [
        *exact("masters", after.masters, before.masters, cause),
        *exact("moments", after.flat_moments, before.flat_moments, cause),
        *exact("step", after.steps, before.steps, cause),
    ]


def was_skipped(before: Snapshot, after: Snapshot) -> bool:
    return all(was_left_alone(name, before, after) for name in before.masters)


def was_left_alone(name: str, before: Snapshot, after: Snapshot) -> bool:
    pairs = [(before.masters, after.masters), (before.steps, after.steps)]
    pairs += [(before.moments[key], after.moments[key]) for key in before.moments]
    return all(identical(new[name], old[name]) for old, new in pairs if name in old)
