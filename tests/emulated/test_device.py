"""What only emulated GPUs can be asked. tests/like_a_gpu/test_cuda.py holds for real ones too."""

import ctypes

import pytest
import torch

from harness.emulated import races

pytestmark = pytest.mark.dist(world_size=1)

REFUSED = {
    "freed storage": (lambda t: (t.untyped_storage().resize_(0), t + 1), "illegal memory access"),
    "a ninth GPU": (lambda t: t.to("cuda:8"), "invalid device ordinal"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses(name):
    action, words = REFUSED[name]
    with pytest.raises(RuntimeError, match=words):
        action(torch.ones(3, device="cuda"))


def test_memory_is_counted_to_the_byte():
    before, values = torch.cuda.memory_allocated(), torch.zeros(1000, device="cuda")
    assert torch.cuda.memory_allocated() == before + values.nbytes


def test_streams_can_be_told_apart():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.dist(world_size=2)
def test_a_stand_in_finds_the_result_of_a_collective_in_memory():
    values = torch.ones(1, device="cuda")
    torch.distributed.all_reduce(values)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.distributed.all_reduce(values)
    graph.replay()  # which leaves it running
    with races.as_one_kernel("peek", reads=[values], writes=[]):
        assert ctypes.c_float.from_address(values.data_ptr()).value == 4


def test_a_longest_sequence_that_is_understated_is_an_error():
    """A GPU would return unwritten memory."""
    inputs = [torch.ones(6, 1, 8, device="cuda", dtype=torch.float16)] * 3
    offsets = torch.tensor([0, 2, 6], dtype=torch.int32, device="cuda")
    with pytest.raises(RuntimeError, match="max_q is 3, but a sequence has 4 tokens"):
        torch.ops.aten._flash_attention_forward(*inputs, offsets, offsets, 3, 4, 0.0, False, False)
