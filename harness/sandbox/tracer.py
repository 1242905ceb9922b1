"""The tracer's process. It runs a shell line, and exits with that line's status."""

import contextlib
import json
import os
import signal
import sys
from typing import NoReturn

from harness.sandbox import joining, kernel
from harness.sandbox.caches import cache_folders
from harness.sandbox.calls import Calls
from harness.sandbox.overlay import Overlay, Unsafe
from harness.termination import die_with_parent
from harness.unexpected import described

# What `control.Sandbox` asks of the tracer.
STOP = signal.SIGTERM
BEGIN_DRY_RUN = signal.SIGUSR1
MARK = signal.SIGUSR2
REWIND = signal.SIGHUP
_ANY_THREAD = 0x40000000  # __WALL
_EXEC, _SECCOMP, _GROUP_STOP = 4, 7, 128  # ptrace's events
_END_OF_CALL = signal.SIGTRAP | 0x80
_STOPPING_SIGNALS = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_SECONDS_BETWEEN_JOINS = 0.05


class Tracer:
    def __init__(self, folder: str, shared: str, line: str) -> None:
        self._folder, self._line = folder, line
        self._overlay = Overlay(f"{folder}/files", shared, cache_folders(line))
        self._calls = Calls(self._overlay)
        self._threads: dict[int, kernel.Thread] = {}
        self._is_in_a_call = False
        self._postponed: int | None = None  # a request that came in the middle of a call

    def run(self) -> int:
        shell = self._start()
        signal.signal(STOP, lambda *_: os.kill(shell, signal.SIGKILL))
        signal.signal(BEGIN_DRY_RUN, self._begin_dry_run)
        signal.signal(MARK, self._mark_or_rewind)
        signal.signal(REWIND, self._mark_or_rewind)
        signal.signal(signal.SIGALRM, self._take_in_joiners)
        signal.setitimer(signal.ITIMER_REAL, _SECONDS_BETWEEN_JOINS)
        self._tell("tracer", f"{os.getpid()} {joining.machine()}")
        try:
            return self._follow(shell)
        finally:
            for number in (STOP, signal.SIGALRM):
                signal.signal(number, signal.SIG_IGN)
            self._tell("written", json.dumps(dict(self._overlay.written())))

    def _start(self) -> int:
        if not kernel.IS_SUPPORTED:
            raise Unsafe(
                f"its writes to {os.getcwd()} cannot be kept from your files on this machine: "
                "that needs Linux on x86-64 or 64-bit Arm"
            )
        may_begin, go = os.pipe()
        shell = os.fork()
        if shell == 0:
            os.close(go)
            self._become_the_shell(may_begin)
        try:
            kernel.seize(shell)
        except OSError as error:
            raise Unsafe(_not_allowed("ptrace", error)) from None
        os.write(go, b"go")
        return shell

    def _become_the_shell(self, may_begin: int) -> NoReturn:
        try:
            if os.read(may_begin, 2):
                for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
                    signal.signal(number, signal.SIG_DFL)
                kernel.install_filter()
                os.execv("/bin/sh", ["/bin/sh", "-c", self._line])
        except OSError as error:
            self._tell("refusal", _not_allowed("seccomp", error))
        finally:
            os._exit(125)

    def _follow(self, shell: int) -> int:
        while True:
            id, status = os.waitpid(-1, _ANY_THREAD)
            if os.WIFSTOPPED(status):
                try:
                    self._resume(id, event=status >> 16, by=os.WSTOPSIG(status))
                except ProcessLookupError:  # it was killed meanwhile
                    continue
            elif id == shell:
                code = os.waitstatus_to_exitcode(status)
                return code if code >= 0 else 128 - code
            else:
                self._forget(id)

    def _resume(self, id: int, event: int, by: int) -> None:
        request, passed_on = kernel.CONTINUE, 0
        if event == _SECCOMP:
            thread = self._threads.get(id) or self._threads.setdefault(id, kernel.Thread(id))
            self._handle(thread)
            if thread.is_rewritten:
                request = kernel.TO_END_OF_CALL
        elif by == _END_OF_CALL:
            self._threads[id].end_call()
        elif event == _EXEC:  # its memory and its registers are new
            self._forget(id)
        elif event == _GROUP_STOP and by in _STOPPING_SIGNALS:
            request = kernel.LISTEN
        elif not event:
            passed_on = by
        kernel.ptrace(request, id, 0, passed_on)

    def _handle(self, thread: kernel.Thread) -> None:
        self._is_in_a_call = True
        try:
            self._calls.handle(thread)
        finally:
            self._is_in_a_call = False
            if self._postponed:
                request, self._postponed = self._postponed, None
                self._mark_or_rewind(request)

    def _mark_or_rewind(self, request: int, *_: object) -> None:
        if self._is_in_a_call:
            self._postponed = request
            return
        if request == MARK:
            self._overlay.mark()
            answer = "marked"
        else:
            self._overlay.rewind()
            self._calls.forget_socket_folders()
            answer = "rewound"
        # Not by `_tell`: on a full disk the tracer must end, or its answer is awaited for ever.
        os.close(os.open(f"{self._folder}/{answer}", os.O_CREAT, 0o600))

    def _forget(self, id: int) -> None:
        if thread := self._threads.pop(id, None):
            thread.close()

    def _take_in_joiners(self, *_: object) -> None:
        requests = f"{self._folder}/{joining.REQUESTS}"
        for name in os.listdir(requests):
            os.unlink(f"{requests}/{name}")
            with contextlib.suppress(OSError):  # it will say that it got no answer
                kernel.seize(int(name))
        signal.setitimer(signal.ITIMER_REAL, _SECONDS_BETWEEN_JOINS)

    def _begin_dry_run(self, *_: object) -> None:
        programs: list[list[str]] = []

        def note(words: list[str]) -> None:
            programs.append(words)
            self._tell("dry-run", json.dumps(programs))

        self._calls.dry_run = note
        self._tell("dry-run", "[]")

    def _tell(self, name: str, text: str) -> None:
        _tell(self._folder, name, text)


def _tell(folder: str, name: str, text: str) -> None:
    with contextlib.suppress(OSError):  # on a full disk, which is then named as the cause
        with open(f"{folder}/{name}.partial", "w", errors="surrogateescape") as file:
            file.write(text)
        os.rename(file.name, f"{folder}/{name}")


def _not_allowed(what: str, error: OSError) -> str:
    return (
        f"its writes to {os.getcwd()} cannot be kept from your files, as {what} is not allowed "
        f"here ({error.strerror}). Leave any debugger or strace, or allow {what} in the container"
    )


def main() -> None:
    """Takes its folder, and the folder that it shares with the supervisor, and the line."""
    folder, shared, line = sys.argv[-3:]
    die_with_parent()
    try:
        status = Tracer(folder, shared, line).run()
    except Unsafe as error:
        _tell(folder, "refusal", str(error))
        status = 125
    except Exception as error:
        _tell(folder, "refusal", f"shardcheck failed to keep its writes apart: {described(error)}")
        status = 125
    os._exit(status)  # and the kernel kills all that is left of the command
