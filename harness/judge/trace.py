"""What one rank saw, reduced to figures, so that memory does not grow with the steps."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.causes import Cause
from harness.emulated.race import Race

# How many times further from the truth than the baseline a correct engine may be.
NOISE_MARGIN = 4.0


class Moment(NamedTuple):
    step: int  # from 1; 0 is before any training
    situation: str


class Fit(NamedTuple):
    """A value as a multiple of the true one."""

    truth: float  # its norm
    factor: float
    rest: float = 0.0  # the norm of what the multiple does not explain

    @classmethod
    def of_numbers(cls, actual: float, expected: float) -> "Fit":
        return cls(abs(expected), actual / expected) if expected else cls(0.0, 0.0, abs(actual))


class Drift(NamedTuple):
    """The parts of an error that all elements share, in sums that add up over slices."""

    along_truth: float  # error . truth
    along_ones: float  # error . (1, ..., 1), that vector being scaled to a norm of 1
    truth: float  # |truth|^2


class Bias(NamedTuple):
    """What `judge.bias` needs of one gradient."""

    drift: Drift
    rounding: Drift | None  # of a computation that is known to be right, and was rounded too
    allowed: float  # as a share: a constant such as 1/3 is rounded the same way in each step
    eps: float


class Figure(NamedTuple):
    """One comparison of one tensor. With no allowance and no noise, it must be exact."""

    quantity: str
    tensor: str
    error: float
    allowance: float = 0.0  # for rounding that is known in advance
    noise: float = 0.0  # how far the baseline is from the truth
    size: float = 1.0  # noise is pooled over the run as a share of this
    cause: Cause | None = None  # what it would mean if this failed
    fit: Fit | None = None  # where it may fail, and is more than a yes or no
    # Set if this is of one slice. The slices of one replica are judged together.
    replica: int | None = None
    bias: Bias | None = None

    @property
    def bound(self) -> float:
        """By this figure's own noise. `decide` first gives it the worst noise of the run."""
        return self.allowance + NOISE_MARGIN * self.noise

    @property
    def passes(self) -> bool:
        return self.error <= self.bound < math.inf  # false for NaN on either side


Figures = list[tuple[Moment, list[Figure]]]


@dataclass
class Trace:
    rank: int
    figures: Figures = field(default_factory=list)  # a failure here is the engine's
    baseline: Figures = field(default_factory=list)  # a failure here is DDP's
    premises: Figures = field(default_factory=list)  # a failure here leaves nothing to judge by
    races: list[tuple[Moment, Race]] = field(default_factory=list)  # on emulated GPUs
    doubts: list[str] = field(default_factory=list)
    loose: Figures = field(default_factory=list)  # for benchmarks; it decides nothing
    events: list[bytes] = field(default_factory=list)  # encoded, for the checkers
    # The (quantity, tensor) pairs that some rank must compare before the run can agree.
    required: set[tuple[str, str]] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    first_module: tuple[str, str] | None = None  # its name, and what is wrong with it
    # A run that went wrong in a way that this repetition of it did not.
    earlier: "Trace | None" = None
