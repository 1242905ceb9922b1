"""Imported after DeepSpeed's engine, whose step may call its optimizer's often, or not at all."""

import sys
from collections.abc import Callable
from typing import Any

from harness.engines.reader import number_of
from harness.judge.calibrated import clip_factor
from harness.scripts.watching.patching import around
from harness.scripts.watching.start import watcher


@around(sys.modules["deepspeed.runtime.engine"].DeepSpeedEngine, "_take_model_step")
def _step(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    with watcher.steps.of_an_engine(engine.optimizer, engine):
        result = original(engine, *args, **kwargs)
        norm = number_of(getattr(engine.optimizer, "_global_grad_norm", None))
        if norm and engine.gradient_clipping() > 0:
            watcher.clipping.add(clip_factor(norm, engine.gradient_clipping()))
    return result
