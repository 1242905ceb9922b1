"""How a dynamic loss scale must move."""

from harness.causes.updates import other_loss_scale
from harness.judge.trace import Figure, Fit


class LossScaleRule:
    """It halves at each overflow, and doubles after `growth_interval` clean steps in a row.

    Engines differ on whether the step that ends the interval counts, so it may be one later.
    """

    def __init__(self, growth_interval: int) -> None:
        self._growth_interval = growth_interval
        self._clean_steps = 0

    def figure(self, before: float, after: float, overflowed: bool) -> Figure:
        self._clean_steps = 0 if overflowed else self._clean_steps + 1
        if overflowed:
            allowed = [before / 2]
        elif self._clean_steps < self._growth_interval:
            allowed = [before]
        elif self._clean_steps == self._growth_interval:
            allowed = [2 * before, before]
        else:
            allowed = [2 * before]
        if after > before:
            self._clean_steps = 0
        cause = other_loss_scale(before, after, expected=allowed[0])
        error = min(abs(after - scale) for scale in allowed)
        return Figure("loss scale", "", error, cause=cause, fit=Fit.of_numbers(after, allowed[0]))
