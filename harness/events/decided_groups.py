"""Settles, by what the ranks read, the groups that their layout has left undecided.

A layout may know that some ranks split the weights, but not whether they share their samples, as
tensor-parallel ranks do, or bring their own, as those with experts mostly do.
"""

from collections.abc import Callable, Mapping

from harness.events.records import Process, StepBegan
from harness.topology import Groups


def decided_groups(
    began: Mapping[int, StepBegan], read_the_same: Callable[[int, int], bool]
) -> dict[int, Groups]:
    """Only a pipeline's first stage can tell, since the others read activations."""
    alike = [
        read_the_same(rank, other)
        for rank, event in began.items()
        if event.process.groups.pipeline[:1] in ((), (rank,))
        if any(forward.digest for forward in event.passes)
        for other in event.process.undecided
        if other != rank and other in began
    ]
    if not alike:
        return {rank: event.process.groups for rank, event in began.items()}
    return {rank: _decided(rank, event.process, all(alike)) for rank, event in began.items()}


def _decided(rank: int, process: Process, share_samples: bool) -> Groups:
    groups, undecided = process.groups, set(process.undecided)
    if share_samples:
        return groups._replace(tensor=tuple(sorted({*groups.tensor, *undecided})))
    tensor = tuple(other for other in groups.tensor if other == rank or other not in undecided)
    return groups._replace(tensor=tensor if len(tensor) > 1 else ())
