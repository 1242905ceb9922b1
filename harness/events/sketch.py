"""A sketch is a linear map of a tensor onto 32 times fewer numbers that keeps distances.

The flattened tensor is cut into tiles of 32 rows and 127 columns. Each element gets a fixed random
sign, and each column of each tile is summed. This is a CountSketch, so the squared distance of two
sketches is, on average, that of their tensors. An error that is spread over k sums is estimated
with a standard deviation of about 1/sqrt(2k) of itself: 6% for one tile, and 0.1% for ten million
elements. An error within 127 neighbouring elements is measured exactly, and so is a common factor.

Because the map is linear, the sketches of a tensor's slices add up to the sketch of the whole,
however it is sharded. Because each sum belongs to one tile, it still shows where an error lies.
The width is a prime, so that a matrix's column spreads over many sums, unless the matrix's own
width is a multiple of it.
"""

import functools
import hashlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from harness.judge.slices import Region

ROWS, COLUMNS = 32, 127
TILE = ROWS * COLUMNS
TILES_AT_A_TIME = 32  # their float64 copy fits the CPU's cache; the signs repeat after so many


def is_its_own_sketch(shape: Sequence[int]) -> bool:
    """A small tensor would give too few sums for an estimate, so it is kept as it is."""
    return math.prod(shape) <= 2 * TILE


def sketch_region(region: Region) -> Region:
    """The part of the whole tensor's sketch that this slice adds to."""
    if is_its_own_sketch(region.shape):
        return region
    whole = Region.whole([math.ceil(math.prod(region.shape) / TILE) * COLUMNS])
    if region.cuts or region.transposed:
        return whole
    first, end = region.span.start // TILE, math.ceil(region.span.stop / TILE)
    return whole.part(first * COLUMNS, (end - first) * COLUMNS)


def elements_behind(first_sum: int, last_sum: int, elements: int) -> tuple[int, int]:
    """The first and the last element of a tensor that go into this stretch of its sketch."""
    return first_sum // COLUMNS * TILE, min((last_sum // COLUMNS + 1) * TILE, elements) - 1


def sketch_of(region: Region, values: Tensor) -> Tensor:
    """Of a large tensor's slice, given flat and on the CPU. It lies in `sketch_region`."""
    sums = []
    for first_tile, tiles in _tiles(region, values):
        offset = first_tile % TILES_AT_A_TIME
        signs = _signs()[offset : offset + len(tiles)]
        sums.append((tiles.view(-1, ROWS, COLUMNS) * signs).sum(1).flatten())
    return torch.cat(sums).float()


def projection_of(region: Region, values: Tensor) -> float:
    """One number that adds up over slices, and changes if elements change places."""
    elements = math.prod(region.shape)
    if elements <= TILE and region.is_whole:
        return _weights(elements, b"elements").dot(values.double()).item()
    of_elements = _weights(TILE, b"elements")
    of_tiles = _weights(math.ceil(elements / TILE), b"tiles")
    projection = 0.0
    for first_tile, tiles in _tiles(region, values):
        weights = of_tiles[first_tile : first_tile + len(tiles)] / of_tiles[0]
        projection += tiles.mv(of_elements).dot(weights).item()
    return projection


def _tiles(region: Region, values: Tensor) -> Iterator[tuple[int, Tensor]]:
    """A few at a time, in float64, with the number of the first. What the slice lacks is zero."""
    start = region.span.start
    if region.cuts or region.transposed:
        whole = torch.zeros(region.shape, dtype=values.dtype, device="cpu")
        region.put(whole, values)
        start, values = 0, whole.view(-1)
    stop, stride = start + len(values), TILE * TILES_AT_A_TIME
    for edge in range(start - start % stride, stop, stride):
        begin, end = max(edge, start), min(edge + stride, stop)
        piece = values[begin - start : end - start].double()
        if begin % TILE or end % TILE:
            piece = torch.constant_pad_nd(piece, (begin % TILE, -end % TILE))
        yield begin // TILE, piece.reshape(-1, TILE)


@functools.cache
def _signs() -> Tensor:
    signs = _weights(TILE * TILES_AT_A_TIME, b"signs").sign()
    return signs.view(TILES_AT_A_TIME, ROWS, COLUMNS)


@functools.lru_cache(maxsize=256)
def _weights(count: int, seed: bytes) -> Tensor:
    """Of either sign, and from 0.5 to 1.5 in size. A longer series begins with a shorter one.

    They come from a hash, which is the same with every torch and disturbs no generator.
    """
    noise = bytearray(hashlib.shake_128(seed).digest(2 * count))
    uniform = (torch.frombuffer(noise, dtype=torch.int16).double() + 0.5) / 2**15
    return uniform + uniform.sign() / 2
