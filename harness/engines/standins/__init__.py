"""Stand-ins that let CUDA-only libraries run on CPU ranks.

They replace devices and streams, never arithmetic or communication logic. Each is off on a GPU,
and each that is on is named in the result.
"""

import functools
from collections.abc import Callable

import torch

_installed: list[str] = []


def installed() -> tuple[str, ...]:
    """The stand-ins that are on in this process."""
    return tuple(_installed)


def stand_in(
    name: str, needed: Callable[[], bool] = lambda: True
) -> Callable[[Callable[[], None]], Callable[[torch.device], None]]:
    """Turns a patch into `install(device)`, which applies it once, and only on a CPU.

    `needed` probes for a gap that only some releases have.
    """

    def decorate(patch: Callable[[], None]) -> Callable[[torch.device], None]:
        @functools.wraps(patch)
        def install(device: torch.device) -> None:
            if device.type == "cpu" and name not in _installed and needed():
                patch()
                _installed.append(name)

        return install

    return decorate
