"""Why a run of `check` cannot be judged. None of these blames the engine."""

from harness.causes import cause


@cause
def inaccurate_baseline() -> str:
    return "the DDP baseline is further from the truth than rounding explains"


@cause
def baseline_overflowed() -> str:
    return "DDP's gradient overflowed, so there is no noise to judge by"


@cause
def non_finite_truth() -> str:
    return "the plain model's own gradient is not finite"


@cause
def non_finite_weights() -> str:
    return "the weights are no longer finite"


@cause
def noisy_model() -> str:
    return "the model is so noisy at this precision that a missing gradient would pass"


@cause
def noisy_optimizer() -> str:
    return "rounding moves this optimizer's step so far that a missing step would pass"


@cause
def weights_never_moved() -> str:
    return "the weights never moved"


@cause
def slices_moved_between_ranks() -> str:
    return "the engine's slices of the masters moved between its ranks"


@cause
def replay_missed_a_step() -> str:
    return "the replay of the model's own optimizer missed a step of this check"


@cause
def runs_not_repeatable() -> str:
    return "two runs differ before any save, so none can be held to another bit for bit"
