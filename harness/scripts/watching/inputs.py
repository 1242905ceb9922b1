"""Reduces a model's inputs to what tells its samples from others."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor

from harness.engines.reader import local
from harness.judge.slices import plain
from harness.scripts.blobs import bytes_of
from harness.scripts.records import Samples

MOST_ROWS = 4096
PROJECTED_ELEMENTS = 2**18
IGNORED_LABEL = -100
_NOT_THE_SAMPLES = re.compile("mask|position|label|target|type_ids|cache")


def tensors_in(value: Any, name: str = "", depth: int = 4) -> Iterator[tuple[str, Tensor]]:
    """Each with the last key on the way to it."""
    if isinstance(value, Tensor):
        yield name, value
    elif depth and isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item, name, depth - 1)
    elif depth and (isinstance(value, Mapping) or hasattr(value, "__dataclass_fields__")):
        items = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key, item in items.items():
            yield from tensors_in(item, str(key), depth - 1)


def data_in(value: Any) -> list[tuple[str, Tensor]]:
    """On the CPU, the tensors that no trained layer has computed."""
    return [
        (name, plain(local(tensor)).cpu())
        for name, tensor in tensors_in(value)
        if tensor.grad_fn is None and tensor.layout == torch.strided and not tensor.is_nested
        if tensor.ndim and tensor.numel() and not tensor.is_meta and not tensor.is_complex()
    ]


def main_of(data: list[tuple[str, Tensor]]) -> Tensor:
    named = [tensor for name, tensor in data if not _NOT_THE_SAMPLES.search(name)]
    return max(named or [tensor for _, tensor in data], key=Tensor.numel)


def samples_of(data: list[tuple[str, Tensor]]) -> Samples:
    main = main_of(data)
    is_real = main.is_floating_point()
    rows = main.reshape(len(main), -1).to(torch.float32 if is_real else torch.int64)
    bag = _bag(rows.view(torch.int32) if is_real else rows)
    rows = rows[: 0 if len(rows) > MOST_ROWS else None]
    return Samples(
        keys=tuple(_keys(row, may_be_padded=not is_real) for row in rows),
        points=_projected(rows) if is_real else None,
        eps=torch.finfo(main.dtype).eps if is_real else 0.0,
        bag=bag,
        tokens=_tokens(dict(data)),
    )


def _keys(row: Tensor, may_be_padded: bool) -> frozenset[int]:
    forms = [row]
    if may_be_padded:
        for end in (0, -1):
            if len(others := (row != row[end]).nonzero()):
                forms.append(row[: others[-1] + 1] if end else row[others[0] :])
    return frozenset(xxhash.xxh3_64_intdigest(bytes_of(form).data) for form in forms)


def _projected(rows: Tensor) -> Tensor:
    rows = rows[:, :PROJECTED_ELEMENTS].double().nan_to_num()
    places = torch.arange(1, rows.shape[1] + 1, dtype=torch.float64, device="cpu")
    rates = torch.arange(2, 10, dtype=torch.float64, device="cpu").sqrt() + 0.1
    return rows @ torch.outer(places.square(), rates).cos()


def _bag(values: Tensor) -> int:
    mixed = values.long() * 0x2545F4914F6CDD1D
    return int(((mixed ^ (mixed >> 29)) * 0x1CE4E5B9BF58476D).sum()) % 2**64


def _tokens(by_name: Mapping[str, Tensor]) -> int | None:
    if (labels := by_name.get("labels")) is not None and labels.ndim > 1:
        return int((labels != IGNORED_LABEL).sum())
    mask = by_name.get("attention_mask")
    return int(mask.sum()) if mask is not None and mask.ndim == 2 else None
