"""The schedulers that a config can name: our settings for each, and the rates that these mean."""

import math
from dataclasses import dataclass
from typing import Any

from harness.case import Options

# Short, so that ten steps pass every phase. No rate is zero, or its step would show nothing.
WARMUP_STEPS = 3
TOTAL_STEPS = 7
FIRST_SHARE = 0.25
LAST_SHARE = 0.125
GROWTH = 0.5
STAIRS = 2


@dataclass(frozen=True)
class ConfiguredSchedule:
    name: str
    warmup_type: str
    peak: float
    head_start: int  # the steps that it takes before training begins
    inherits_peak: bool  # from each group's own rate
    staircase: bool

    @classmethod
    def of(cls, options: Options, peak: float) -> "ConfiguredSchedule | None":
        if options["scheduler_type"] == "client":
            return None
        name, warmup_type = str(options["scheduler_type"]), str(options["warmup_type"])
        head_start = int(options.get("scheduler_head_start", 0))
        inherits = options["warmup_max_lr"] == "inherited"
        return cls(name, warmup_type, peak, head_start, inherits, bool(options["staircase"]))

    @property
    def section(self) -> dict[str, Any]:
        least = FIRST_SHARE * self.peak
        warmup = {"warmup_num_steps": WARMUP_STEPS, "warmup_type": self.warmup_type}
        bounds = {"warmup_min_lr": least} | (
            {} if self.inherits_peak else {"warmup_max_lr": self.peak}
        )
        ratios = {"warmup_min_ratio": FIRST_SHARE, "cos_min_ratio": LAST_SHARE}
        settings = {
            "WarmupLR": warmup | bounds,
            "WarmupDecayLR": warmup | bounds | {"total_num_steps": TOTAL_STEPS},
            "WarmupCosineLR": warmup | ratios | {"total_num_steps": TOTAL_STEPS},
            "OneCycle": {
                "cycle_min_lr": least,
                "cycle_max_lr": self.peak,
                "cycle_first_step_size": WARMUP_STEPS,
                "cycle_second_step_size": TOTAL_STEPS - WARMUP_STEPS,
                "cycle_first_stair_count": STAIRS * self.staircase,
                "cycle_momentum": False,
            },
            "LRRangeTest": {
                "lr_range_test_min_lr": least,
                "lr_range_test_step_size": WARMUP_STEPS,
                "lr_range_test_step_rate": GROWTH,
                "lr_range_test_staircase": self.staircase,
            },
        }
        return {"type": self.name, "params": settings[self.name]}

    def __call__(self, rate: float, position: int) -> float:
        """The cosine scales a group's own `rate`, and a warm-up may inherit it."""
        done = position + self.head_start
        if self.name == "LRRangeTest":
            intervals = done // WARMUP_STEPS if self.staircase else done / WARMUP_STEPS
            return FIRST_SHARE * self.peak * (1 + GROWTH * intervals)
        if self.name == "OneCycle":
            height = min(done / WARMUP_STEPS, _left(done))
            stepped = math.floor(height * STAIRS) / STAIRS
            return self.peak * _above(FIRST_SHARE, stepped if self.staircase else height)
        last = max(done - 1, 0)  # these count by `last_batch_iteration`, the last step's index
        if self.name == "WarmupCosineLR" and last >= WARMUP_STEPS:
            return rate * _above(LAST_SHARE, math.sin(math.pi / 2 * _left(done)) ** 2)
        if last >= WARMUP_STEPS:
            height = _left(last) if self.name == "WarmupDecayLR" else 1.0
        elif self.warmup_type == "log":
            height = math.log(last + 1, WARMUP_STEPS)
        else:
            height = last / WARMUP_STEPS
        if self.name == "WarmupCosineLR":
            return rate * _above(FIRST_SHARE, height)
        least = FIRST_SHARE * self.peak
        return least + ((rate if self.inherits_peak else self.peak) - least) * height


def _above(floor: float, height: float) -> float:
    return floor + (1 - floor) * height


def _left(step: int) -> float:
    """The share of the decay that is still to come."""
    return max(TOTAL_STEPS - step, 0) / (TOTAL_STEPS - WARMUP_STEPS)


class CountedScheduler:
    """DeepSpeed's scheduler, with the count of its steps under torch's name for it."""

    def __init__(self, scheduler: Any, head_start: int) -> None:
        self._scheduler, self._head_start = scheduler, head_start
        self.state_dict, self.load_state_dict = scheduler.state_dict, scheduler.load_state_dict
        for _ in range(head_start):
            scheduler.step()

    @property
    def last_epoch(self) -> int:
        return self._scheduler.last_batch_iteration + 1 - self._head_start
