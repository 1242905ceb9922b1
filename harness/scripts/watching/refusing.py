"""Ends a run from inside one of its processes, with the reason. It needs no torch."""

import os
import time
from pathlib import Path
from typing import NoReturn

from harness.startup.imports import WATCHED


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
    while os.path.exists(os.environ[WATCHED]):
        time.sleep(1)
    os._exit(1)
