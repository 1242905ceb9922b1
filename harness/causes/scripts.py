"""What can be wrong with a training script, in its author's terms."""

import math

from harness.causes import Cause, cause

_STATE_NAMES = {
    "momentum_buffer": "momentum",
    "exp_avg": "momentum (exp_avg)",
    "exp_avg_sq": "the second moment (exp_avg_sq)",
    "step": "the optimizer's step count",
}


def _if_resumed(after_resume: bool) -> str:
    return " after the resume" if after_resume else ""


def _when(after_resume: bool) -> str:
    return "after the resume" if after_resume else "at the start of the step"


def _times(factor: float) -> str:
    """With enough decimals to tell the factor from 0 and from 1."""
    gap = min(abs(factor - 1), abs(factor))
    decimals = 1 + round(-math.log10(gap)) if 0 < gap < 0.05 else 2
    return f"{factor:.{decimals}f} times the baseline's"


# Replicas and working weights.


@cause
def replica_starts_otherwise(rank: int, first: int) -> str:
    return f"rank {rank} starts from other weights than rank {first}: a seed for each rank?"


@cause
def replica_holds_other_weights(rank: int, first: int, after_resume: bool) -> str:
    return f"rank {rank} holds other weights than rank {first}{_if_resumed(after_resume)}"


@cause
def replica_has_other_gradient(rank: int, first: int, may_clip_alone: bool) -> str:
    how = "the ranks' gradients were not averaged, or not after the last micro-batch"
    if may_clip_alone:
        how = "the gradients were not averaged, or each rank clipped by a norm of its own"
    return f"rank {rank} steps with another gradient than rank {first}: {how}"


@cause
def replica_steps_otherwise(rank: int, first: int) -> str:
    return f"rank {rank} makes another step of the same gradient than rank {first}"


@cause
def skipped_on_some_ranks(rank: int) -> str:
    return f"rank {rank} skipped the step, and others took it: an overflow is not told to all ranks"


@cause
def stale_working_weights(at_a_start: bool) -> str:
    words = "the forward pass computed with other weights than the optimizer holds"
    if at_a_start:
        return f"{words}, as when weights are loaded after an engine has made its master copy"
    return words


# Weights and optimizer state from one step to the next.


@cause
def starts_from_other_weights(
    rows: int | None, share_right: float | None = None, spreads: tuple[float, float] | None = None
) -> str:
    which = "them" if rows is None else f"{rows} of their rows"
    words = f"the baseline loads or sets {which}, and the command starts from others"
    if share_right is not None:
        return f"{words}: only {share_right:.0%} of the values are the same"
    if spreads:
        return f"{words}, with a spread of {spreads[0]:.2g} and not {spreads[1]:.2g}"
    return words


@cause
def weights_changed(after_resume: bool) -> str:
    return f"{_when(after_resume)} they are not those that the last step left"


@cause
def earlier_weights(step: int, after_resume: bool) -> str:
    words = f"{_when(after_resume)} they are those from before step {step}"
    return f"{words}: nothing was loaded" if step == 1 and after_resume else words


@cause
def master_weights_lost(precision: str, after_resume: bool) -> str:
    when = _when(after_resume)
    return f"{when} they are rounded to {precision}: the fp32 master weights were lost"


@cause
def missing_change_between_steps() -> str:
    return "the baseline changes them between steps, as a projection does; the command does not"


@cause
def other_change_between_steps(scales_each_shard: bool) -> str:
    words = "between steps the command changes them otherwise than the baseline"
    if scales_each_shard:
        return f"{words}: each shard is scaled by a factor of its own, as by its own norm"
    return words


@cause
def optimizer_state_changed(key: str, is_zero: bool, after_resume: bool) -> str:
    how = "is zero" if is_zero else "is not what the last step left"
    return f"{_STATE_NAMES.get(key, key)} {how} {_when(after_resume)}"


@cause
def other_step_count(count: float, expected: float, after_resume: bool) -> str:
    return f"{_STATE_NAMES['step']} is {count:g} and not {expected:g} {_when(after_resume)}"


# The update.


