"""`python -m harness.emulated COMMAND...` runs a command whose Pythons all have emulated GPUs.

It names what ran in place of CUDA's own code. If they find a race between streams, it prints that
at the end and exits 1.
"""

import os
import re
import signal
import subprocess
import sys

from harness import emulated
from harness.building import BuildError
from harness.emulated import races, stand_ins
from harness.emulated.race import described
from harness.status import Status
from harness.termination import die_with_parent

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def main(command: list[str]) -> int:
    if not command or command[0].startswith("-"):
        print(__doc__, file=sys.stderr)
        return Status.WRONG_USAGE
    try:
        emulated.build()
        print("shardcheck: on emulated GPUs (no GPU is used)", file=sys.stderr, flush=True)
        with races.collected() as found, stand_ins.collected() as names:
            status = _run(command)
    except (BuildError, OSError) as error:
        print(f"shardcheck: cannot run {command[0]}: {error}", file=sys.stderr)
        return Status.CANNOT_JUDGE
    if names:
        print(f"shardcheck: stand-ins for {'; '.join(names)}", file=sys.stderr)
    if not found:
        return status
    count = f"{len(found)} races" if len(found) > 1 else "1 race"
    print(f"shardcheck: found {count} between streams\n{described(found)}", file=sys.stderr)
    return status or Status.DIVERGES


def _run(command: list[str]) -> int:
    """Its status, as a shell gives it."""
    environment = os.environ | emulated.variables()
    # Machines without a GPU often have it empty, or at -1.
    if re.fullmatch(r"\d+(,\d+)*", chosen := os.environ.get("CUDA_VISIBLE_DEVICES", "")):
        environment["CUDA_VISIBLE_DEVICES"] = chosen
    process = subprocess.Popen(
        command, env=environment, close_fds=False, preexec_fn=die_with_parent
    )
    awaited = {signal.SIGCHLD, *_PASSED_ON}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    while (status := process.poll()) is None:
        got = signal.sigwaitinfo(awaited)
        if got.si_signo in _PASSED_ON and got.si_pid:  # a terminal signals the command itself
            process.send_signal(got.si_signo)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
