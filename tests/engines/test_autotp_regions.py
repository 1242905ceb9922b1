"""Where AutoTP's description of a weight says that a rank's shard lies."""

import pytest
import torch

from harness.engines.deepspeed.model_parallel import autotp_region


def shard_of(whole, logical, dimension, widths, rank):
    """As AutoTP cuts: this rank's stretch of each fused layer, in the logical view."""
    layers = whole.view(logical).split([sum(by_rank) for by_rank in widths], dimension)
    cut = zip(layers, widths, strict=True)
    return torch.cat([layer.split(by_rank, dimension)[rank] for layer, by_rank in cut], dimension)


@pytest.mark.parametrize(
    ("shape", "logical", "dimension", "widths"),
    [
        ((7, 4), (7, 4), 0, [[4, 3]]),
        ((4, 7), (4, 7), 1, [[4, 3]]),
        ((16, 3), (16, 3), 0, [[4, 4], [2, 2], [2, 2]]),  # Q, K and V with grouped queries
        ((16,), (16,), 0, [[4, 4], [2, 2], [2, 2]]),
        ((24, 5), (2, 6, 2, 5), 1, [[2, 2], [1, 1]]),
        ((24,), (4, 6), 0, [[2, 2]]),
        ((6, 8), (2, 3, 8), 2, [[2, 2], [3, 1]]),
    ],
)
def test_a_region_has_the_elements_of_the_shard(shape, logical, dimension, widths):
    whole = torch.randn(shape)
    description = {"original_shape": shape, "logical_shape": logical, "partition_dim": dimension}
    if len(widths) == 1:
        description["partition_sizes"] = widths[0]
    else:
        description["sub_param_shard_widths"] = widths
    for rank in (0, 1):
        expected = shard_of(whole, logical, dimension, widths, rank)
        assert torch.equal(autotp_region(description, rank).of(whole), expected.flatten())


@pytest.mark.parametrize("dimension", [None, 0], ids=["replicated", "undescribed"])
def test_a_weight_without_widths_has_no_region(dimension):
    description = {"original_shape": (4,), "logical_shape": (4,), "partition_dim": dimension}
    assert autotp_region(description, rank=1) is None
