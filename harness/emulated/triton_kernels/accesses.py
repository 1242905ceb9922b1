"""Which bytes a Triton kernel reads and writes. Its signature does not say, so they are recorded.

A kernel gets bare addresses, and may use any part of the allocations that they point into. Two
launches that are given the same tensor and fill different parts of it do not race.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class _Allocation:
    def __init__(self, tensor: Tensor) -> None:
        self.bytes = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self.begin = self.bytes.data_ptr()
        self.end = self.begin + len(self.bytes)
        # At each byte where an access began, its size.
        self.reads = np.zeros(len(self.bytes), np.uint8)
        self.writes = np.zeros(len(self.bytes), np.uint8)

    def views(self, sizes: np.ndarray) -> list[Tensor]:
        """They cover exactly the bytes of these accesses."""
        begins = np.flatnonzero(sizes)
        if not len(begins):
            return []
        ends = np.maximum.accumulate(begins + sizes[begins])
        has_gap = begins[1:] > ends[:-1]
        begins, ends = begins[np.append(True, has_gap)], ends[np.append(has_gap, True)]
        lengths, strides = np.unique(ends - begins), np.unique(np.diff(begins))
        if len(lengths) == len(strides) == 1:  # such as some columns of a matrix
            shape = (len(begins), int(lengths[0]))
            return [self.bytes.as_strided(shape, (int(strides[0]), 1), int(begins[0]))]
        return [self.bytes[begin:end] for begin, end in zip(begins, ends, strict=True)]


class Accesses:
    """Those of one launch, to the allocations of its tensor arguments."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        by_address = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
        self._allocations = [_Allocation(tensor) for tensor in by_address.values()]
        #: Once a kernel makes a pointer of a number, it may rightly use any other allocation.
        self.makes_pointers = False

    def allocations(self) -> list[Tensor]:
        return [allocation.bytes for allocation in self._allocations]

    def record(
        self, addresses: np.ndarray, mask: np.ndarray, size: int, *, writes: bool
    ) -> np.ndarray:
        """Returns a mask of the accesses that are out of bounds."""
        outside = np.broadcast_to(mask, addresses.shape).astype(bool)
        for allocation in self._allocations:
            if allocation.end - allocation.begin < size:
                continue
            is_inside = (addresses >= allocation.begin) & (addresses <= allocation.end - size)
            sizes = allocation.writes if writes else allocation.reads
            offsets = addresses[outside & is_inside] - np.uint64(allocation.begin)
            sizes[offsets] = np.maximum(sizes[offsets], size)
            outside &= ~is_inside
            if not outside.any():
                break
        return np.zeros_like(outside) if self.makes_pointers else outside

    def reads(self) -> list[Tensor]:
        return [view for memory in self._allocations for view in memory.views(memory.reads)]

    def writes(self) -> list[Tensor]:
        return [view for memory in self._allocations for view in memory.views(memory.writes)]
