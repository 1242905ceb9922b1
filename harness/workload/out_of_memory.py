"""Tells running out of memory from a fault of the model, wherever the model's errors are caught."""

import torch

from harness.judge.verdict import CannotJudge

# The CPU's allocator, CUDA's runtime and its libraries each raise a RuntimeError in their words.
_WORDS = ("allocate memory", "out of memory", "_ALLOC_FAILED", "std::bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _WORDS)


def lack_of_memory(error: BaseException, activity: str) -> CannotJudge:
    said = str(error).partition("\n")[0] or type(error).__name__
    return CannotJudge(
        f"ran out of memory while {activity}. Use smaller batches, shorter sequences or a smaller "
        f"model, or free some memory. The error was: {said}"
    )


def stop_if_out_of_memory(error: BaseException, activity: str) -> None:
    if is_out_of_memory(error):
        raise lack_of_memory(error, activity) from None
