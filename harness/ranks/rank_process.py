"""The parent's handle on one rank: its sockets and pipes, and what has come through them."""

import math
import os
import selectors
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.ranks import faults, wire
from harness.ranks.flight_recorder import FlightRecord
from harness.ranks.forkserver import Forkserver
from harness.ranks.output import LabelledOutput
from harness.ranks.rank_main import DUMP_SIGNAL
from harness.ranks.wire import Fault, Reply, Report


class RankProcess:
    """Registers its descriptors with ``selector``; each key's data is the callable to read it."""

    def __init__(self, rank: int, server: Forkserver, selector: selectors.BaseSelector) -> None:
        self.rank = rank
        self.pid = 0
        self.ended = False
        #: Turns false at the moment of death, where ``ended`` waits for the server's word.
        self.connected = True
        self.reply: Reply | None = None
        self.fault: Fault | None = None
        self.dump = ""
        self.record = FlightRecord()
        self._exit_code: int | None = None
        self._selector = selector
        self._outputs = [LabelledOutput(rank, "stdout"), LabelledOutput(rank, "stderr")]

        with ExitStack() as ours, ExitStack() as theirs:
            lifeline, their_lifeline = socket.socketpair()
            channel, their_channel = socket.socketpair()
            their_fds = [their_lifeline.detach(), their_channel.detach()]
            self._lifeline = ours.enter_context(lifeline)
            self._channel = ours.enter_context(channel)
            readers: dict[int, Callable[[], None]] = {
                lifeline.fileno(): self._read_lifeline,
                channel.fileno(): self._read_channel,
            }
            for output in self._outputs:
                read_end, write_end = os.pipe()
                ours.callback(os.close, read_end)
                their_fds.append(write_end)
                readers[read_end] = partial(_read_pipe, read_end, output.feed)
            self._dumps, their_dumps = socket.socketpair()
            dumps_fd = ours.enter_context(self._dumps).fileno()
            readers[dumps_fd] = partial(_read_pipe, dumps_fd, self._collect_dump)
            their_fds.append(their_dumps.detach())
            for fd in their_fds:
                theirs.callback(os.close, fd)
            server.fork(their_fds)
            self._resources = ours.pop_all()
        for fd, reader in readers.items():
            selector.register(fd, selectors.EVENT_READ, reader)

    @property
    def busy(self) -> bool:
        return self.reply is None and self.fault is None

    def send(self, message: object, timeout: float) -> None:
        self.reply = None
        wire.limit_stalls(self._channel, math.ceil(min(timeout, 2**30)))
        # A rank that cannot take the message shows up as dead or as hung.
        with suppress(OSError):
            wire.send(self._channel, message)

    def request_dump(self) -> None:
        if self.pid and not self.ended:
            with suppress(ProcessLookupError):
                os.kill(self.pid, DUMP_SIGNAL)

    def request_record(self, file: Path) -> None:
        with suppress(OSError):
            self._dumps.send(bytes(file))

    def report(self) -> Report:
        self.flush_output()
        output = "".join(each.take_kept() for each in self._outputs)
        state = self.reply and replace(self.reply, value=b""), self.fault, self.dump, self.record
        return Report(self.rank, self.pid, *state, output)

    def blame_silent_exit(self) -> None:
        """Call this once all that the rank sent has been read."""
        if self.ended and self.busy:
            report = f"{self._how_it_ended()}\n{faults.readable_stacks(self.dump)}"
            self.fault = faults.fault("died", report.rstrip())

    def flush_output(self) -> None:
        for output in self._outputs:
            output.flush()

    def kill(self) -> None:
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._resources.close()

    def _how_it_ended(self) -> str:
        if self._exit_code is None:
            return "was lost with its forkserver"
        if self._exit_code >= 0:
            return f"exited with code {self._exit_code} before finishing"
        if self._exit_code == -signal.SIGKILL:
            return "was killed by SIGKILL, which is also how the kernel frees memory"
        try:
            return f"was killed by {signal.Signals(-self._exit_code).name}"
        except ValueError:
            return f"was killed by signal {-self._exit_code}"

    def _read_lifeline(self) -> None:
        try:
            number = wire.receive(self._lifeline)
        except EOFError:
            self.ended = True
            raise
        if self.pid:
            self._exit_code = number
        else:
            self.pid = number

    def _read_channel(self) -> None:
        try:
            reply = wire.receive(self._channel)
        except EOFError:
            self.connected = False
            raise
        self.reply = reply
        self.fault = self.fault or reply.fault

    def _collect_dump(self, chunk: bytes) -> None:
        self.dump += chunk.decode(errors="replace")


def _read_pipe(fd: int, sink: Callable[[bytes], None]) -> None:
    chunk = b""
    with suppress(ConnectionResetError):  # a socket whose rank died with a request unread
        chunk = os.read(fd, 2**16)
    if not chunk:
        raise EOFError
    sink(chunk)
