"""Infers which ranks work together, from the tensors that they hold and the samples that they read.

Ranks are of one pipeline stage if they hold parts of the same layer. Within a stage, ranks that
hold different shards make up one copy of it. Those of a copy that read the same samples are
tensor-parallel, and the others expert-parallel. Later stages read no samples, so they are taken to
be arranged as the first is.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from harness.events.steps import Step
from harness.topology import Groups


class Holdings(NamedTuple):
    """What one rank holds."""

    shards: Mapping[str, str]  # by its own name of a tensor, a name that only replicas share
    layers: frozenset[str]  # the tensors of the whole model of which it has any part
    depth: float = 0.0  # where these lie in the model
    has_experts: bool = True  # it may have whole matrices that others of its stage lack


def infer_groups(step: Step, holdings: Mapping[int, Holdings]) -> dict[int, Groups]:
    """An axis that a library has described stays as it is."""

    def are_one_stage(rank: int, other: int) -> bool:
        if step.topology.groups[rank].pipeline:
            return step.topology.place(rank).pipeline == step.topology.place(other).pipeline
        if (rank in step.losses) != (other in step.losses):
            return False
        shared = holdings[rank].layers & holdings[other].layers
        return rank in step.losses or bool(shared) or _have_the_same_tokens(step, rank, other)

    def are_replicas(rank: int, other: int) -> bool:
        ours, theirs = holdings[rank].shards, holdings[other].shards
        if step.began[rank].first_names.keys() != step.began[other].first_names.keys():
            return False
        return all(ours[name] == theirs[name] for name in ours.keys() & theirs.keys())

    stages = _classes(step.ranks, are_one_stage)
    stages.sort(key=lambda ranks: (ranks[0] in step.losses, holdings[ranks[0]].depth))
    first = stages[0]
    # Otherwise, ranks with other shards and other samples gather their weights, as under FSDP.
    has_experts = any(holdings[rank].has_experts for rank in step.ranks)
    inferred = dict.fromkeys(step.ranks, Groups())
    for copy in zip(*_classes(first, are_replicas), strict=False):
        tensor_groups = _classes(copy, step.read_the_same)
        expert_groups = list(zip(*tensor_groups, strict=False)) if has_experts else []
        for axis, groups in (("tensor", tensor_groups), ("expert", expert_groups)):
            for group, stage in ((group, stage) for group in groups for stage in stages):
                if len(group) > 1 and len(stage) == len(first):
                    ranks = tuple(stage[first.index(rank)] for rank in group)
                    inferred |= {rank: inferred[rank]._replace(**{axis: ranks}) for rank in ranks}
    for index in range(max(map(len, stages))) if len(stages) > 1 else ():
        pipeline = tuple(stage[index % len(stage)] for stage in stages)
        inferred |= {rank: inferred[rank]._replace(pipeline=pipeline) for rank in pipeline}
    return {
        rank: Groups(*(known or guess for known, guess in zip(groups, inferred[rank], strict=True)))
        for rank, groups in step.topology.groups.items()
    }


def _have_the_same_tokens(step: Step, rank: int, other: int) -> bool:
    """Stages may all be given the tokens, so they must also name their tensors alike."""
    names = step.began[rank].first_names.keys() == step.began[other].first_names.keys()
    return names and step.read_the_same(rank, other)


def _classes(ranks: Sequence[int], are_alike: Callable[[int, int], bool]) -> list[list[int]]:
    classes: list[list[int]] = []
    for rank in ranks:
        alike = next((known for known in classes if are_alike(rank, known[0])), None)
        if alike is None:
            classes.append([rank])
        else:
            alike.append(rank)
    return classes