@cause
def in_no_optimizer(holds_other_tensors: bool) -> str:
    why = "no optimizer holds them"
    if holds_other_tensors:
        why = "the optimizer holds other tensors, as when it is built before the model is wrapped"
    return f"they have a gradient and never move: {why}"


@cause
def moved_without_a_gradient() -> str:
    return "they moved without a gradient"


@cause
def wrong_state_before_the_resume() -> str:
    return "the last step before the resume left other moments than the plain optimizer does"


@cause
def steps_otherwise_unsharded(optimizer: str, may_take_shards: bool) -> str:
    words = f"{optimizer} makes another step of the same gradient when it runs unsharded"
    if may_take_shards:
        return f"{words}: it may take each rank's shard for the whole tensor"
    return words


# Hyperparameters.


@cause
def other_optimizer(name: str, expected: str) -> str:
    return f"it steps as {name} does, and the baseline as {expected}"


@cause
def other_setting(key: str, value: float, expected: float, why: Cause | None = None) -> str:
    words = f"{key} is {value:.6g}, and the baseline's {expected:.6g}"
    return f"{words}: {why}" if why else words


@cause
def schedule_restarted() -> str:
    return "the schedule starts again after the resume"


@cause
def schedule_too_fast(units: tuple[str, ...]) -> str:
    return f"the scheduler steps once for each {' or each '.join(units)}"


@cause
def rate_times_ranks() -> str:
    return "it is multiplied by the number of ranks"


@cause
def schedule_shifted(offset: int, after_resume: bool) -> str:
    return (
        f"the schedule is a step {'ahead' if offset > 0 else 'behind'}{_if_resumed(after_resume)}"
    )


@cause
def other_schedule(after_resume: bool) -> str:
    return f"the schedule is another{_if_resumed(after_resume)}"


# Samples.


@cause
def ranks_read_the_same(rank: int, first: int, after_resume: bool) -> str:
    return (
        f"rank {rank} read the same samples as rank {first}{_if_resumed(after_resume)}: "
        "no distributed sampler, or one seed for all ranks"
    )


@cause
def samples_read_twice(count: int, after_resume: bool) -> str:
    why = "the ranks overlap, as with a seed for each rank or no distributed sampler"
    if after_resume:
        why = "the order and the place in the data are not restored after the resume"
    return f"it has read {count} of this epoch's samples twice: {why}"


@cause
def step_read_again(step: int, why: Cause, after_resume: bool = False) -> str:
    return f"it reads the samples of step {step} again{_if_resumed(after_resume)}: {why}"


@cause
def data_position_lost() -> str:
    return "the place in the data is not restored"


@cause
def baseline_does_not_repeat() -> str:
    return "the baseline does not"


@cause
def loader_repeats() -> str:
    return "its DataLoader gives them twice in one epoch"


@cause
def no_set_epoch() -> str:
    return "each epoch has the same order, as the sampler's set_epoch is never called"


@cause
def same_order_each_epoch() -> str:
    return "each epoch has the same order, and the baseline's have not"


@cause
def samples_dropped(count: int, of: int, after_resume: bool) -> str:
    return f"it drops {count} of the baseline's {of} samples{_if_resumed(after_resume)}"


@cause
def skips_ahead(step: int, after_resume: bool) -> str:
    return f"it skips ahead to the samples of the baseline's step {step}{_if_resumed(after_resume)}"


@cause
def other_samples(count: int, of: int, after_resume: bool) -> str:
    return (
        f"{count} of its {of} samples are not the baseline's{_if_resumed(after_resume)}: "
        "the order was the same until here"
    )


@cause
def other_sample_count(count: int, expected: int) -> str:
    return f"it reads {count} samples, and the baseline {expected}"


@cause
def ends_late(baseline_steps: int) -> str:
    return f"it goes on where the baseline ends, after {baseline_steps} steps"


@cause
def ends_early(steps: int) -> str:
    return f"it ends after {steps} steps, and the baseline goes on: batches are dropped"


# The gradient.


@cause
def non_finite_beside_the_baseline() -> str:
    return "an inf or a NaN reached the optimizer, and not the baseline's"


@cause
def untied(name: str, first_name: str) -> str:
    return f"{name} is tied to {first_name} in the baseline, and not in the command"


