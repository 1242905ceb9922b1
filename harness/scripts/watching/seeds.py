"""Gives a baseline the random states that the command started with, for a script with no seed."""

import multiprocessing
import os
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy.random
import torch


def starting_states() -> dict[str, Any]:
    return {
        "process": _process(),
        "torch": torch.initial_seed(),
        "random": random.getstate(),
        "numpy": numpy.random.get_state(),
    }


def _process() -> tuple[str, str]:
    """A spawned rank does not know its number yet, but it has a name."""
    return os.environ.get("RANK", "0"), multiprocessing.current_process().name


def start_from(by_rank: Sequence[Mapping[str, Any]]) -> None:
    """Those of the command's process that this one stands for."""
    firsts = by_rank[:1] if _process() == ("0", "MainProcess") else ()
    if not (own := [*(each for each in by_rank if each["process"] == _process()), *firsts]):
        return
    states = own[0]
    torch.default_generator.manual_seed(states["torch"])
    random.setstate(states["random"])
    numpy.random.set_state(states["numpy"])
