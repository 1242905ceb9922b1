"""Importing this puts on the CPU whatever a test, or ColossalAI, asks to have on a GPU."""

import torch

from harness.engines.standins import (
    colossalai_accelerator,
    colossalai_amp,
    colossalai_cpu_adam,
    colossalai_gemini,
    colossalai_shardformer,
    cuda_requests,
    gloo_transfer_handles,
)

for install in (
    colossalai_accelerator.install,
    colossalai_amp.install,
    colossalai_shardformer.install,
    colossalai_gemini.install_device,
    colossalai_gemini.install_memory_figures,
    colossalai_cpu_adam.install,
    gloo_transfer_handles.install,
    cuda_requests.install,
):
    install(torch.device("cpu"))
