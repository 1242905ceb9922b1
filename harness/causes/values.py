"""What `assert_agrees` can find wrong with a value, beside the factors that gradients have too."""

from harness.causes import cause
from harness.causes.gradients import times_the_truth


@cause
def not_in_the_reference() -> str:
    return "the reference has nothing of this name"


@cause
def missing_value() -> str:
    return "it is missing"


@cause
def value_is_none() -> str:
    return "it is None"


@cause
def other_kind_of_value(actual: tuple[int, ...] | str, expected: tuple[int, ...] | str) -> str:
    """Each side is the shape of a tensor, or else the name of a type."""

    def described(kind: tuple[int, ...] | str) -> str:
        return f"a {kind}" if isinstance(kind, str) else f"of shape {kind}"

    return f"it is {described(actual)}, and the reference's {described(expected)}"


@cause
def inexact_tensor() -> str:
    return "it must be exact"


@cause
def inexact_value(actual: str, expected: str) -> str:
    return f"it must be exact: it is {actual}, not {expected}"


@cause
def other_non_finite_values() -> str:
    return "an infinity or a NaN is not as in the reference"


@cause
def all_zero() -> str:
    return "it is all zero: never computed, or never applied"


@cause
def other_number(factor: float) -> str:
    return times_the_truth(factor)


@cause
def constant_offset(offset: float) -> str:
    return f"every element is off by {offset:+.3g}"


@cause
def values_in_another_order() -> str:
    return "the right values in another order: shards joined wrongly, or transposed"


@cause
def one_wrong_shard(start: int, stop: int, dimension: int | None, is_zero: bool) -> str:
    """Without a dimension, the positions are those in the flattened tensor."""
    where = "its elements" if dimension is None else f"dimension {dimension}"
    words = f"one shard or its edge: wrong only at {start}:{stop} of {where}"
    return f"{words}, where it is zero" if is_zero else words


@cause
def off_by_an_adam_step(size: float) -> str:
    return (
        f"elements are off by about {size:.2g}, up or down: "
        "in weights, a step of Adam that is missing, repeated or of another size"
    )


@cause
def not_reduced() -> str:
    return "it is like one rank's share alone: not reduced over the ranks"
