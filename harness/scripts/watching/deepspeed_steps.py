"""Imported after DeepSpeed's engine, whose step may call its optimizer's often, or not at all."""

import functools
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from harness.engines.deepspeed.model_parallel import unreached_tied_weights
from harness.engines.reader import number_of
from harness.judge.calibrated import clip_factor
from harness.scripts.watching.patching import around
from harness.scripts.watching.start import watcher

_Engine = sys.modules["deepspeed.runtime.engine"].DeepSpeedEngine
_PipelineModule = sys.modules["deepspeed.runtime.pipe.module"].PipelineModule
# It is handed to the reader only as a step begins, since before that nothing has been reached.
_unreached: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()


@around(_PipelineModule, "__init__")
def _construct(original: Callable[..., None], pipeline: Any, *args: Any, **kwargs: Any) -> None:
    original(pipeline, *args, **kwargs)
    weights = [weight for weight in pipeline.tied_modules.parameters() if weight.requires_grad]
    unreached = _unreached[pipeline] = set(map(id, weights))

    def reached(key: int, gradient: Any) -> None:
        unreached.discard(key)

    for weight in weights:
        weight.register_hook(functools.partial(reached, id(weight)))


@around(_Engine, "clip_fp32_gradients")
def _clip(original: Callable[..., Any], engine: Any) -> Any:
    """Without ZeRO and in fp32 the engine clips, and no optimizer keeps the norm."""
    with watcher.clipping.measured(list(engine.module.parameters())):
        return original(engine)


@around(_Engine, "_take_model_step")
def _step(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    if engine.module in _unreached:
        unreached_tied_weights[engine.module] = _unreached[engine.module]
    with watcher.steps.of_an_engine(engine.optimizer, engine):
        result = original(engine, *args, **kwargs)
        norm = number_of(getattr(engine.optimizer, "_global_grad_norm", None))
        if norm and engine.gradient_clipping() > 0:
            watcher.clipping.add(clip_factor(norm, engine.gradient_clipping()))
    return result


def watch_pipeline(module: Any) -> None:
    """A later stage waits for the first before it calls a module, so it must stop here."""
    for method in ("train_batch", "eval_batch"):

        @around(module.PipelineEngine, method)
        def run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            watcher.recorder.stop_if_done()
            return original(*args, **kwargs)
