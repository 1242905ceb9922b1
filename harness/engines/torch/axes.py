"""Tells what each dimension of a model's device meshes is for.

A mesh's names are the script's own choice, so they are not read. The dimensions that FSDP or DDP
reduces over are data-parallel, but for the ranks over which torch's context parallelism has cut
the inputs. Any other dimension along which some weight is sharded splits the model, in one of
three ways:

- The activations enter it as replicas. That is tensor parallelism: its ranks must share samples.
- The other weights are data-parallel over its ranks. So these read their own samples, and it
  holds experts.
- Neither holds, or both do. It is then named by its weights, which are experts if they are stacks
  of matrices, cut between the matrices. But ranks with experts may share their samples, and
  sequence-parallel ones may bring their own. So it is `undecided`, until the supervisor has seen
  what the ranks read.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from harness.engines.torch.readers.placements import is_shard, ranks_along
from harness.topology import Groups

Ranks = tuple[int, ...]


class Observed:
    """What only a running model shows. `compare` notes it here."""

    def __init__(self) -> None:
        self.context: Ranks = ()  # over which torch's context parallelism last cut a batch
        # By the ranks along a dimension, whether the first activation on it was a replica.
        self.enters_replicated: dict[Ranks, bool] = {}
        self._meshes: dict[int, Any] = {}  # held, so that ids stay unique

    def note_activation(self, mesh: Any, placements: Sequence[Any]) -> None:
        if id(mesh) not in self._meshes:
            self._meshes[id(mesh)] = mesh
            for axis, placement in enumerate(placements):
                ranks = ranks_along(mesh, [axis])
                self.enters_replicated.setdefault(ranks, placement.is_replicate())


observed = Observed()


class Placed(NamedTuple):
    """A parameter as it lies before FSDP or DDP takes it."""

    spec: Any  # None for a plain tensor
    data_ranks: Collection[int]  # over which FSDP or DDP reduces its gradient


def groups_of(parameters: Iterable[Placed], pipeline: Ranks) -> tuple[Groups, Ranks]:
    """Returns this rank's groups, and the ranks of them that are undecided."""
    parameters = list(parameters)
    data_ranks = set[int]().union(*(placed.data_ranks for placed in parameters))
    tensor, expert, undecided = set[int](), set[int](), set[int]()
    for ranks, weights in _sharded_over(parameters).items():
        of_others = data_ranks.difference(*(placed.data_ranks for placed, _ in weights))
        is_data_parallel = bool(of_others.intersection(ranks) - {dist.get_rank()})
        has_replicas = observed.enters_replicated.get(ranks, False)
        if has_replicas and not is_data_parallel:
            tensor.update(ranks)
        elif is_data_parallel and not has_replicas:
            expert.update(ranks)
        else:
            (expert if _are_stacks(weights) else tensor).update(ranks)
            undecided.update(ranks)
    groups = Groups(observed.context, tuple(sorted(tensor)), pipeline, tuple(sorted(expert)))
    return groups, tuple(sorted(undecided))


def _sharded_over(parameters: Iterable[Placed]) -> dict[Ranks, list[tuple[Placed, int]]]:
    """By the ranks along a mesh's dimension, the weights that it cuts, each with where."""
    sharded: dict[Ranks, list[tuple[Placed, int]]] = {}
    known: dict[tuple[int, int], Ranks] = {}  # parameters share a few meshes, and indexing is slow
    for placed in parameters:
        for axis, placement in enumerate(placed.spec.placements if placed.spec else ()):
            mesh = placed.spec.mesh
            if is_shard(placement) and mesh.size(axis) > 1:
                if (id(mesh), axis) not in known:
                    known[id(mesh), axis] = ranks_along(mesh, [axis])
                sharded.setdefault(known[id(mesh), axis], []).append((placed, placement.dim))
    return sharded


def _are_stacks(weights: Sequence[tuple[Placed, int]]) -> bool:
    """Stacked biases may lie beside the stacked matrices."""
    has_matrices = any(len(placed.spec.shape) == 3 for placed, _ in weights)
    return has_matrices and all(dimension == 0 for _, dimension in weights)
