"""Gives a baseline the random states that the command started with, for a script with no seed."""

import itertools
import multiprocessing
import os
import random
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy.random
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.scripts.watching.patching import around


def start(by_rank: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Takes the states of the command's process that this one stands for. Returns its own.

    They are plain data, as they go through the event log.
    """
    same_process = [states for states in by_rank if states["process"] == _process()]
    if not same_process and _process() == ["0", "MainProcess"]:
        same_process = list(by_rank[:1])
    entropy = secrets.randbits(62)
    if same_process:
        states = same_process[0]
        entropy = states["entropy"]
        torch.default_generator.manual_seed(states["torch"])
        version, words, gauss = states["random"]
        random.setstate((version, tuple(words), gauss))
        numpy.random.set_state(tuple(states["numpy"]))
    _replace_fresh_seeds(entropy)
    numpy_state: Any = numpy.random.get_state()
    return {
        "process": _process(),
        "entropy": entropy,
        "torch": torch.initial_seed(),
        "random": random.getstate(),
        "numpy": [numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]],
    }


def _process() -> list[str]:
    """A spawned rank does not know its number yet, but it has a name."""
    return [os.environ.get("RANK", "0"), multiprocessing.current_process().name]


def _replace_fresh_seeds(entropy: int) -> None:
    """CUDA seeds each device at random, as `torch.seed()` does. They now follow from `entropy`."""
    requests = itertools.count()

    def next_seed() -> int:
        # With the process, since forked ranks share all the rest.
        return random.Random(repr((entropy, next(requests), _process()))).getrandbits(62)

    def seed_devices() -> None:
        for generator in torch.cuda.default_generators:
            generator.manual_seed(next_seed())

    @around(torch, "seed")
    def seed(original: object) -> int:
        return torch.manual_seed(next_seed()).initial_seed()

    @around(torch.cuda, "seed")
    def seed_this_device(original: object) -> None:
        torch.cuda.manual_seed(next_seed())

    @around(torch.cuda, "seed_all")
    def seed_all_devices(original: object) -> None:
        torch.cuda.manual_seed_all(next_seed())

    # It runs as CUDA starts, and before any seed that the script has set by then.
    torch.cuda._lazy_call(seed_devices)


def draw_other_numbers() -> None:
    """From now on, whatever is drawn at random comes out otherwise than its seed would have it."""
    _DrawingTwice().__enter__()
    for module in (random, numpy.random):
        _draw_after_each_seed(module)


def _draw_after_each_seed(module: Any) -> None:
    @around(module, "seed")
    def seed(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        module.random()


class _DrawingTwice(TorchDispatchMode):
    """Runs each random operator twice. This reaches the generators that a script makes too."""

    supports_higher_order_operators = True  # such as FlexAttention, which have no tags

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise nothing is compiled, which is an error under `fullgraph`."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            op(*args, **kwargs or {})
        return op(*args, **kwargs or {})
