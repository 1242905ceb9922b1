"""A folder that all ranks of a case can reach."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness.case import CHECKS, Case
from harness.judge.verdict import CannotJudge
from harness.ranks import NotEnoughDevices
from harness.ranks.nodes import nodes
from harness.termination import sigterm_interrupts

PREFIX = "shardcheck-"
PROBE_BYTES = 2**16
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT)]


@contextlib.contextmanager
def scratch_folder(case: Case) -> Iterator[Path]:
    """What goes wrong on a full disk is not the engine's doing, and cannot be judged."""
    __tracebackhide__ = True
    try:
        folder = tempfile.TemporaryDirectory(prefix=PREFIX)
    except OSError as error:
        raise CannotJudge(f"no scratch folder can be made: {error}. Set TMPDIR") from None
    with sigterm_interrupts(), folder as own:
        first = Path(nodes.gather(own)[0])
        is_ours = _is_ours(first)
        if CHECKS[case.check].writes_files and not (all(nodes.gather(is_ours)) and is_ours):
            raise NotEnoughDevices("checkpoints need a folder that all nodes share: set TMPDIR")
        try:
            yield first
        except Exception as error:
            # torch.save does not say why it failed, and other writers clear away what they began.
            said = next((text for text in _NO_ROOM if text in str(error)), None)
            _require_room(own, said)
            raise
        nodes.gather(None)  # no node reads it any more
        if CHECKS[case.check].writes_files:  # a writer in the background may have failed in silence
            _require_room(own)


def _is_ours(folder: Path) -> bool:
    """Its name came over the network, and checkpoints in it will be unpickled."""
    if folder.is_symlink() or not folder.is_dir() or not folder.name.startswith(PREFIX):
        return False
    status = folder.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _require_room(folder: str, problem: str | None = None) -> None:
    __tracebackhide__ = True
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(os.urandom(PROBE_BYTES))
    except OSError as error:
        problem = error.strerror
    if problem:
        raise CannotJudge(
            f"a disk is full ({problem}). The ranks write to {Path(folder).parent}: "
            "make room, or set TMPDIR"
        ) from None
