"""Imported after ColossalAI's ZeRO and Gemini, whose steps go round their optimizers'."""

import sys
from collections.abc import Callable
from typing import Any

from harness.engines.colossalai.layouts import known_optimizers
from harness.scripts.watching.patching import around
from harness.scripts.watching.start import watcher

for _name in ("LowLevelZeroOptimizer", "GeminiOptimizer"):
    _kind = getattr(sys.modules["colossalai.zero"], _name)

    @around(_kind, "__init__")
    def _construct(original: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)  # the hybrid plugin passes a keyword `optimizer`
        known_optimizers.append(wrapper)

    @around(_kind, "step")
    def _step(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with watcher.steps.of_an_engine(optimizer):
            return original(optimizer, *args, **kwargs)
