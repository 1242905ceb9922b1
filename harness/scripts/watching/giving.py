"""Replaces a baseline's samples and noise by the command's, joined or cut to fit its batches.

A tensor has a row for each sample if it is as long as its micro-batch, in its first or its second
dimension, or a multiple of that because it was flattened. Those rows are picked and joined. Any
other tensor can be given only if all the command's micro-batches had the same.

What could not be replaced, and whether anything was guessed, goes into the step's event. A wrong
gradient is not blamed on the command without a look at those.
"""

import collections
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from harness.events.records import HandedOver, Kept
from harness.events.samples import IGNORED_LABEL
from harness.events.tensors import TensorStore
from harness.scripts.folder import RunFolder
from harness.scripts.given_samples import GivenSamples, Piece, Portion
from harness.scripts.watching import environment
from harness.scripts.watching.sample_values import Use

_MASK = "attention_mask"
# Beside an attention mask, it is known how these are padded.
_PADDED_BY_CONVENTION = (_MASK, "input_ids", "labels", "position_ids", "token_type_ids")


class Giving:
    def __init__(self, table: Path, step: Callable[[], int]) -> None:
        """`step` gives the number of the step that is under way."""
        self._path, self._step = table, step
        self._store = TensorStore(RunFolder(table.parent).tensors)
        self._has_a_mask = self._pads_left = False
        # Of the current step.
        self._given: set[str] = set()
        self._missed = ""
        self._is_guessed = False
        self._places_taken: set[tuple[int, str]] = set()
        self._digests_taken: set[tuple[int, str]] = set()

    @functools.cached_property
    def _table(self) -> GivenSamples:
        return GivenSamples.read(self._path)

    def _micro_batches(self) -> dict[int, Portion]:
        return self._table.micro_batches.get(environment.rank(), {}).get(self._step(), {})

    def use(self, use: Use, tensor: Tensor, is_replaced: bool) -> Tensor | None:
        self._note_mask(use.place, tensor)
        portions = self._micro_batches()
        if use.kind == "batch":
            portions = self._table.batches.get(environment.rank(), {})
        portion = portions.get(use.number)
        if portion is None or use.kind not in self._table.kinds:
            return None
        found = [self._find(use, piece, tensor, is_replaced) for piece in portion.pieces]
        kept = [item for item in found if item]
        self._places_taken.add((use.number, use.place))
        self._digests_taken.update((use.number, item.part.digest) for item in kept)
        if is_replaced:
            return None
        if len(kept) < len(found):
            if use.kind == "noise" or _has_rows(tensor, portion):
                self._miss(use)
            return None
        given = self._fitted(use, tensor, portion, kept)
        if given is None:
            return None
        self._given.add(use.kind)
        self._is_guessed |= portion.is_guessed
        return given.to(tensor.device, tensor.dtype, copy=True)

    def computed(self, result: Tensor, inputs: list[Tensor]) -> None:
        pass

    def cannot_replace(self, operator: str) -> None:
        self._missed = self._missed or f"what the command draws for its {operator}()"

    def end_step(self) -> tuple[list[Kept], HandedOver | None]:
        for number, portion in self._micro_batches().items():
            for kept in (kept for piece in portion.pieces for kept in piece.kept):
                if kept.kind == "noise" and (number, kept.place) not in self._places_taken:
                    self._missed = self._missed or "all the noise that the command draws"
        result = HandedOver(frozenset(self._given), self._missed, self._is_guessed)
        self._given, self._missed, self._is_guessed = set(), "", False
        self._places_taken, self._digests_taken = set(), set()
        return [], result

    def _miss(self, use: Use) -> None:
        if self._missed or not use.meets_graph:
            return
        where = use.place.rpartition("#")[0]
        if use.kind == "batch":
            self._missed = "all tensors of the command's batches"
        elif use.kind != "tensor":
            self.cannot_replace(where.split()[-1])
        elif ":" in where:
            self._missed = f"the command's tensor for {where}"
        else:
            self._missed = "all inputs of the command's model"

    def _find(self, use: Use, piece: Piece, tensor: Tensor, is_replaced: bool) -> Kept | None:
        """At the same place. Another script has other lines, so one that alone fits will do."""
        candidates = [
            kept
            for kept in piece.kept
            if kept.kind == use.kind and _kind_of(kept.part.dtype) == _kind_of(tensor.dtype)
        ]
        same_place = next((kept for kept in candidates if kept.place == use.place), None)
        if same_place or is_replaced or use.kind != "tensor" or not use.meets_graph:
            return same_place
        unused = {
            kept.part.digest: kept
            for kept in candidates
            if kept.meets_graph and (use.number, kept.part.digest) not in self._digests_taken
            if kept.part.region.shape[1:] == tensor.shape[1:]
        }
        return unused.popitem()[1] if len(unused) == 1 else None

    def _fitted(
        self, use: Use, tensor: Tensor, portion: Portion, kept: list[Kept]
    ) -> Tensor | None:
        values = [self._store.whole([item.part]) for item in kept]
        are_alike = len({(item.part.digest, item.part.region) for item in kept}) == 1
        # The labels of a contrastive loss number the rows. Two samples' may do so by chance.
        counts_up = all(map(_counts_up, [tensor, *values])) and len(tensor) > 2
        if (dim := _dimension_of_rows(tensor, portion, values)) is not None:
            if counts_up and use.kind == "tensor":
                return torch.arange(portion.row_count, device="cpu")
            rows = [of_piece.transpose(0, dim) for of_piece in values]
            joined = self._joined(use, tensor.transpose(0, dim), portion, rows)
            return None if joined is None else joined.transpose(0, dim).contiguous()
        fits_whole = are_alike and values[0].shape == tensor.shape
        if fits_whole and torch.equal(values[0].to(tensor.dtype), tensor.cpu()):
            return None
        is_one_batch = len(values) == 1 and portion.row_count == portion.pieces[0].row_count
        if is_one_batch and use.kind in ("batch", "tensor") and use.meets_graph:
            return values[0]
        if use.kind != "early noise" and _is_flattened(tensor, portion, values):
            counts = (piece.row_count for piece in portion.pieces)
            rows = [v.unflatten(0, (count, -1)) for v, count in zip(values, counts, strict=True)]
            per_row = {len(tensor) / portion.replaced_row_count, len(tensor) / portion.row_count}
            self._is_guessed |= any(of_piece.shape[1] not in per_row for of_piece in rows)
            joined = self._joined(use, rows[0], portion, rows)
            return None if joined is None else joined.flatten(0, 1)
        if use.kind == "early noise":  # such as a data set, or a batch that all ranks cut up
            return None
        if fits_whole and use.meets_graph:
            return values[0]
        self._miss(use)
        return None

    def _joined(
        self, use: Use, tensor: Tensor, portion: Portion, values: list[Tensor]
    ) -> Tensor | None:
        """All of these have their rows in the first dimension."""
        # Noise must fit what it is added to. Anything else decides how long the sequences are.
        is_noise = use.kind in ("noise", "early noise")
        shapes = [tuple(item.shape[1:]) for item in ([tensor, *values] if is_noise else values)]
        if len({shape[1:] for shape in shapes}) > 1 or (
            use.kind == "noise" and len(tensor) != portion.row_count
        ):
            self._miss(use)
            return None
        if len(values) > 1 and all(map(_is_a_permutation, values)):
            self._is_guessed = True  # it may hold the numbers of rows, which joining changes
        if len(set(shapes)) > 1:
            for of_piece in values:
                self._note_mask(use.place, of_piece)
            self._note_masks_of(portion)
            is_known = is_noise or use.place.startswith(_PADDED_BY_CONVENTION)
            self._is_guessed |= not (self._has_a_mask and is_known)
            length = shapes[0][0] if is_noise else max(shapes)[0]
            padding = 0 if is_noise else _padding_of(use.place, [tensor, *values])
            values = [_with_length(item, length, padding, self._pads_left) for item in values]
        pairs = zip(values, portion.pieces, strict=True)
        return torch.cat([of_piece[piece.rows] for of_piece, piece in pairs])

    def _note_masks_of(self, portion: Portion) -> None:
        for kept in (kept for piece in portion.pieces for kept in piece.kept):
            if kept.place.startswith(_MASK):
                self._note_mask(kept.place, self._store.whole([kept.part]))

    def _note_mask(self, place: str, tensor: Tensor) -> None:
        if place.startswith(_MASK) and tensor.ndim == 2:
            self._has_a_mask = True
            self._pads_left |= not tensor[:, 0].all()


