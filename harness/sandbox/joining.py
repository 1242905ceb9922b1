"""Puts this process under a tracer that did not start it, as a task of `srun` must be.

On another machine there is no tracer yet. The first task to come there becomes the host of one, in
a folder that is named after the machine, and the others join that.
"""

import contextlib
import itertools
import os
import sys
import time
import zlib
from typing import NoReturn

from harness.sandbox import kernel

SANDBOX = "SHARDCHECK_SANDBOX"  # the folder of the tracer that this process belongs under
NODE = "SHARDCHECK_NODE"  # the name of this machine's folder in a run's, unless it leads the run
NODE_PREFIX = "node-"
REQUESTS = "joining"
TASKS = "tasks"  # in a node's folder, a file for each task that its host must wait for
INSTALLATION = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_HOST = f"""import sys; sys.path[:] = [*filter(None, sys.path), {INSTALLATION!r}]
from harness.scripts.machines.parts import host_the_tasks; host_the_tasks()"""
_PR_SET_PTRACER = 0x59616D61
_PATIENCE_SECONDS = 60


def machine() -> str:
    """Process ids mean the same to two processes only if this does."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()} {os.readlink('/proc/self/ns/pid')}"


def is_traced() -> bool:
    with open("/proc/self/status", "rb") as file:
        return b"TracerPid:\t0\n" not in file.read()


def _tracer_of(folder: str) -> tuple[str, str]:
    """Its id, and its machine."""
    with open(f"{folder}/tracer") as file:
        tracer, its_machine = file.read().split(maxsplit=1)
    return tracer, its_machine


def join(folder: str) -> None:
    """Raises `OSError` if it cannot."""
    tracer, its_machine = _tracer_of(folder)
    if its_machine != machine():
        raise OSError("it is on another machine, or in another container")
    with contextlib.suppress(OSError):  # a kernel without Yama needs no such leave
        kernel.prctl(_PR_SET_PTRACER, int(tracer))
    os.close(os.open(f"{folder}/{REQUESTS}/{os.getpid()}", os.O_CREAT, 0o600))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not is_traced():
        if time.monotonic() > deadline or not os.path.exists(f"/proc/{tracer}"):
            raise OSError("the tracer does not answer")
        time.sleep(0.005)
    kernel.install_filter()


def join_or_exit() -> None:
    try:
        join(os.environ[SANDBOX])
    except OSError as error:
        _exit(str(error))


def _exit(why: str) -> NoReturn:
    what = "this process was stopped, as its writes cannot be kept from your files"
    print(f"shardcheck: {what}: {why}", file=sys.stderr, flush=True)
    os._exit(125)


def run_joined() -> None:
    """Becomes the program that the arguments name."""
    if not is_traced():
        folder = os.environ.get(SANDBOX) or _exit("it was started without shardcheck's variables")
        if not _wait_for_the_tracer(folder, seconds=0):
            _exit(
                f"{os.uname().nodename} cannot see {folder}. "
                "Set TMPDIR to a folder that all nodes share"
            )
        if _tracer_of(folder)[1] == machine():
            join_or_exit()
        else:
            _join_or_host_here(run=os.path.dirname(folder))
    os.execvp(sys.argv[1], sys.argv[1:])


def _join_or_host_here(run: str) -> None:
    """A host ends with its tasks. A task that finds one gone, as a later `srun`'s, tries anew."""
    for attempt in itertools.count(1):
        node = f"{NODE_PREFIX}{os.uname().nodename}-{zlib.crc32(machine().encode()):x}-{attempt}"
        try:
            os.mkdir(f"{run}/{node}", 0o700)
        except FileExistsError:
            pass
        else:
            os.mkdir(f"{run}/{node}/{TASKS}", 0o700)
            os.execv(sys.executable, _hosting(run, node))
        folder = f"{run}/{node}/sandbox"
        if not _wait_for_the_tracer(folder, _PATIENCE_SECONDS):
            _exit("the first task on this machine has started no sandbox")
        with contextlib.suppress(OSError):
            os.close(os.open(f"{run}/{node}/{TASKS}/{os.getpid()}", os.O_CREAT, 0o600))
            join(folder)
            os.environ |= {SANDBOX: folder, NODE: node}
            return


def _hosting(run: str, node: str) -> list[str]:
    """The host needs installed libraries, and must not be watched or join a sandbox itself."""
    return [sys.executable, "-E", "-c", _HOST, run, node, *sys.argv[1:]]


def _wait_for_the_tracer(folder: str, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not os.path.exists(f"{folder}/tracer"):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return True
