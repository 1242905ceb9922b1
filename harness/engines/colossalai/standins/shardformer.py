"""The CUDA calls that Shardformer and ColossalAI's pipelines make past their accelerator."""

import torch

from harness.engines.standins import stand_in
from harness.engines.standins.streams import do_nothing


@stand_in("the device calls of ColossalAI's Shardformer")
def install() -> None:
    from colossalai.kernel.extensions.pybind.flash_attention import FlashAttentionSdpaCudaExtension
    from colossalai.pipeline import p2p

    torch.Tensor.cuda = lambda self, *args, **kwargs: self  # type: ignore[method-assign]
    torch.cuda.set_device = do_nothing
    # It picks the device of the receive buffers, and on a CPU build asks for a name torch lacks.
    p2p._check_for_nccl_hccl_backend = lambda group: False
    # This "kernel" is torch's scaled_dot_product_attention, which runs on any device.
    FlashAttentionSdpaCudaExtension.is_available = lambda self: True