def _kind_of(dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "bool"
    return "real" if dtype.is_floating_point else "integer"


def _has_rows(tensor: Tensor, portion: Portion) -> bool:
    counts = (portion.replaced_row_count, portion.row_count)
    return tensor.ndim > 0 and any(len(tensor) % count == 0 for count in counts)


def _dimension_of_rows(tensor: Tensor, portion: Portion, values: list[Tensor]) -> int | None:
    """Of two that may be it, the one beside which all other sizes agree."""
    if any(item.ndim != tensor.ndim for item in values):
        return None
    possible = [
        dim
        for dim in range(min(tensor.ndim, 2))
        if tensor.shape[dim] in (portion.replaced_row_count, portion.row_count)
        if [item.shape[dim] for item in values] == [piece.row_count for piece in portion.pieces]
    ]
    for dim in possible:
        if len({item.transpose(0, dim).shape[1:] for item in (tensor, *values)}) == 1:
            return dim
    return 0 if 0 in possible else None


def _is_flattened(tensor: Tensor, portion: Portion, values: list[Tensor]) -> bool:
    return _has_rows(tensor, portion) and all(
        item.ndim > 0 and item.shape[1:] == tensor.shape[1:] and len(item) % piece.row_count == 0
        for item, piece in zip(values, portion.pieces, strict=True)
    )


def _counts_up(tensor: Tensor) -> bool:
    return _is_a_permutation(tensor) and tensor.tolist() == list(range(len(tensor)))


def _is_a_permutation(tensor: Tensor) -> bool:
    is_index = tensor.ndim == 1 and tensor.dtype == torch.int64
    return is_index and sorted(tensor.tolist()) == list(range(len(tensor)))


def _padding_of(place: str, tensors: list[Tensor]) -> int:
    """What a tensor's name or its values suggest: a value that a row ends or begins with twice."""
    if "mask" in place or _kind_of(tensors[0].dtype) != "integer":
        return 0
    if place.startswith("label") or any((tensor == IGNORED_LABEL).any() for tensor in tensors):
        return IGNORED_LABEL
    repeated: collections.Counter[int] = collections.Counter()
    for tensor in tensors:
        if tensor.ndim == 2 and tensor.shape[1] > 1:
            for end, beside in ((-1, -2), (0, 1)):
                repeated.update(tensor[:, end][tensor[:, end] == tensor[:, beside]].tolist())
    return max(repeated, key=repeated.__getitem__, default=0)


def _with_length(values: Tensor, length: int, padding: int, pads_left: bool) -> Tensor:
    """Pads or crops the second dimension."""
    result = values.new_full((len(values), length, *values.shape[2:]), padding)
    shared = min(length, values.shape[1])
    columns = slice(-shared, None) if pads_left else slice(shared)
    result[:, columns] = values[:, columns]
    return result
