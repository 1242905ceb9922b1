"""The forkserver process: imports once, forks ranks on request, and outlives none of them.

Each rank comes with a *lifeline*, a socket to the parent. The server writes the rank's pid to it,
later its exit code, and kills the rank as soon as the parent lets go of it. A *branch* is another
server, forked like a rank, that adds imports of its own.
"""

import faulthandler
import gc
import inspect
import json
import os
import selectors
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from harness.ranks import descendants, preloading, rank_main, rank_state, wire
from harness.ranks.errors import PreloadFailed
from harness.ranks.source_modules import Preload
from harness.termination import die_with_parent
from harness.unexpected import described

COMMAND = [sys.executable, os.path.join(os.path.dirname(__file__), "server_script.py")]
RANK, BRANCH = b"r", b"b"
#: The lifeline, the rank's channel, its stdout and stderr, and the socket for its dumps.
_DESCRIPTORS_PER_RANK = 5


def plan_variable(control_fd: int, parent: int, stages: list[Preload], early: int) -> dict:
    """The environment entry that has a server import the first ``early`` of ``stages``."""
    # The last entry finds this package even if the parent found it through a relative path.
    path = [*map(str, sys.path), os.path.abspath(os.path.join(__file__, "..", "..", ".."))]
    plan = {"control_fd": control_fd, "parent": parent, "stages": stages, "early": early}
    return {"SHARDCHECK_FORKSERVER": json.dumps({**plan, "path": path})}


def main(control_fd: int, parent: int, stages: list[Preload], early: int) -> NoReturn:
    faulthandler.enable()
    control = socket.socket(fileno=control_fd)
    control.set_inheritable(False)
    restart_environment = {**os.environ, **plan_variable(control_fd, parent, stages, early - 1)}
    gc.disable()  # imports make no garbage, and looking for it takes a fifth of their time
    try:
        with _exiting_if_orphaned(parent):
            preloading.import_all(name for stage in stages[:early] for name in stage)
    except PreloadFailed as error:
        wire.send(control, str(error))
        os._exit(1)
    if early and not preloading.fork_is_safe():
        # An import cannot be undone. Start over, and leave the last stage to the ranks.
        control.set_inheritable(True)
        os.execve(sys.executable, COMMAND, restart_environment)
    sys.stdout.flush()
    sys.stderr.flush()
    inspect.stack()  # its first call indexes every module's file, which each rank would repeat
    gc.freeze()  # or the ranks' collector would copy every shared page
    gc.enable()
    server = _Server(control, parent, tuple(name for stage in stages[early:] for name in stage))
    try:
        wire.send(control, "")
        server.serve()
    except Exception as error:
        print(f"shardcheck's rank server failed: {described(error)}", file=sys.stderr)
    finally:
        server.kill_everything()
        os._exit(0)


def _branch(control_fd: int, log: int, late_imports: Preload) -> NoReturn:
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    control = socket.socket(fileno=control_fd)
    context, variables, stages = wire.receive(control)
    rank_state.inherit(context, variables)
    if late_imports:  # which would spoil this server's forks as they would have its origin's
        main(control.detach(), os.getppid(), [(*late_imports, *stages[-1])], early=0)
    main(control.detach(), os.getppid(), stages, early=len(stages))


@contextmanager
def _exiting_if_orphaned(parent: int) -> Iterator[None]:
    """Watch the parent during slow imports, from a thread that is gone before any fork."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            if os.getppid() != parent:
                os.killpg(0, signal.SIGKILL)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        # The kernel lists a thread for a moment after join returns.
        while os.path.exists(f"/proc/self/task/{watcher.native_id}"):
            time.sleep(0.001)


class _Server:
    def __init__(self, control: socket.socket, parent: int, late_imports: Preload) -> None:
        self._control = control
        self._parent = parent
        self._late_imports = late_imports
        self._lifelines: dict[int, socket.socket] = {}
        self._signals, self._signal_writer = socket.socketpair()
        self._selector = selectors.PollSelector()
        self._selector.register(control, selectors.EVENT_READ)
        self._selector.register(self._signals, selectors.EVENT_READ)
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        descendants.adopt_orphans()

    def serve(self) -> None:
        # A fork of the parent can hold the control socket open, so its pid is watched as well.
        while os.getppid() == self._parent:
            for key, _ in self._selector.select(timeout=1):
                if key.fileobj is self._control:
                    request, fds, _, _ = socket.recv_fds(self._control, 1, _DESCRIPTORS_PER_RANK)
                    if not request:
                        return
                    self._fork(request, fds)
                elif key.fileobj is self._signals:
                    self._signals.recv(4096)
                    self._reap()
                elif self._lifelines.get(key.data) is key.fileobj:
                    self._selector.unregister(key.fileobj)
                    _kill(key.data)

    def kill_everything(self) -> None:
        with suppress(ChildProcessError):
            while children := {*self._lifelines, *descendants.running_children()}:
                for pid in children:
                    _kill(pid)
                self._lifelines.pop(os.wait()[0], None)

    def _fork(self, request: bytes, fds: list[int]) -> None:
        lifeline = socket.socket(fileno=fds[0])
        pid = os.fork()
        if pid == 0:
            try:
                lifeline.close()
                self._shed_server_state()
                if request == BRANCH:
                    _branch(fds[1], fds[2], self._late_imports)
                rank_main.main(fds[1], fds[2], fds[3], fds[4], self._late_imports)
            except BaseException as error:
                print(f"shardcheck failed on a rank: {described(error)}", file=sys.stderr)
            finally:
                os._exit(1)
        for fd in fds[1:]:
            os.close(fd)
        self._lifelines[pid] = lifeline
        self._selector.register(lifeline, selectors.EVENT_READ, pid)
        with suppress(OSError):
            wire.send(lifeline, pid)

    def _shed_server_state(self) -> None:
        os.setsid()
        die_with_parent()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for each in (self._control, self._signals, self._signal_writer, *self._lifelines.values()):
            each.close()

    def _reap(self) -> None:
        ended = []
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                ended.append(child)
        # Whatever a dead rank had started is now a child of this process.
        for pid in descendants.running_children():
            if pid not in self._lifelines:
                _kill(pid)
        for pid, status in ended:
            if lifeline := self._lifelines.pop(pid, None):
                with suppress(KeyError):
                    self._selector.unregister(lifeline)
                with lifeline, suppress(OSError):
                    wire.send(lifeline, os.waitstatus_to_exitcode(status))


def _kill(child: int) -> None:
    """Kill a child and the group that it leads. It is not yet reaped, so the id is still its."""
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(child, signal.SIGKILL)
