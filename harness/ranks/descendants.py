"""Keeps track of the processes below this one. Linux only; elsewhere it finds none."""

import os
import sys
from contextlib import suppress

import psutil

from harness.termination import prctl

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own, even one in a new session."""
    prctl(_PR_SET_CHILD_SUBREAPER, 1)


def running_children() -> dict[int, str]:
    """Their command lines, by their ids."""
    if sys.platform != "linux":
        return {}
    try:
        # One system call answers the usual case.
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return {}
    children = {}
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.status() != psutil.STATUS_ZOMBIE:
                children[child.pid] = " ".join(child.cmdline())
    return children


def kill_descendants(spared: int | None = None) -> None:
    """Parents first, so that none starts another. This process must have adopted the orphans.

    The child whose id is `spared` stays, with all that is below it.
    """
    while children := [child for child in psutil.Process().children() if child.pid != spared]:
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        for child in children:
            with suppress(ChildProcessError):
                os.waitpid(child.pid, 0)
