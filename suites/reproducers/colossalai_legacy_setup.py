"""What the reproducers of ColossalAI's legacy ZeRO share. They run on one rank."""

from collections.abc import Callable
from typing import Any
from unittest.mock import Mock

import torch
import torch.distributed as dist
from torch import nn


def build(
    make_model: Callable[[], nn.Module], shard_param: bool = True, **optimizer_options: Any
) -> tuple[Any, Any]:
    """The model under ShardedModelV2, and its Adam under ShardedOptimizerV2."""
    from colossalai.legacy import zero
    from colossalai.legacy.context import ParallelMode
    from colossalai.legacy.core import global_context

    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cpu":
        vars(torch.cuda).update(
            current_device=lambda: device, Stream=Mock(), get_rng_state=Mock(), set_rng_state=Mock()
        )
    # As colossalai.legacy.launch would, which cannot join a process group that exists.
    for mode in (ParallelMode.DATA, ParallelMode.MODEL):
        global_context._register_dist(0, 1, dist.group.WORLD, None, [0], mode)

    strategy = zero.TensorShardStrategy()
    context = zero.ZeroInitContext(device, strategy, shard_param=True)
    context.config.shard_param = shard_param  # the constructor allows False on a GPU only
    with context:
        module = make_model()
    model = zero.ShardedModelV2(module, strategy, tensor_placement_policy="cpu")
    adam = torch.optim.Adam(model.parameters())
    return model, zero.ShardedOptimizerV2(model, adam, initial_scale=4, **optimizer_options)


def one_weight() -> nn.Module:
    return nn.Linear(1, 1, bias=False)
