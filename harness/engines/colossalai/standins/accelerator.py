"""The CPU as ColossalAI's accelerator: one device, on which all work is already in order."""

import contextlib

import torch

from harness.engines.standins import stand_in
from harness.engines.standins.streams import InOrderStream, do_nothing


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
