"""Imported after torch's pipelining, to learn of its stages, its trial passes and its losses."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.distributed.pipelining import schedules, stage

from harness.engines.torch.pipelining import known_stages
from harness.scripts.watching.patching import around, guarded
from harness.scripts.watching.start import watcher

Original = Callable[..., Any]


@around(stage._PipelineStageBase, "__init__")
def _construct(original: Original, built: Any, *args: Any, **kwargs: Any) -> None:
    original(built, *args, **kwargs)
    known_stages.append(weakref.ref(built))
    watcher.stage_built()


def _as_a_trial(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A stage that is not told its shapes finds them by a pass, and maybe by a backward pass."""
    with watcher.trial():
        return original(*args, **kwargs)


for _schedule, _name in (
    (schedules.PipelineScheduleSingle, "_initialize_stage"),
    (schedules.PipelineScheduleMulti, "_initialize_stages"),
):
    if hasattr(_schedule, _name):
        around(_schedule, _name)(_as_a_trial)


def _backward_for_inputs(original: Original, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Zero-bubble schedules begin the backward pass with `autograd.grad`, which is not watched."""
    guarded(watcher.recorder.backward_begins)(outputs)
    return original(outputs, *args, **kwargs)


if hasattr(stage, "stage_backward_input"):
    around(stage, "stage_backward_input")(_backward_for_inputs)
