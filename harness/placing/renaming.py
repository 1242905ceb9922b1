"""Gives each distinct tensor of a recording a name of its own, so that a name means replicas."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from harness.events.recording import Recording
from harness.events.records import OptimizerStepped, StepBegan
from harness.events.steps import Step
from harness.placing.groups import Holdings, infer_groups
from harness.placing.held import Held, shapes_in

# By rank, and by the rank's own name of a tensor.
Names = Mapping[int, Mapping[str, str]]
Event = TypeVar("Event", StepBegan, OptimizerStepped)

# The fields that are sets of parameters' names, or have these as their keys.
NAMED_FIELDS = {
    StepBegan: ("with_gradient", "initial_weights", "loaded", "altered", "left"),
    OptimizerStepped: (
        "group_of",
        "before",
        "after",
        "gradients",
        "state_before",
        "state_after",
        "updates",
        "to_replay_whole",
        "shard_shapes",
        "changed",
        "copied",
        "copy_names",
    ),
}


def names_by_rank(named: Iterable[tuple[list[Held], str]]) -> Names:
    names: dict[int, dict[str, str]] = {}
    for replicas, name in named:
        for held in replicas:
            for rank in held.ranks:
                names.setdefault(rank, {})[held.name] = name
    return dict(sorted(names.items()))


def renamed(
    run: Recording,
    names: Names,
    holdings: Mapping[int, Holdings] | None = None,
    placed: frozenset[str] = frozenset(),
) -> Recording:
    """Tensors without a new name are left out. The ranks' groups are inferred."""
    first = (run.taken or run.steps)[0]
    if holdings is None:
        holdings = {rank: Holdings(new, frozenset(new.values())) for rank, new in names.items()}
    groups = infer_groups(
        first, {r: holdings.get(r, Holdings({}, frozenset())) for r in first.ranks}
    )

    def events(step: Step) -> Iterator[StepBegan | OptimizerStepped]:
        for rank, began in step.began.items():
            new = names.get(rank, {})
            yield replace(
                with_names(began, new),
                process=replace(began.process, groups=groups[rank], undecided=()),
                working=[_renamed(parts, new) for parts in began.working],
                first_names={new[name]: new[name] for name in began.first_names if name in new},
            )
        yield from (with_names(event, names.get(event.rank, {})) for event in step.stepped)

    run = until_another_layout(run, is_placed=True)
    return run.rewritten((event for step in run.steps for event in events(step)), placed)


def with_names(event: Event, new: Mapping[str, str]) -> Event:
    fields = {field: _renamed(getattr(event, field), new) for field in NAMED_FIELDS[type(event)]}
    return replace(event, **fields)


def _renamed(named: Any, new: Mapping[str, str]) -> Any:
    if isinstance(named, frozenset):
        return frozenset(new[name] for name in named if name in new)
    return {new[name]: value for name, value in named.items() if name in new}


def until_another_layout(run: Recording, is_placed: bool = False) -> Recording:
    """Ends the recording before a launch that cuts its tensors otherwise by hand."""
    first = run.steps[0]
    shapes = set(shapes_in([first]))
    for step in run.steps:
        if not (step.resumes and step.process.is_new_launch):
            continue
        now = set(shapes_in([step]))
        is_reshaped = any(name in dict(shapes) for name, _ in now - shapes)
        has_other_ranks = step.ranks != first.ranks
        if (has_other_ranks and (is_placed or now != shapes)) or (is_placed and is_reshaped):
            earlier = run.steps[: step.number - 1]
            shortened = run.rewritten(e for s in earlier for e in (*s.began.values(), *s.stepped))
            shortened.doubt = (
                f"at step {step.number} {run.who} resumes in another layout, which no library "
                "describes: compare each launch by itself"
            )
            return shortened
    return run
