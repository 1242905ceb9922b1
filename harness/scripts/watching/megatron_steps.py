"""Follows Megatron-Core. Each function is called with one of its modules, once that is imported."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from harness.engines.megatron import layouts
from harness.engines.megatron.description import description_of
from harness.engines.reader import number_of
from harness.judge.calibrated import clip_factor
from harness.scripts.watching.patching import around, guarded
from harness.scripts.watching.start import watcher

Original = Callable[..., Any]


def watch_optimizers(module: Any) -> None:
    """Their steps go round those of torch's optimizers, of which an overflow skips all."""
    for kind in (module.MegatronOptimizer, module.ChainedOptimizer):
        around(kind, "__init__")(_construct)
    for kind in (module.MixedPrecisionOptimizer, module.FP32Optimizer, module.ChainedOptimizer):
        around(kind, "step")(_step)
        around(kind, "step_with_ready_grads")(_step)  # for a loop that prepares the gradient itself


def _construct(original: Original, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    original(wrapper, *args, **kwargs)
    layouts.known_optimizers[wrapper] = None


def _step(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if watcher.steps.is_under_way:
        return original(optimizer, *args, **kwargs)
    with _gathers_put_off(optimizer), watcher.steps.of_an_engine(optimizer):
        result = original(optimizer, *args, **kwargs)
        norm = number_of(result[1]) if isinstance(result, tuple) else None
        if norm and optimizer.config.clip_grad > 0:
            watcher.clipping.add(clip_factor(norm, optimizer.config.clip_grad))
    return result


@contextlib.contextmanager
def _gathers_put_off(optimizer: Any) -> Iterator[None]:
    """A baseline gathers its new weights only once they have been replaced by the command's.

    A gather that is still under way when the step ends would bring back the baseline's own.
    """
    chunks = getattr(optimizer, "model_chunks", ()) if watcher.recorder.plan.forced else ()
    put_off: list[Callable[[], Any]] = []

    def note(gather: Original, *args: Any, **kwargs: Any) -> None:
        put_off.append(functools.partial(gather, *args, **kwargs))

    with contextlib.ExitStack() as restoring:
        for chunk in chunks:
            restoring.callback(setattr, chunk, "start_param_sync", chunk.start_param_sync)
            chunk.start_param_sync = functools.partial(note, chunk.start_param_sync)
        yield
    for gather in put_off:
        gather()


def watch_schedules(module: Any) -> None:
    """Only the interleaved schedule shows which chunks of a rank make one model."""

    @around(module, "forward_backward_pipelining_with_interleaving")
    def run(original: Original, **kwargs: Any) -> Any:
        first, *later = kwargs["model"]
        layouts.later_chunks[first] = later
        return original(**kwargs)


def watch_fsdp(module: Any) -> None:
    """It replaces the parameters by DTensors, which Megatron would gather to describe them."""

    @around(module.FullyShardedDataParallel, "__init__")
    def construct(original: Original, *args: Any, **kwargs: Any) -> None:
        network = inspect.signature(original).bind(*args, **kwargs).arguments["module"]
        guarded(description_of)(layouts.unwrapped(network))
        original(*args, **kwargs)


def watch_vocabularies(module: Any) -> None:
    """Gives a baseline's language models the command's padded vocabulary.

    Scripts pad it to a multiple of the tensor-parallel size, and Megatron does not keep the padding
    out of the softmax. So with another padding, the baseline would be another model.
    """

    def on_subclass(kind: Any, /, **kwargs: Any) -> None:
        super(module.LanguageModule, kind).__init_subclass__(**kwargs)
        if "vocab_size" in inspect.signature(vars(kind).get("__init__", object)).parameters:
            around(kind, "__init__")(_construct_language_model)

    module.LanguageModule.__init_subclass__ = classmethod(on_subclass)


def _construct_language_model(original: Original, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    if isinstance(size := call.arguments.get("vocab_size"), int):
        call.arguments["vocab_size"] = _vocabulary_for(size)
    original(*call.args, **call.kwargs)


def _vocabulary_for(size: int) -> int:
    """The models of the two commands are paired by the order in which their sizes first appear."""
    given = watcher.recorder.vocabularies
    if size not in given and size not in given.values():  # a subclass passes on what it was given
        commands = watcher.recorder.plan.vocabularies
        given[size] = commands[len(given)] if len(given) < len(commands) else size
    return given.get(size, size)
