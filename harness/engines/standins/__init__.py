"""Stand-ins for the devices, streams and compiled kernels that a library asks for and ranks lack.

Two fill in for collectives that gloo lacks. Most are for CPU ranks alone, and each that is on is
named in the result.
"""

import functools
from collections.abc import Callable, Collection

import torch

from harness import emulated
from harness.emulated import stand_ins


def backend_of(device: torch.device) -> str:
    return "gloo" if device.type == "cpu" else "emulated" if emulated.is_on() else "nccl"


def stand_in(
    name: str, needed: Callable[[], bool] = lambda: True, on: Collection[str] = ("gloo",)
) -> Callable[[Callable[[], None]], Callable[[torch.device], None]]:
    """Turns a patch into `install(device)`, which applies it once, and only `on` these backends.

    `needed` probes for a gap that only some releases have.
    """

    def decorate(patch: Callable[[], None]) -> Callable[[torch.device], None]:
        @functools.wraps(patch)
        def install(device: torch.device) -> None:
            if backend_of(device) in on and name not in stand_ins.in_use() and needed():
                patch()
                stand_ins.note(name)

        return install

    return decorate
