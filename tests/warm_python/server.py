"""`server.py SOCKET PROGRAM` imports torch, and forks for each client until its input ends."""

import contextlib
import fcntl
import gc
import importlib
import io
import json
import multiprocessing
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import types

import psutil

PRELOADED = ("numpy.random", "torch", "torch._dynamo", "pytest")
MOST_BYTES, MOST_DESCRIPTORS = 2**18, 64


def serve(address):
    """Returns only in a fork, with its client's request and descriptors.

    Each fork is the child of a keeper, a process that stays in touch with the client.
    """
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address)
    listener.listen()
    print("ready", flush=True)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            message, descriptors, _, _ = socket.recv_fds(client, MOST_BYTES, MOST_DESCRIPTORS)
            request = json.loads(message)
            fork = os.fork()
            if fork == 0:
                client.close()
                return request, descriptors
            for descriptor in descriptors:
                os.close(descriptor)
            keep(fork, client)
        client.close()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:  # reaps the keepers that have ended
                pass
    os._exit(0)


def keep(fork, client):
    """Passes the client's signals to the fork, and the fork's status back. Never returns."""
    try:
        ended = os.pidfd_open(fork)
        while ended not in select.select([ended, client], [], [])[0]:
            if number := client.recv(1):
                os.kill(fork, number[0])
            else:  # the client was killed
                os.kill(fork, signal.SIGKILL)
                os.killpg(fork, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
        client.send(str(status).encode())
    finally:
        os._exit(0)


def take_descriptors(received, numbers):
    # A received descriptor may have the number that another one must get, so all move away first.
    lowest_free = max(numbers + received) + 1
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, lowest_free) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def take_the_parent_of(client):
    """A forkserver ends once `os.getppid()` is no longer the process that started it."""
    real_getppid, pid = os.getppid, os.getpid()

    def getppid():
        if os.getpid() == pid:
            with contextlib.suppress(psutil.Error):
                return psutil.Process(client).ppid()
        return real_getppid()

    os.getppid = getppid


def become(request, descriptors, program):
    """Makes this fork like a Python that was started in the client's place."""
    os.setsid()
    take_descriptors(descriptors, request["descriptors"])
    take_the_parent_of(request["client"])
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None
    sys.executable = program
    multiprocessing.set_executable(program)
    added = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = dict.fromkeys([*map(os.path.abspath, added), *sys.path[1:]])
    sys.path_importer_cache.clear()
    sys.modules["numpy.random"].seed()
    sys.modules["torch"].default_generator.seed()


def run(arguments):
    if arguments[0] == "-u" or os.environ.get("PYTHONUNBUFFERED"):
        raw = io.FileIO(sys.stdout.fileno(), "w", closefd=False)
        sys.stdout = sys.__stdout__ = io.TextIOWrapper(raw, write_through=True)
    if arguments[0] == "-u":
        arguments = arguments[1:]
    if arguments[0].startswith(("-c", "-m")) and len(arguments[0]) > 2:  # as in -mpytest
        arguments = [arguments[0][:2], arguments[0][2:], *arguments[1:]]

    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if arguments[0] == "-m":
        sys.argv[:] = ["-m", *arguments[2:]]
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(arguments[1])  # which the interpreter itself calls for -m
    elif arguments[0] == "-c":
        sys.argv[:] = ["-c", *arguments[2:]]
        sys.path.insert(0, "")
        exec(arguments[1], vars(main))
    else:
        sys.argv[:] = arguments
        main.__file__ = os.path.abspath(arguments[0])
        sys.path.insert(0, os.path.dirname(os.path.realpath(main.__file__)))
        with open(main.__file__, "rb") as script:
            code = compile(script.read(), main.__file__, "exec")
        exec(code, vars(main))


def main(address, program):
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    request, descriptors = serve(address)
    become(request, descriptors, program)
    run(request["arguments"])


if __name__ == "__main__":
    main(*sys.argv[1:])
