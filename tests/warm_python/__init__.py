"""A stand-in for the `python` program that has already imported torch.

Many tests run pytest or `shardcheck` in a new process, which starts a forkserver for its ranks.
Both import torch, and that takes longer than the rest of the test. So `server.py` imports it once,
and forks whenever `client.py` is run in place of `python`. The fork gets the client's arguments,
environment, folder, descriptors and signals, and the client exits as the fork does. In the fork
`sys.executable` is the client again, so the Pythons that it starts are warm too.

Nothing of shardcheck is imported ahead. A test of what happens before or while torch is imported,
or of which process is whose child, must use the real `python`.
"""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.ranks.forkserver import SERVER_VARIABLES

FOLDER = Path(__file__).parent


@contextlib.contextmanager
def serving():
    """Gives the path of the program."""
    variables = os.environ | SERVER_VARIABLES
    variables.pop("PYTHONPATH", None)
    # The path of a socket is limited to about 100 characters, which pytest's folders may exceed.
    with tempfile.TemporaryDirectory() as folder:
        address, program = Path(folder, "socket"), Path(folder, "python")
        client = [sys.executable, "-I", "-S", str(FOLDER / "client.py"), str(address)]
        program.write_text(f'#!/bin/sh\nexec {shlex.join(client)} "$@"\n')
        program.chmod(0o755)
        with subprocess.Popen(
            [sys.executable, FOLDER / "server.py", address, program],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as server:
            assert server.stdout.readline() == b"ready\n"
            yield str(program)
