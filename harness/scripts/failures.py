"""Puts into words why a run gave nothing to judge. It needs no torch."""

import collections
import errno
import shutil
from pathlib import Path

from harness.masking import masked
from harness.unexpected import described

LAST_LINES = 15
LAST_BYTES = 2**16
LEAST_FREE_BYTES = 2**20
_FULL_DISK = "the disk is full: make room in {folder}, or set TMPDIR to a folder on another disk"
_NO_ROOM = ("No space left on device", "Disk quota exceeded")
_NO_GPU = ("not compiled with CUDA", "NCCL built in", "no NVIDIA driver", "No CUDA GPUs")


def explained(error: Exception, what_failed: str) -> str:
    """Describes an exception in shardcheck's own code."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return _FULL_DISK.format(folder="the temporary folder")
    return f"{what_failed}: {described(error)}"


def full_disk(home: Path, output: str = "") -> str:
    """Says that the scratch folder's disk is full, if it is. The command's files go there too."""
    is_full = shutil.disk_usage(home).free < LEAST_FREE_BYTES
    if is_full or any(words in output for words in _NO_ROOM):
        return _FULL_DISK.format(folder=home.parent)
    return ""


def end_of(output: Path) -> str:
    with output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - LAST_BYTES))
        return file.read().decode(errors="replace")


def last_lines(text: str, is_emulated: bool) -> str:
    """Returns the end of the sentence that says that a command failed, from its output."""
    # What a launcher adds after a rank's error says nothing of its cause.
    cause, launchers_part, _ = text.partition("torch/distributed/elastic/multiprocessing/api.py")
    if launchers_part:
        cause = cause.rpartition("\n")[0]
    lines = collections.deque(filter(str.strip, masked(cause or text).splitlines()), LAST_LINES)
    if not lines:
        return ", and printed nothing"
    shown = "".join(f"\n  | {line[:500]}" for line in lines)
    if not is_emulated and any(words in text for words in _NO_GPU):
        shown += "\nIt needs a GPU: --backend emulated runs it without one."
    return f". Its last lines:{shown}"
