"""What can be wrong with the masks that dropout draws."""

from harness.causes import cause


@cause
def other_dropout_rates(rates: tuple[float, ...], expected: tuple[float, ...]) -> str:
    return f"it drops out at the rates {list(rates)}, and the plain model at {list(expected)}"


@cause
def recomputed_with_other_masks() -> str:
    return "a recomputed pass draws other masks than the forward pass did"


@cause
def mask_drawn_again() -> str:
    return "a later layer or pass draws the same mask again"


@cause
def same_masks_on_data_parallel_ranks() -> str:
    return "data-parallel ranks draw the same masks, though they were seeded apart"


@cause
def other_masks_for_a_shared_activation() -> str:
    return "tensor-parallel ranks draw different masks for an activation that they share"


@cause
def same_mask_for_a_split_activation() -> str:
    return "tensor-parallel ranks draw one mask for their different parts of an activation"


@cause
def dropout_not_resumed() -> str:
    return "dropout's stream does not go on from where it was saved"
