"""Keeps the tensors that events refer to.

Each is a file of raw bytes that is named by its digest, so what several ranks or steps share is
written once. Tiny ones travel inside their event.
"""

import enum
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

import numpy
import torch
import xxhash
from torch import Tensor

from harness.events import sketch
from harness.events.log import for_the_owner
from harness.events.records import Gradient, Part
from harness.judge.slices import Region, Slice
from harness.judge.tensors import norm_rounding, pieces

MOST_INLINE_BYTES = 1024


class Keep(enum.Enum):
    DIGEST = enum.auto()
    SKETCH = enum.auto()  # of a small tensor, that is its values
    VALUES = enum.auto()


def bytes_of(values: Tensor) -> numpy.ndarray:
    flat = values.detach().cpu().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    # `Tensor.numpy` would fix its storage's size for good, and FSDP frees memory by resizing.
    return numpy.from_dlpack(flat.view(torch.uint8))


def digest_of(values: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(bytes_of(values).data)


class TensorStore:
    def __init__(self, folder: Path | None = None) -> None:
        """Without a folder, all values travel inside their events."""
        self.folder = folder
        self._written: set[str] = set()
        self._written_by_others: set[str] = set()  # and not yet seen to be whole

    def add(self, held: Tensor | Slice, keep: Keep) -> Part:
        region, values, read_as = Slice.of(held)
        if read_as and keep is Keep.SKETCH:  # a sketch cannot be rounded afterwards
            values, read_as = values.to(read_as), None
        values = values.cpu()
        data = bytes_of(values).data
        digest = xxhash.xxh3_128_hexdigest(data)
        has_values, inline, sketched = digest in self._written, None, None
        if keep is Keep.VALUES or (keep is Keep.SKETCH and sketch.is_its_own_sketch(region.shape)):
            has_values = True
            if self.folder is None or data.nbytes <= MOST_INLINE_BYTES:
                inline = bytes(data)
            else:
                self._write(digest, data)
        elif keep is Keep.SKETCH and not has_values:
            sketched = self._add_sketch(region, values)
        return Part(
            region=region,
            digest=digest,
            dtype=values.dtype,
            has_values=has_values,
            inline=inline,
            sketch=sketched,
            read_as=read_as,
        )

    def add_gradient(self, held: Slice, keep: Keep, summed_over: tuple[int, ...] = ()) -> Gradient:
        held = held._replace(values=held.values.cpu())
        squares = total = 0.0
        for piece in pieces(held.values):
            piece = piece.double()
            squares += piece.dot(piece).item()
            total += piece.sum().item()
        norm = math.sqrt(squares)
        return Gradient(
            part=self.add(held, keep),
            norm=norm,
            total=total,
            norm_rounding=norm_rounding(held.values, norm),
            summed_over=summed_over,
        )

    def _add_sketch(self, region: Region, values: Tensor) -> Part:
        sums = Slice(sketch.sketch_region(region), sketch.sketch_of(region, values))
        return self.add(sums, Keep.VALUES)

    def _write(self, digest: str, data: memoryview) -> None:
        if digest not in self._written:
            try:
                with open(f"{self.folder}/{digest}", "xb", opener=for_the_owner) as file:
                    file.write(data)
            except FileExistsError:  # a replica was first
                self._written_by_others.add(digest)
            self._written.add(digest)

    def wait_for(self, part: Part) -> None:
        """For a rank that reads what a replica may still be writing."""
        while part.inline is None and not self._is_whole(part):
            time.sleep(0.01)

    def _is_whole(self, part: Part) -> bool:
        # Under NFS only opening a file makes sure of its size, and its blocks come in any order.
        with open(f"{self.folder}/{part.digest}", "rb") as file:
            if os.fstat(file.fileno()).st_size < part.region.size * part.dtype.itemsize:
                return False
        if part.digest in self._written_by_others:
            if digest_of(self.values(part)) != part.digest:
                return False
            self._written_by_others.remove(part.digest)
        return True

    def values(self, part: Part) -> Tensor:
        """The slice's elements, in one dimension."""
        if part.region.size == 0:  # which `frombuffer` refuses
            return torch.empty(0, dtype=part.dtype, device="cpu")
        if part.inline is not None:
            return torch.frombuffer(bytearray(part.inline), dtype=part.dtype)
        if not part.has_values:
            raise LookupError("only a digest or a sketch was kept of this tensor")
        file, size = f"{self.folder}/{part.digest}", part.region.size
        return torch.from_file(file, shared=False, size=size, dtype=part.dtype, device="cpu")

    def whole(self, parts: Sequence[Part]) -> Tensor:
        """The tensor that these are slices of. What none of them holds is zero."""
        first = parts[0]
        if len(parts) == 1 and first.region.is_whole:
            return self.values(first).view(first.region.shape)
        whole = torch.zeros(first.region.shape, dtype=first.dtype, device="cpu")
        for part in parts:
            part.region.put(whole, self.values(part).to(first.dtype))
        return whole

    def summed(self, parts: Sequence[Part]) -> Tensor:
        """As `whole`, for slices that overlap and add up."""
        if len(parts) == 1:
            return self.whole(parts)
        whole = torch.zeros(parts[0].region.shape, dtype=parts[0].dtype, device="cpu")
        for part in parts:
            part.region.put(whole, part.region.of(whole) + self.values(part).to(whole.dtype))
        return whole

    def sketch(self, parts: Sequence[Part]) -> Tensor:
        """Of the sum of these slices. A small tensor is its own sketch, and keeps its shape."""
        if sketch.is_its_own_sketch(parts[0].region.shape):
            return self.summed(parts)
        return self.summed([part.sketch or self._sketch_now(part) for part in parts])

    def _sketch_now(self, part: Part) -> Part:
        return TensorStore()._add_sketch(part.region, self.values(part))
