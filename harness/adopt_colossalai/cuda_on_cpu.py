"""Importing this puts on the CPU whatever a test, or ColossalAI, asks to have on a GPU."""

import torch

from harness.engines.colossalai.standins import cpu_device, gemini
from harness.engines.standins import colossalai_cpu_adam, cuda_requests, gloo_transfer_handles

for install in (
    cpu_device.install_accelerator,
    cpu_device.install_amp,
    cpu_device.install_shardformer,
    gemini.install_device,
    gemini.install_memory_figures,
    colossalai_cpu_adam.install,
    gloo_transfer_handles.install,
    cuda_requests.install,
):
    install(torch.device("cpu"))
