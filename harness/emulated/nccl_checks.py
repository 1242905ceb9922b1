"""What ProcessGroupNCCL and NCCL refuse, and which memory they use of what they accept."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.emulated import nccl_releases, races
from harness.emulated.communicator import Group
from harness.emulated.library import ops
from harness.emulated.transport import Reducing, Reduction

_LAYOUTS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


def only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise RuntimeError("Expecting one tensor only but got multiple.")
    return tensors[0]


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors}
    if len(devices) != 1:
        names = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"Tensors must be CUDA and dense, and on one device, not on {names}")
    return devices.pop()


def raw(group: Group, tensor: Tensor) -> Tensor:
    """NCCL gets an address and a count, and knows nothing of strides. gloo copies the tensor."""
    if not group.is_nccl:
        return tensor
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    require_dtype(group, tensor)
    last = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize
    if tensor.numel() and last > tensor.untyped_storage().nbytes():
        raise RuntimeError("CUDA error: an illegal memory access was encountered, by NCCL")
    return tensor.as_strided([tensor.numel()], [1])


def contiguous(group: Group, tensor: Tensor) -> Tensor:
    """Its memory, where torch demands that it is contiguous."""
    if group.is_nccl and not any(tensor.is_contiguous(memory_format=way) for way in _LAYOUTS):
        raise ValueError("Tensors must be contiguous")
    return raw(group, tensor)


def dense(group: Group, tensor: Tensor, subject: str = "Tensors") -> Tensor:
    """Its memory, where torch allows its dimensions in any order."""
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    if group.is_nccl and not tensor.permute(by_stride).is_contiguous():
        raise ValueError(f"{subject} must be non-overlapping and dense")
    return raw(group, tensor)


def require_dtype(group: Group, tensor: Tensor) -> None:
    if group.is_nccl and tensor.dtype not in nccl_releases.DTYPES:
        name = tensor.type().removeprefix("torch.cuda.").removesuffix("Tensor")
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {name}")


def require_rank(group: Group, rank: int) -> None:
    if not 0 <= rank < group.size:
        raise ValueError(f"invalid root or peer rank: {rank}, in a group of {group.size}")


def require_one_each(group: Group, parts: Sequence[Tensor]) -> None:
    if len(parts) != group.size:
        raise ValueError(
            f"Incorrect list size {len(parts)}. It should be {group.size}, "
            "same as size of the process group."
        )


def require_alike(parts: Sequence[Tensor], model: Tensor) -> None:
    for index, part in enumerate(parts):
        if part.dtype != model.dtype:
            raise ValueError(f"invalid tensor type at index {index} (expected {model.dtype})")
        if part.shape != model.shape:
            raise ValueError(f"invalid tensor size at index {index} (expected {[*model.shape]})")


def require_share(group: Group, whole: Tensor, share: Tensor) -> None:
    if whole.dtype != share.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
    if whole.numel() != share.numel() * group.size:
        raise ValueError("one tensor's size must be equal to world_size times the other's")


def split_equally(group: Group, tensor: Tensor) -> Sequence[Tensor]:
    """For all_to_all_single without any split sizes."""
    if nccl_releases.SPLITS_ONLY_ROWS or tensor.numel() % group.size:
        return split_rows(group, tensor, [])
    return contiguous(group, tensor).tensor_split(group.size)


def split_rows(group: Group, tensor: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
    """For all_to_all_single."""
    memory = contiguous(group, tensor)
    if not counts and len(tensor) % group.size:
        raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
    counts = counts or [len(tensor) // group.size] * group.size
    if len(counts) != group.size:
        raise RuntimeError("Number of tensor splits not equal to group size")
    if sum(counts) != len(tensor):
        raise RuntimeError("Split sizes doesn't match total dim 0 size")
    row = len(memory) // len(tensor) if len(tensor) else 0
    return memory.split([count * row for count in counts])


def reduction(group: Group, op: Any, dtype: torch.dtype) -> tuple[str, Reducing]:
    """Its name, and how gloo gets the same result."""
    kind = Reduction(ops.reduction(op))
    if group.is_nccl and kind in (Reduction.BAND, Reduction.BOR, Reduction.BXOR):
        raise ValueError(f"Cannot use ReduceOp.{kind.name} with NCCL")
    if dtype.is_floating_point and dtype.itemsize == 1:
        if "fnuz" in str(dtype):
            raise RuntimeError("Unsupported Float8 type for NCCL reduction")
        raise dist.DistBackendError("FP8 reduction support begins with sm90 capable devices")
    if kind == Reduction.PREMUL_SUM:
        with races.unwatched():
            factor = ops.premultiplier(op)
            factor = factor.cpu().reshape(1) if factor.is_cuda else factor
        return kind.name, Reducing(Reduction.SUM, nccl_releases.premultiplier(factor, dtype))
    if kind == Reduction.AVG:
        if dtype == torch.bool:
            raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
        if dtype.is_floating_point:
            return kind.name, Reducing(Reduction.SUM, factor=1 / group.size)
        return kind.name, Reducing(Reduction.SUM, divisor=group.size)
    is_an_or = kind == Reduction.SUM and dtype == torch.bool
    return kind.name, Reducing(Reduction.MAX if is_an_or else kind)
