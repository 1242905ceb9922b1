"""What can be wrong with a step that is judged by its effect on the weights."""

from harness.causes import Cause, cause


@cause
def not_moved() -> str:
    return "the step does not move them, and the baseline's does"


@cause
def moved_only_by_the_command() -> str:
    return "the step moves them, and the baseline's does not"


@cause
def moved_in_part(elements: int, first: int, last: int) -> str:
    return (
        f"of {elements} elements, the step leaves {first} to {last} as they were: "
        "a shard is never stepped, or never gathered"
    )


@cause
def multiple_of_the_step(factor: float, why: Cause | None = None) -> str:
    return f"the step is {factor:.2f} times the baseline's: {why or 'a constant factor'}"


@cause
def summed_inside_the_step() -> str:
    return "the gradient is summed over the ranks, not averaged"


@cause
def divided_twice_inside_the_step() -> str:
    return "the gradient is divided twice by the number of ranks"


@cause
def scaled_by_its_shard() -> str:
    return "the optimizer may take the norm of each rank's shard for the whole tensor's"


@cause
def other_weight_decay(is_less: bool) -> str:
    return f"the step decays them {'less' if is_less else 'more'} than the baseline's"


@cause
def steps_with_one_ranks_gradient() -> str:
    return "the step follows the gradient of a single rank: it is not reduced over the ranks"


@cause
def wrong_in_the_copies() -> str:
    return (
        "the first layer's is right, so theirs may go wrong on its way to the "
        "optimizer's copies: is it reduced over the ranks, and cut at the right place?"
    )


@cause
def shards_scaled_apart(least: float, most: float) -> str:
    return (
        f"the ranks' shards are from {least:.2f} to {most:.2f} times the baseline's, each by one "
        "factor: each rank clips by the norm of its own shard"
    )


@cause
def wrong_only_with_a_state() -> str:
    return (
        "the first step is the baseline's, and this one is not: "
        "the optimizer's state is lost, or is that of another shard"
    )


@cause
def other_effect(is_of_a_shard: bool) -> str:
    words = "the step changes them otherwise than the baseline's"
    if is_of_a_shard:
        return f"{words}: the optimizer may take each rank's shard for the whole tensor"
    return words


@cause
def state_of_another_size(key: str, factor: float, why: Cause | None = None) -> str:
    return (
        f"the optimizer's {key} is {factor:.2f} times the baseline's: "
        f"{why or 'it steps with a gradient of another size'}"
    )


@cause
def replicas_not_joined(rank: int, first: int, is_stale: bool) -> str:
    how = "their gradient is not reduced over the ranks"
    if is_stale:
        how = "each rank steps its shard, and the shards are not gathered"
    return f"rank {rank} ends the step with other weights than rank {first}: {how}"
