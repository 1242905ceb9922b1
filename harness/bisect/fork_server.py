"""Imports the modules in its arguments, then forks to run each script that its input names.

A line of input is the JSON of [script, file for its output, seconds]. The answer is its status.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import sys
from typing import NoReturn


def serve(modules: list[str]) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print as they are imported
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for module in modules:
        with contextlib.suppress(Exception):  # a script that needs it will say so
            importlib.import_module(module)
    gc.freeze()
    for line in sys.stdin:
        sys.stdout.flush()
        if not (child := os.fork()):
            answers.close()
            _become(*json.loads(line))
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)
        print(status, file=answers, flush=True)


def _become(script: str, output: str, seconds: int) -> NoReturn:
    """As `python script`, without its slow clearing up at the end."""
    status = 1
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.alarm(seconds)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND), 1)
        os.dup2(1, 2)
        sys.argv[:], sys.path[0] = [script], os.path.dirname(script)
        try:
            runpy.run_path(script, run_name="__main__")
            status = 0
        except SystemExit:
            raise
        except BaseException:
            sys.excepthook(*sys.exc_info())
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else int(end.code is not None)
    finally:
        sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        serve(sys.argv[1:])
