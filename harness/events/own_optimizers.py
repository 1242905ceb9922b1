"""Finds the steps that are more than what an optimizer of torch's makes of `.grad`.

An optimizer of the script's own may reduce the gradients itself, or take them from elsewhere. And
a script may step only a part of a parameter on each rank, and gather the parts afterwards.
"""

import dataclasses
import itertools
from collections.abc import Collection

from msgspec.structs import replace

from harness.events.records import OptimizerStepped, Parts
from harness.events.steps import Step


def with_averaging(steps: list[Step]) -> list[Step]:
    """Finds the parameters whose gradient the script's own optimizer reduces over the ranks.

    Their replicas get different gradients, and move. They end on the same weights, or the step has
    at least called a collective.
    """

    def is_averaged(step: Step, name: str) -> bool:
        optimizer = step.groups[name][0].optimizer
        return (
            optimizer.torch_class is None
            and bool(step.gradients.unequal_replicas(name))
            and not step.is_partial(name)
            and (
                not step.after.unequal_replicas(name)
                or (optimizer.communicates and not step.before.unequal_replicas(name))
            )
        )

    averaged = {s: frozenset(n for n in s.gradients if is_averaged(s, n)) for s in steps}
    if not any(_moves(step, name) for step, names in averaged.items() for name in names):
        return steps
    return [dataclasses.replace(step, averaged=names) for step, names in averaged.items()]


def _moves(step: Step, name: str) -> bool:
    return step.after.digests(name) != step.before.digests(name)


def with_unseen_gradients(steps: list[Step]) -> list[Step]:
    """An optimizer of the script's that moves weights without a gradient has it from elsewhere."""

    def lacking(step: Step) -> list[str]:
        return [
            name
            for name, groups in step.groups.items()
            if groups[0].optimizer.torch_class is None and name not in step.gradients
        ]

    if not any(_moves(step, name) for step in steps for name in lacking(step)):
        return steps
    return [
        dataclasses.replace(step, stepped=[_unseen(event, lacking(step)) for event in step.stepped])
        for step in steps
    ]


def with_later_gathers(steps: list[Step]) -> list[Step]:
    """Finds the parameters whose replicas differ as each step ends, and agree as the next begins.

    What the next step begins with is then the step's result. It is not known after a launch's last
    step. This is not for a baseline, whose next step begins with the command's weights.
    """
    if any(set(step.process.engines) - {"DDP"} for step in steps):
        return steps
    following = {step: after for step, after in itertools.pairwise(steps) if not after.resumes}
    names = {n for step in following for n in step.after if step.after.unequal_replicas(n)}
    names = {
        name
        for name in names
        if all(name in step.before and not step.before.unequal_replicas(name) for step in steps)
    }
    if not names:
        return steps

    def finished(event: OptimizerStepped, step: Step) -> OptimizerStepped:
        source: Parts = event.before
        if step in following:
            source = following[step].before.by_rank[event.rank]
        after = event.after | {name: source[name] for name in names if name in event.after}
        return _unseen(replace(event, after=after), names, is_unfinished=step not in following)

    return [
        dataclasses.replace(step, stepped=[finished(event, step) for event in step.stepped])
        for step in steps
    ]


def _unseen(
    event: OptimizerStepped, names: Collection[str], is_unfinished: bool = False
) -> OptimizerStepped:
    """The event without these parameters' gradients and replays, which say nothing."""
    unseen = set(names)
    further_groups = [
        replace(
            group,
            optimizer=replace(group.optimizer, gradients="unseen"),
            is_unfinished=is_unfinished or group.is_unfinished,
        )
        for group in event.groups
    ]
    return replace(
        event,
        groups=[*event.groups, *further_groups],
        group_of={
            name: index + len(event.groups) if name in unseen else index
            for name, index in event.group_of.items()
        },
        gradients={name: g for name, g in event.gradients.items() if name not in unseen},
        updates={name: update for name, update in event.updates.items() if name not in unseen},
        to_replay_whole=event.to_replay_whole - unseen,
    )
