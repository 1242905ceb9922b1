"""Importing this puts on the CPU whatever a test, or ColossalAI, asks to have on a GPU."""

import torch

from harness.engines.colossalai.standins import accelerator, amp, gemini, shardformer
from harness.engines.standins import colossalai_cpu_adam, cuda_requests, gloo_transfer_handles

for install in (
    accelerator.install,
    amp.install,
    shardformer.install,
    gemini.install_device,
    gemini.install_memory_figures,
    colossalai_cpu_adam.install,
    gloo_transfer_handles.install,
    cuda_requests.install,
):
    install(torch.device("cpu"))
