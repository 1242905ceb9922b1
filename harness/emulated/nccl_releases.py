"""Where `ProcessGroupNCCL` differs between torch's releases. A CPU build has none to ask.

Each fact was read from `libtorch_cuda.so` in the CUDA wheels of 2.11 to 2.16, in the function that
its comment names. From 2.15, the backend "nccl" is a new class, `c10d::nccl2::ProcessGroupNCCL`.
"""

import math

import torch
from torch import Tensor

_RELEASE = tuple(int(number) for number in torch.__version__.split(".")[:2])
_IS_NCCL2 = _RELEASE >= (2, 15)

#: Whether `alltoall_base` without split sizes insists on whole rows. It began to with pull request
#: 191511, which changed gloo too, and this fact alone was taken from there and from gloo.
SPLITS_ONLY_ROWS = _RELEASE >= (2, 14)

#: The keys of `ncclDataType`, and the cases of nccl2's `getNcclDataTypeInternal`.
DTYPES = frozenset(
    {
        torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool,
        torch.float16, torch.bfloat16, torch.float32, torch.float64,
        torch.float8_e5m2, torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.float8_e4m3fnuz,
        *([torch.float4_e2m1fn_x2] if _IS_NCCL2 else []),
    }
)  # fmt: skip
#: Whether a send or receive calls `record_stream`, as `pointToPoint` does. If not, its handle
#: keeps the tensor, as in nccl2's `sendImpl` and `recvImpl`.
TRANSFERS_RECORD_STREAM = not _IS_NCCL2
#: Whether a send or receive takes a transposed tensor, as `check_gpu_single_tensor` does.
TRANSFERS_TAKE_ANY_ORDER = not _IS_NCCL2
#: Whether an unbatched one has a communicator of two ranks. nccl2 has those only as "nccl-lazy".
HAS_PAIR_COMMUNICATORS = not _IS_NCCL2


def scaled_by_one_rank(count: int, itemsize: int) -> int:
    """How many elements a group of one rank gets right under `PREMUL_SUM`.

    Before NCCL 2.29.7, which torch has from 2.12, `oneRankReduce` rounds each block's share down
    before it aligns that, and so may never reach the last elements.
    """
    if _RELEASE >= (2, 12) or not count:
        return count
    blocks, pack = min(32, math.ceil(count * itemsize / 2**14)), 16 // itemsize
    return min(count, blocks * math.ceil(count // blocks / pack) * pack)


def premultiplier(factor: Tensor, dtype: torch.dtype) -> float:
    """What `PREMUL_SUM` really multiplies tensors of `dtype` by.

    `factor` is on the CPU. A Python number comes as a float64 tensor without dimensions, and the
    user's CUDA tensor as a copy of shape (1,) in its own dtype.
    """
    _check_premultiplied(dtype)
    # Before 2.14, `getNcclReduceOp` hands NCCL the address of a float32 where it reads a bf16.
    is_misread = dtype == torch.bfloat16 and _RELEASE < (2, 14)
    stored = torch.float32 if is_misread else dtype
    if factor.dim() > 0:
        _check_tensor_factor(factor, stored)
    # The first bf16 in a float32 is the end of its mantissa, which is zero for a power of two.
    return factor.to(stored).reshape(1).view(dtype)[0].item()


def _check_premultiplied(dtype: torch.dtype) -> None:
    taken = [torch.float16, torch.float32, torch.float64]
    names = "half, float, or double"
    if _RELEASE >= (2, 9):  # The message names bf16 in the wheel of 2.9.1, and not in 2.8.0's.
        taken.append(torch.bfloat16)
        names = "half, float, bfloat16 or double"
    if dtype not in taken:
        error = RuntimeError if _IS_NCCL2 else TypeError
        raise error(f"PreMulSum Data type must be {names}")


def _check_tensor_factor(factor: Tensor, expected: torch.dtype) -> None:
    if factor.dtype == expected:
        return
    if _IS_NCCL2:
        raise RuntimeError("PreMulSum factor type must match input data type")
    raise RuntimeError(
        f"expected scalar type {_name_in_cpp(expected)} but found {_name_in_cpp(factor.dtype)}"
    )


def _name_in_cpp(dtype: torch.dtype) -> str:
    """Such as "Half", from "torch.HalfTensor"."""
    legacy_type = torch.empty(0, dtype=dtype, device="cpu").type()
    return legacy_type.removeprefix("torch.").removesuffix("Tensor")
