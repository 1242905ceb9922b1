"""Leaves auto placement room for so few chunks that it has to evict some."""

import itertools
from typing import Any

import torch

from harness.engines.colossalai.standins.gemini import DEVICE_BYTES

# An operation's tensors may lie in two chunks, while two more wait for their last gradients.
CHUNKS_IN_USE = 4
GRADIENT_CHUNKS_IN_USE = 3  # where gradients have chunks of their own


def tighten(model: Any, device: torch.device) -> None:
    """Sets GeminiPlugin's two ratios late, since they depend on the chunks that it made."""
    manager, policy = model.chunk_manager, model.gemini_manager.placement_policy
    count = CHUNKS_IN_USE + policy.max_prefetch
    if not manager.reuse_fp16_chunk:
        count += GRADIENT_CHUNKS_IN_USE
    sizes = sorted((c.chunk_mem for c in manager.get_chunks(model.fp16_params)), reverse=True)
    budget = sum(itertools.islice(itertools.cycle(sizes), count))
    if device.type == "cpu":
        share = budget / DEVICE_BYTES
        policy._steady_cuda_cap_ratio = share
    else:  # after the warm-up, a real device's cap must also hold activations of unknown size
        share = budget / torch.cuda.get_device_properties(device).total_memory
    policy._warmup_non_model_data_ratio = 1 - share
