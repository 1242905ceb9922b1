"""The CPU as the device of ColossalAI's accelerator, Booster, FSDP plugin and Shardformer."""

import contextlib
import functools
from typing import Any

import torch

from harness.engines.standins import stand_in
from harness.engines.standins.streams import InOrderStream, do_nothing


@stand_in("ColossalAI's accelerator and streams")
def install_accelerator() -> None:
    """The CPU is one device, on which all work is already in order."""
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


@stand_in("the device of Booster's autocast and GradScaler")
def install_amp() -> None:
    """Booster's fp16 asks for CUDA's autocast and GradScaler."""
    from colossalai.accelerator import get_accelerator

    get_accelerator().autocast = functools.partial(torch.autocast, "cpu", dtype=torch.float16)
    vars(torch.cuda.amp).update(GradScaler=functools.partial(torch.amp.GradScaler, "cpu"))


@stand_in("the device of ColossalAI's FSDP plugin")
def install_fsdp_device() -> None:
    from colossalai.booster.plugin import torch_fsdp_plugin
    from torch.distributed.fsdp import FullStateDictConfig

    def already_on_the_cpu(**settings: Any) -> FullStateDictConfig:
        """FSDP frees the source of an offload, which from the CPU to itself is also the copy."""
        return FullStateDictConfig(**settings | {"offload_to_cpu": False})

    torch_fsdp_plugin.FullStateDictConfig = already_on_the_cpu
    vars(torch.cuda).update(current_device=lambda: torch.device("cpu"))


@stand_in("the device calls of ColossalAI's Shardformer")
def install_shardformer() -> None:
    """Shardformer and the pipelines make some CUDA calls past their accelerator."""
    from colossalai.kernel.extensions.pybind.flash_attention import FlashAttentionSdpaCudaExtension
    from colossalai.pipeline import p2p

    torch.Tensor.cuda = lambda self, *args, **kwargs: self  # type: ignore[method-assign]
    torch.cuda.set_device = do_nothing
    # It picks the device of the receive buffers, and on a CPU build asks for a name torch lacks.
    p2p._check_for_nccl_hccl_backend = lambda group: False
    # This "kernel" is torch's scaled_dot_product_attention, which runs on any device.
    FlashAttentionSdpaCudaExtension.is_available = lambda self: True
