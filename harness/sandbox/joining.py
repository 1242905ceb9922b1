"""Puts this process under a tracer that did not start it, as a task of `srun` must be."""

import contextlib
import os
import sys
import time

from harness.sandbox import kernel

SANDBOX = "SHARDCHECK_SANDBOX"  # the folder of the tracer that this process belongs under
REQUESTS = "joining"
_PR_SET_PTRACER = 0x59616D61
_PATIENCE_SECONDS = 60


def machine() -> str:
    """Process ids mean the same to two processes only if this does."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()} {os.readlink('/proc/self/ns/pid')}"


def is_traced() -> bool:
    with open("/proc/self/status", "rb") as file:
        return b"TracerPid:\t0\n" not in file.read()


def join(folder: str) -> None:
    """Raises `OSError` if it cannot."""
    with open(f"{folder}/tracer") as file:
        tracer, its_machine = file.read().split(maxsplit=1)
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
        why = f"this process was stopped, as its writes cannot be kept from your files: {error}"
        print(f"shardcheck: {why}", file=sys.stderr, flush=True)
        os._exit(125)


def run_joined() -> None:
    """Becomes the program that the arguments name."""
    if not is_traced():
        join_or_exit()
    os.execvp(sys.argv[1], sys.argv[1:])
