"""Where `ProcessGroupNCCL` differs between torch's releases. A CPU build has none to ask."""

import torch
from torch import Tensor

DTYPES = frozenset(
    {
        *(torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.float8_e5m2, torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.float8_e4m3fnuz),
    }
)
#: Whether a send or receive calls `record_stream`. If not, its handle keeps the tensor.
TRANSFERS_RECORD_STREAM = False


def premultiplier(factor: Tensor, dtype: torch.dtype) -> float:
    """What `PREMUL_SUM` multiplies by. A factor that was given as a number is on the CPU."""
    return factor.item()
