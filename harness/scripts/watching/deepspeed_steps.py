"""Imported after DeepSpeed's engine, whose step may call its optimizer's often, or not at all."""

import sys
from collections.abc import Callable
from typing import Any

from harness.engines.reader import number_of
from harness.judge.calibrated import clip_factor
from harness.scripts.watching.patching import around
from harness.scripts.watching.start import watcher

_Engine = sys.modules["deepspeed.runtime.engine"].DeepSpeedEngine


@around(_Engine, "clip_fp32_gradients")
def _clip(original: Callable[..., Any], engine: Any) -> Any:
    """Without ZeRO and in fp32 the engine clips, and no optimizer keeps the norm."""
    with watcher.clipping.measured(list(engine.module.parameters())):
        return original(engine)


@around(_Engine, "_take_model_step")
def _step(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    with watcher.steps.of_an_engine(engine.optimizer, engine):
        result = original(engine, *args, **kwargs)
        norm = number_of(getattr(engine.optimizer, "_global_grad_norm", None))
        if norm and engine.gradient_clipping() > 0:
            watcher.clipping.add(clip_factor(norm, engine.gradient_clipping()))
    return result
