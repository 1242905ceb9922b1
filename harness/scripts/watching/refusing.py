"""Ends a run from inside one of its processes, with the reason. It needs no torch."""

import multiprocessing
import os
import time
from pathlib import Path
from typing import NoReturn

from harness.startup.imports import WATCHED

DRY_RUN = "dry_run"  # told by the supervisor, when it wants to see what follows a launch


def refuse(reason: str) -> NoReturn:
    """It raises no `Exception`, which the script could catch and carry on from."""
    try:
        # Not above: a tool such as `aws` may have a Python that lacks what this imports.
        from harness.scripts.folder import RunFolder

        RunFolder(Path(os.environ[WATCHED])).tell("refusal", reason)
    except (ImportError, OSError):
        raise SystemExit(f"shardcheck: {reason}") from None
    wait_for_the_end()


def wait_for_the_end() -> NoReturn:
    """The supervisor ends all ranks together. One that left would fail the others."""
    while not os.path.exists(os.path.join(os.environ[WATCHED], DRY_RUN)):
        time.sleep(0.05)
    for worker in multiprocessing.active_children():  # which would hold a pipe open
        worker.kill()
    os._exit(0)  # as if the launch had ended well, so that whatever follows it begins
