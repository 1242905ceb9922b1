"""`python -m harness.emulated COMMAND...` runs a command whose Pythons all have emulated GPUs."""

import os
import sys

from harness import emulated
from harness.building import BuildError
from harness.status import Status


def main(command: list[str]) -> int:
    if not command or command[0].startswith("-"):
        print(__doc__, file=sys.stderr)
        return Status.WRONG_USAGE
    try:
        emulated.build()
        print("shardcheck: on emulated GPUs (no GPU is used)", file=sys.stderr, flush=True)
        os.execvpe(command[0], command, os.environ | emulated.variables())
    except (BuildError, OSError) as error:
        print(f"shardcheck: cannot run {command[0]}: {error}", file=sys.stderr)
        return Status.CANNOT_JUDGE


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
