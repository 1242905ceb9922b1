"""Tensors on disk under their digests, so that what ranks or steps share is written once."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy
import torch
import xxhash
from torch import Tensor

from harness.judge.slices import Slice
from harness.scripts.folder import for_the_owner
from harness.scripts.records import Part


def bytes_of(values: Tensor) -> numpy.ndarray:
    flat = values.detach().cpu().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    # `Tensor.numpy` would fix its storage's size for good, and FSDP frees memory by resizing.
    return numpy.from_dlpack(flat.view(torch.uint8))


def digest_of(values: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(bytes_of(values).data)


class Blobs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def part_of(self, held: Tensor | Slice, keep: bool) -> Part:
        """Unless it is to `keep` the values, there is only their digest."""
        region, values, read_as = Slice.of(held)
        values = values.cpu()
        digest = digest_of(values)
        if keep:
            with (
                contextlib.suppress(FileExistsError),
                open(self.folder / digest, "xb", opener=for_the_owner) as file,
            ):
                file.write(bytes_of(values).data)
        return Part(region, digest, values.dtype, read_as)

    def values(self, part: Part) -> Tensor:
        """Flat."""
        file, size = str(self.folder / part.digest), part.region.size
        return torch.from_file(file, shared=False, size=size, dtype=part.dtype, device="cpu")

    def whole(self, parts: Sequence[Part]) -> Tensor:
        """What none of them holds is zero. Summands are added up."""
        first = parts[0]
        if len(parts) == 1 and first.region.is_whole:
            return self.values(first).view(first.region.shape)
        whole = torch.zeros(first.region.shape, dtype=first.dtype, device="cpu")
        for part in parts:
            values = self.values(part).to(first.dtype)
            part.region.put(whole, values + part.region.of(whole) if part.is_summand else values)
        return whole
