"""What can be wrong with an optimizer's step, and with a step that should have been skipped."""

from harness.causes import Cause, cause


@cause
def another_step() -> str:
    return "the plain optimizer makes another step of the same gradient"


@cause
def weights_did_not_move() -> str:
    return "the weights did not move"


@cause
def weight_decay_lost() -> str:
    return "weight decay was lost"


@cause
def another_learning_rate(factor: float) -> str:
    return f"{factor:.3g}x the step: another learning rate"


@cause
def rounded_update(precision: str) -> str:
    return f"rounded to {precision}: lower precision than was asked for"


@cause
def needs_whole_tensors(optimizer: str, is_flat: bool) -> str:
    shards = "flat shards" if is_flat else "shards"
    return f"the optimizer was given {shards}, and {optimizer}'s step needs whole tensors"


@cause
def momentum_of_another_gradient() -> str:
    return "the optimizer's momentum took in something else than the gradient it was given"


@cause
def step_miscounted() -> str:
    return "the step count did not rise by one"


@cause
def scheduler_miscounted() -> str:
    return "it counts other steps than were taken"


@cause
def frozen_parameter_changed() -> str:
    return "a frozen parameter changed"


@cause
def unused_parameter_stepped() -> str:
    return "it was stepped"


@cause
def skipped_without_overflow() -> str:
    return "nothing changed, though the scaled gradients fit their dtype"


@cause
def overflow_not_skipped(overflow: Cause) -> str:
    return f"the step was not skipped, with {overflow}"


@cause
def overflow_lost(overflow: Cause) -> str:
    return f"{overflow}, was neither skipped nor seen in that tensor"


@cause
def planted_value(value: float, tensor: str, rank: int, micro_batch: int) -> str:
    return f"{value} in {tensor}, rank {rank}, micro-batch {micro_batch}"


@cause
def too_large_for_fp16() -> str:
    return "gradients too large for fp16"


@cause
def nan_loss() -> str:
    return "a NaN loss on the last replica"


@cause
def other_initial_loss_scale() -> str:
    return "it does not start as configured"


@cause
def other_loss_scale(before: float, after: float, expected: float) -> str:
    return f"it went from {before:g} to {after:g}, not to {expected:g}"
