"""Starts a forkserver, with the parent's ``sys.path``.

A file, and not ``python -c``: ColossalAI's logger calls ``inspect.stack``, which searches all
modules for a frame without a file each time.
"""

import json
import os
import sys

if __name__ == "__main__":
    plan = json.loads(os.environ.pop("SHARDCHECK_FORKSERVER"))
    sys.path[:] = plan.pop("path")

    from harness.ranks.server import main

    main(**plan)
