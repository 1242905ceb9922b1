"""Makes a GPU compute in the precision that was asked for, and the same thing twice."""

import contextlib
import os
from collections.abc import Callable, Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def make_comparable(device: torch.device) -> None:
    """An op that has no deterministic kernel still runs, and warns."""
    if device.type != "cuda":
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True, warn_only=True)


@contextlib.contextmanager
def strictly() -> Iterator[None]:
    mode = torch.get_deterministic_debug_mode()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def unrepeatable_op(train: Callable[[], object]) -> str | None:
    """The first that `train` calls for which torch has no deterministic kernel."""
    try:
        with strictly():
            train()
    except RuntimeError as error:
        op, says_so, _ = str(error).partition(" does not have a deterministic implementation")
        return op if says_so else None  # the check will meet any other error too, and report it
    return None


def bit_for_bit(unrepeatable: str | None) -> contextlib.AbstractContextManager[object]:
    """Fused attention has a deterministic backward pass, but takes it only in the strict mode.

    A model that the strict mode refuses gets the unfused attention.
    """
    return sdpa_kernel(SDPBackend.MATH) if unrepeatable else strictly()
