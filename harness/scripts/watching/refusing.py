"""Ends a run from inside one of its processes, with the reason.

It uses only the standard library, since a tool such as `aws` may have a Python of its own.
"""

import multiprocessing
import os
import time
from typing import NoReturn

from harness.startup.imports import WATCHED

# Messages in the run's folder.
REFUSAL = "refusal"
DRY_RUN = "dry_run"  # from the supervisor, when it wants to see what follows a launch


def refuse(reason: str) -> NoReturn:
    """It raises no `Exception`, which the script could catch and carry on from."""
    folder = os.environ[WATCHED]
    partial = os.path.join(folder, f"partial-{os.urandom(8).hex()}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(os.fsencode(reason))
        os.replace(partial, os.path.join(folder, REFUSAL))
    except OSError:
        raise SystemExit(f"shardcheck: {reason}") from None
    wait_for_the_end()


def wait_for_the_end() -> NoReturn:
    """The supervisor ends all ranks together. One that left would fail the others."""
    while not os.path.exists(os.path.join(os.environ[WATCHED], DRY_RUN)):
        time.sleep(0.02)
    for worker in multiprocessing.active_children():  # which would hold a pipe open
        worker.kill()
    os._exit(0)  # as if the launch had ended well, so that whatever follows it begins
