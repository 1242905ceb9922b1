"""What can be wrong with the weights, buffers and optimizer state that ranks hold."""

from harness.causes import cause


@cause
def other_initial_weights() -> str:
    return "the engine does not start from the model's weights"


@cause
def other_initial_buffers() -> str:
    return "the engine does not start from the model's buffers"


@cause
def never_drawn() -> str:
    return "they were never drawn"


@cause
def other_distribution(
    mean: float, spread: float, true_mean: float, true_spread: float, whose: str
) -> str:
    return (
        f"they have a mean of {mean:.2g} and a spread of {spread:.2g}, where {whose} have "
        f"{true_mean:.2g} and {true_spread:.2g}"
    )


@cause
def shards_drawn_alike(rank: int) -> str:
    return f"their shard was drawn with the same numbers as rank {rank}'s"


@cause
def not_as_on_rank(quantity: str, rank: int) -> str:
    return f"{quantity} not the same as on rank {rank}"


@cause
def working_weights_not_the_masters() -> str:
    return "the forward pass reads a copy that is not the masters', rounded"


@cause
def held_in_another_dtype(dtype: str, declared: str) -> str:
    return f"held in {dtype}, not {declared}"


@cause
def changed_by_evaluating() -> str:
    return "an evaluation pass changed it"


@cause
def unknown_parameter(name: str) -> str:
    return f"{name} is no parameter of the plain model"


@cause
def missing_parameter(name: str) -> str:
    return f"{name} is missing"


@cause
def other_parameter_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> str:
    return f"{name} has the shape {shape}, not {expected}"


@cause
def other_state_shape(name: str) -> str:
    return f"{name} does not have the shape of its parameter"


@cause
def other_slice_length(name: str, elements: int, expected: int) -> str:
    return f"{name} holds {elements} elements where {expected} belong"


@cause
def elements_in_no_slice(name: str, missing: int, elements: int) -> str:
    return f"{name} has {missing} of {elements} elements in no rank's slice"


@cause
def overlapping_slices(name: str) -> str:
    return f"{name} lies in slices that overlap"


@cause
def incomplete_working_weight(name: str) -> str:
    return f"{name} is not whole among the working weights"


@cause
def unordered_accesses(first: tuple[str, str, str], second: tuple[str, str, str]) -> str:
    """A race. Each access is an action, the function that made it, and that function's file."""
    accesses = [f"{action} in {function} of {file}" for action, function, file in (first, second)]
    return f"{accesses[0]}, and {accesses[1]}, in no fixed order"