@cause
def get_no_gradient() -> str:
    return "they get no gradient"


@cause
def trained_only_by_the_baseline() -> str:
    return "the baseline trains them, and the command does not"


@cause
def trained_only_by_the_command() -> str:
    return "the command trains them, and the baseline does not"


@cause
def cleared_between_micro_batches(kept: int, computed: int) -> str:
    return f"only {kept} of {computed} micro-batches count: zero_grad ran between them"


@cause
def ranks_clip_alone(least: float, most: float) -> str:
    return (
        f"the ranks clip by factors from {least:.3g} to {most:.3g}: "
        "each by the norm of its own shard or its own batch"
    )


@cause
def short_step(factor: float, micro_batches: int, usual: int) -> str:
    return (
        f"{_times(factor)}: this step has {micro_batches} of the usual {usual} micro-batches, "
        "and is divided as if it had them all"
    )


@cause
def clipped_otherwise(factor: float, is_clipped: bool) -> str:
    how = "it is clipped by another norm or threshold" if is_clipped else "it is not clipped"
    return f"{_times(factor)}: {how}"


_WHY_A_MULTIPLE = {
    "accumulation": "not divided by the accumulation steps",
    "1/accumulation": "divided twice by the accumulation steps",
    "ranks": "summed over the ranks, not averaged",
    "1/ranks": "divided twice by the number of ranks",
    "both": "summed over the ranks and the accumulation steps",
    "1/both": "divided twice by the ranks and the accumulation steps",
    "micro-batches": "not divided by the pipeline's micro-batches",
    "1/micro-batches": "divided twice by the pipeline's micro-batches",
    "pipeline": "multiplied by the number of pipeline stages",
    "1/pipeline": "divided by the number of pipeline stages",
    "data": "summed over the data-parallel ranks, not averaged",
    "1/data": "divided once too often by the number of data-parallel ranks",
    "tensor": "summed once too often over the tensor-parallel ranks",
    "1/tensor": "divided by the number of tensor-parallel ranks, as by a mean where a sum is due",
    "context": "summed over the context-parallel ranks, not averaged",
    "1/context": "divided by the number of context-parallel ranks, as by a mean where a sum is due",
    "data and context": "summed over the data- and context-parallel ranks, not averaged",
    "1/data and context": "divided twice by the number of data- and context-parallel ranks",
    "expert": "not divided by the number of expert-parallel ranks, whose tokens they all get",
    "1/expert": "divided once too often by the number of expert-parallel ranks",
    "baseline ranks": "the baseline divides by its ranks once too often",
    "loss scale": "still multiplied by the loss scale",
    "1/loss scale": "divided by a loss scale that was never applied",
}


@cause
def multiple_of_the_baseline(factor: float, equals: tuple[str, ...]) -> str:
    """`equals` has the keys of `_WHY_A_MULTIPLE` whose value the factor has."""
    reasons = ", or ".join(_WHY_A_MULTIPLE[key] for key in equals)
    return f"{_times(factor)}: {reasons or 'a constant factor'}"


@cause
def multiple_before_clipping(multiple: Cause) -> str:
    return f"before clipping, {multiple}"


@cause
def other_norm(multiple: Cause) -> str:
    return f"before clipping, the gradient is {multiple}"


@cause
def wrong_within(tensor: str, elements: int, first: int, last: int) -> str:
    """A sketch shows only roughly where a large tensor is wrong."""
    return (
        f"a shard boundary: of {elements} elements of {tensor}, wrong only within {first} to {last}"
    )


@cause
def other_buffers(names: str) -> str:
    return f"buffers differ from the baseline's, as after a start on the meta device: {names}"


@cause
def only_the_baseline_draws() -> str:
    return "the baseline's forward pass draws random numbers, and the command's does not"


@cause
def uneven_batches(unit: str, by_rank: bool, least: int, most: int) -> str:
    parts = "the ranks" if by_rank else "the ranks' micro-batches"
    return (
        f"{parts} hold from {least} to {most} {unit}, "
        f"and are averaged as if they were equal, not weighted by their {unit}"
    )
