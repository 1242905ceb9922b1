"""The CPU as ColossalAI's accelerator: one device, on which all work is already in order."""

import contextlib
from typing import Any

import torch

from harness.engines.standins import stand_in


def do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


class InOrderStream:
    """A stream or an event with nothing to wait for."""

    wait_stream = wait_event = record_event = record = wait = synchronize = do_nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


@stand_in("ColossalAI's accelerator and streams")
def install() -> None:
    from colossalai.accelerator import CpuAccelerator, set_accelerator

    accelerator = CpuAccelerator()
    accelerator._name = "cuda"  # ZeRO refuses an accelerator of any other name
    accelerator.synchronize = accelerator.empty_cache = accelerator.set_device = do_nothing
    accelerator.Stream = accelerator.Event = accelerator.current_stream = InOrderStream
    accelerator.stream = contextlib.nullcontext
    accelerator.current_device = lambda: 0
    accelerator.device_count = lambda: 1
    accelerator.get_rng_state = lambda device=None: torch.get_rng_state()
    accelerator.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    accelerator.manual_seed = accelerator.manual_seed_all = torch.manual_seed
    set_accelerator(accelerator)
    torch.Tensor.record_stream = do_nothing  # type: ignore[method-assign]
