"""Recognises the samples of one run in another, whose batches are cut or padded otherwise.

A rank reduces the largest input of each forward pass to a few numbers for each row. Rows of tokens
match by their digests, with or without padding. Rows of real numbers may have been rounded or
computed otherwise, so they match if their projections are close.

Context-parallel ranks each read a part of every row, cut in one piece, in a zigzag or in stripes.
A row's checksum is a sum over its values, so those of its parts add up to it however it was cut.
"""

import collections
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from harness.events.records import Samples
from harness.events.tensors import bytes_of
from harness.judge.slices import local, plain

MOST_ROWS = 4096
PROJECTED_ELEMENTS = 2**18
MOST_PAIRS = 2**24  # of rows whose projections are compared
LEAST_TOLERANCE = 1e-5  # of a row that was computed, and not only read
MOST_PADDINGS = 8  # values that are tried as the padding of joined rows
START_LENGTH = 3
IGNORED_LABEL = -100
_NOT_THE_SAMPLES = re.compile("mask|position|label|target|type_ids|cache")

NamedTensors = list[tuple[str, Tensor]]


def tensors_in(value: Any, name: str = "", depth: int = 4) -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested containers, each with the last key on the way to it."""
    if isinstance(value, Tensor):
        yield name, value
    elif depth and isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item, name, depth - 1)
    elif depth and (isinstance(value, Mapping) or hasattr(value, "__dataclass_fields__")):
        items = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key, item in items.items():
            yield from tensors_in(item, str(key), depth - 1)


def data_in(value: Any) -> NamedTensors:
    """The tensors that no trained layer has computed, on the CPU."""
    return [
        (name, plain(local(tensor)).cpu())
        for name, tensor in tensors_in(value)
        if tensor.grad_fn is None and tensor.layout == torch.strided and not tensor.is_nested
        if tensor.ndim and tensor.numel() and not tensor.is_meta and not tensor.is_complex()
    ]


def main_input(data: NamedTensors) -> Tensor:
    candidates = [tensor for name, tensor in data if not _NOT_THE_SAMPLES.search(name)]
    return max(candidates or [tensor for _, tensor in data], key=Tensor.numel)


def samples_of(data: NamedTensors) -> Samples:
    main = main_input(data)
    is_real = main.is_floating_point()
    rows = main.reshape(len(main), -1).to(torch.float32 if is_real else torch.int64)
    bits = rows.view(torch.int32) if is_real else rows
    row_checksums = _row_checksums(bits)
    checksum = sum(row_checksums) % 2**64
    if len(rows) > MOST_ROWS:
        rows, row_checksums = rows[:0], ()
    at_the_ends = [] if is_real else torch.cat([rows[:, -2:], rows[:, :2]]).flatten().tolist()
    return Samples(
        digests=tuple(_row_digests(row, may_be_padded=not is_real) for row in rows),
        projections=_projections(rows) if is_real else None,
        eps=torch.finfo(main.dtype).eps if is_real else 0.0,
        checksum=checksum,
        tokens=_tokens(dict(data)),
        shape=tuple(main.shape),
        row_checksums=row_checksums,
        row_starts=_row_checksums(bits[: len(rows), :START_LENGTH]),
        likely_padding=dict(collections.Counter(at_the_ends).most_common(3)),
    )


def joined(parts: Sequence[Samples]) -> Samples:
    """The whole sequences that these hold parts of. They can be matched only by checksums."""
    first = parts[0]
    if len(parts) == 1:
        return first
    row_checksums: tuple[int, ...] = ()
    if len({len(part.row_checksums) for part in parts}) == 1:
        by_row = zip(*(part.row_checksums for part in parts), strict=True)
        row_checksums = tuple(sum(checksums) % 2**64 for checksums in by_row)
    return Samples(
        digests=tuple(frozenset() for _ in row_checksums),
        projections=None,
        eps=first.eps,
        checksum=_total_checksum(parts),
        tokens=None if first.tokens is None else sum(part.tokens or 0 for part in parts),
        shape=(first.shape[0], sum(map(row_length, parts))),
        row_checksums=row_checksums,
        row_starts=first.row_starts,
        likely_padding=dict(_likely_padding(parts)),
    )


def _likely_padding(batches: Sequence[Samples]) -> collections.Counter[int]:
    counts: collections.Counter[int] = collections.Counter()
    for batch in batches:
        counts.update(batch.likely_padding)
    return counts


def row_length(samples: Samples) -> int:
    return math.prod(samples.shape[1:])


def is_joined(samples: Samples) -> bool:
    return not all(samples.digests)


def _row_digests(row: Tensor, may_be_padded: bool) -> frozenset[int]:
    forms = [row]
    if may_be_padded and (row != row[0]).any():
        forms.append(row[(row != row[0]).nonzero()[0] :])
        forms.append(row[: (row != row[-1]).nonzero()[-1] + 1])
    return frozenset(xxhash.xxh3_64_intdigest(bytes_of(form).data) for form in forms)


def _projections(rows: Tensor) -> list[list[float]]:
    """On eight chirps, which look random and need no generator."""
    rows = rows[:, :PROJECTED_ELEMENTS].double().nan_to_num()
    places = torch.arange(1, rows.shape[1] + 1, dtype=torch.float64, device="cpu")
    rates = torch.arange(2, 10, dtype=torch.float64, device="cpu").sqrt() + 0.1
    return (rows @ torch.outer(places.square(), rates).cos()).tolist()


def _row_checksums(rows: Tensor) -> tuple[int, ...]:
    mixed = rows.long() * 0x2545F4914F6CDD1D
    sums = ((mixed ^ (mixed >> 29)) * 0x1CE4E5B9BF58476D).sum(dim=1)
    return tuple(checksum % 2**64 for checksum in sums.tolist())


def _tokens(by_name: Mapping[str, Tensor]) -> int | None:
    labels, mask = by_name.get("labels"), by_name.get("attention_mask")
    if labels is not None and labels.ndim > 1:
        return int((labels != IGNORED_LABEL).sum())
    if mask is not None and mask.ndim == 2:
        return int(mask.sum())
    return None


class Match(NamedTuple):
    """How many samples each of two steps read, and how many both did."""

    ours: int
    theirs: int
    shared: int

    @property
    def is_seen(self) -> bool:
        return bool(self.ours and self.theirs)

    @property
    def is_same(self) -> bool:
        return 0 < self.shared == self.ours == self.theirs


def match_samples(ours: Sequence[Samples], theirs: Sequence[Samples]) -> Match:
    our_count, their_count = _count(ours), _count(theirs)
    # This also holds where the rows are no samples, as in a packed batch or one with time first.
    if ours and _total_checksum(ours) == _total_checksum(theirs):
        return Match(ours=our_count, theirs=our_count, shared=our_count)
    shared = len(pair_rows(same_rows(ours, theirs)))
    return Match(ours=our_count, theirs=their_count, shared=shared)


def same_rows(ours: Sequence[Samples], theirs: Sequence[Samples]) -> list[list[int]]:
    """For each of our rows, the numbers of their rows that it may be."""
    our_points = [row for batch in ours for row in batch.projections or ()]
    their_points = [row for batch in theirs for row in batch.projections or ()]
    if any(map(is_joined, (*ours, *theirs))):
        return _rows_with_equal_checksums(ours, theirs)
    if 0 < len(our_points) * len(their_points) <= MOST_PAIRS:
        tolerance = max(LEAST_TOLERANCE, *(2 * batch.eps for batch in (*ours, *theirs)))
        return _near_rows(our_points, their_points, tolerance)
    return _equal_rows(_digests_of_rows(ours), _digests_of_rows(theirs))


def _count(batches: Sequence[Samples]) -> int:
    return sum(len(batch.digests) or 1 for batch in batches)


def _total_checksum(batches: Sequence[Samples]) -> int:
    return sum(batch.checksum for batch in batches) % 2**64


def _near_rows(
    ours: list[list[float]], theirs: list[list[float]], tolerance: float
) -> list[list[int]]:
    first, second = (torch.tensor(points, dtype=torch.float64) for points in (ours, theirs))
    distances = torch.cdist(first, second, compute_mode="donot_use_mm_for_euclid_dist")
    is_near = distances <= tolerance * first.norm(dim=1, keepdim=True)
    return [row.nonzero().flatten().tolist() for row in is_near]


def _digests_of_rows(batches: Sequence[Samples]) -> list[frozenset[int]]:
    return [digests for batch in batches for digests in batch.digests]


def _equal_rows(
    ours: Sequence[frozenset[int]], theirs: Sequence[frozenset[int]]
) -> list[list[int]]:
    """A row is listed once for each digest that the two share."""
    rows_with = collections.defaultdict(list)
    for number, digests in enumerate(theirs):
        for digest in digests:
            rows_with[digest].append(number)
    return [[number for digest in digests for number in rows_with[digest]] for digests in ours]


def _rows_with_equal_checksums(
    ours: Sequence[Samples], theirs: Sequence[Samples]
) -> list[list[int]]:
    """Each value counts less what padding would, so that padding counts as 0."""
    likely = _likely_padding([*ours, *theirs]).most_common(MOST_PADDINGS)
    paddings = [0, *(value for value, _ in likely)]
    of_paddings = _row_checksums(torch.tensor(paddings, device="cpu")[:, None])

    def digests(batches: Sequence[Samples]) -> list[frozenset[int]]:
        return [
            frozenset((checksum - row_length(batch) * padding) % 2**64 for padding in of_paddings)
            for batch in batches
            for checksum in batch.row_checksums
        ]

    return _equal_rows(digests(ours), digests(theirs))


def pair_rows(candidates: list[list[int]]) -> dict[int, int]:
    """By our row, theirs. It is greedy, and begins with the rows that have the least choice."""
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for row in sorted(range(len(candidates)), key=lambda row: len(set(candidates[row]))):
        free = collections.Counter(number for number in candidates[row] if number not in taken)
        for number, _ in free.most_common(1):
            pairs[row] = number
            taken.add(number)
    return pairs
