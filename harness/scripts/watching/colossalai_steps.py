"""Follows ColossalAI's optimizers, whose steps go round those of torch's."""

from collections.abc import Callable
from typing import Any

from harness.emulated import races
from harness.engines.colossalai.layouts import (
    first_names_before_sharding,
    known_optimizers,
    max_norm_of,
)
from harness.engines.reader import ModelReader, number_of
from harness.judge.calibrated import clip_factor
from harness.scripts.watching.patching import around
from harness.scripts.watching.start import watcher

Original = Callable[..., Any]


def watch_zero(package: Any) -> None:
    """Called once `colossalai.zero` is imported. The plugins' ZeRO optimizers are subclasses."""
    _watch_optimizer(package.LowLevelZeroOptimizer, scaling="mixed_precision_mixin")
    _watch_optimizer(package.GeminiOptimizer, scaling="mix_precision_mixin")


def watch_hybrid_plugin(plugin: Any) -> None:
    """Called once its module is imported. The MoE plugin uses the same classes."""
    _watch_optimizer(plugin.HybridParallelNaiveOptimizer, scaling=None)
    _watch_optimizer(plugin.HybridParallelAMPOptimizer, scaling="mixed_precision")

    @around(plugin.HybridParallelModule, "__init__")
    def wrap(original: Original, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        first_names = ModelReader(module, optimizer=None).first_names()
        original(wrapper, module, *args, **kwargs)
        first_names_before_sharding[wrapper] = first_names

    # A later stage waits for the first before it calls a module, so it must stop here.
    @around(plugin.HybridParallelPlugin, "execute_pipeline")
    def run(original: Original, *args: Any, **kwargs: Any) -> Any:
        watcher.recorder.stop_if_done()
        return original(*args, **kwargs)


def _watch_optimizer(optimizer_class: type, scaling: str | None) -> None:
    """`scaling` is the attribute in which this class keeps what scales its loss."""

    @around(optimizer_class, "__init__")
    def construct(original: Original, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)  # the hybrid plugin passes a keyword `optimizer`
        known_optimizers.append(wrapper)

    @around(optimizer_class, "step")
    def step(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with watcher.steps.of_an_engine(optimizer):
            result = original(optimizer, *args, **kwargs)
            if max_norm := max_norm_of(optimizer):
                _note_clipping(optimizer, max_norm, scaling)
        return result


@races.unwatched()
def _note_clipping(optimizer: Any, max_norm: float, scaling: str | None) -> None:
    """The norm that an optimizer keeps is from before the loss scale is divided out."""
    if norm := number_of(getattr(optimizer, "_current_grad_norm", None)):
        scaler = getattr(optimizer, scaling) if scaling else None
        loss_scale = getattr(scaler, "loss_scale", 1.0)
        watcher.clipping.add(clip_factor(norm / loss_scale, max_norm))
