"""What Shardformer leaves a rank of each parameter: a shard of it, and perhaps padding."""

import itertools
from typing import Any

from torch import nn

from harness.judge.slices import Region


def regions_in(model: nn.Module, rank: int, ranks: int) -> dict[str, Region]:
    """By each name of a parameter, on this one of the tensor-parallel ranks."""
    return {
        name: _region(parameter, model.get_submodule(name.rpartition(".")[0]), rank, ranks)
        for name, parameter in model.named_parameters(remove_duplicate=False)
    }


def _region(parameter: Any, owner: Any, rank: int, ranks: int) -> Region:
    from colossalai.tensor.d_tensor import api

    shape, kept = list(parameter.shape), {}
    layers = None  # the sizes of those that are fused in it, such as Q, K and V
    if api.is_distributed_tensor(parameter):
        dimension = api.get_shard_dim_1d(parameter)
        layers = [shape[dimension] * ranks]
    elif api.is_customized_distributed_tensor(parameter):
        # GPT-2's Conv1D keeps its weight transposed.
        cuts_rows = type(owner).__name__ == "FusedLinear1D_Col"
        dimension, layers = 0 if cuts_rows else parameter.ndim - 1, owner.split_sizes
    if layers:
        shape[dimension] = sum(layers)
        starts = itertools.accumulate(layers, initial=0)
        shares = [(at, size // ranks) for at, size in zip(starts, layers, strict=False)]
        kept[dimension] = [
            range(at + rank * share, at + (rank + 1) * share) for at, share in shares
        ]
    if hasattr(parameter, "_padding_dim"):  # a vocabulary, which runs along the first
        shape[0] = parameter._origin_length
    return Region.box(shape, kept)
