"""A set of ranks that start, answer and end together."""

import selectors
import time
from collections.abc import Callable, Sequence

from harness.ranks import diagnosis
from harness.ranks.forkserver import START_TIMEOUT, Forkserver
from harness.ranks.pickling import Parcel
from harness.ranks.ports import reserve_port
from harness.ranks.rank_process import RankProcess
from harness.ranks.rank_state import current_context
from harness.ranks.wire import Call, Reply, Start, Stop, encode

__tracebackhide__ = True

TEARDOWN_TIMEOUT = 15.0
# How long the other ranks get to report after one has failed. After a skip they get longer,
# since a failure that came too late would be lost, and after an echo its cause is yet to come.
_GRACE_AFTER_FAILURE = 1.0
_GRACE_WITHOUT_FAILURE = 10.0
_DUMP_TIMEOUT = 3.0
_KILL_TIMEOUT = 10.0


class RankGroup:
    """Any error, Ctrl-C included, kills the ranks before it leaves a method."""

    def __init__(self) -> None:
        self._reservation = reserve_port()
        self.port: int = self._reservation.getsockname()[1]
        self._selector = selectors.PollSelector()
        self._ranks: list[RankProcess] = []

    def start(self, server: Forkserver, world_size: int, backend: str | None) -> None:
        try:
            for rank in range(world_size):
                self._ranks.append(RankProcess(rank, server, self._selector))
            context = current_context()
        except BaseException:
            self.kill()
            raise
        starts = [Start(context, n, world_size, self.port, backend) for n in range(world_size)]
        self._exchange([encode(start) for start in starts], "starting", START_TIMEOUT)

    def call(self, work: Parcel, timeout: float) -> list[Reply]:
        message = encode(Call(current_context(), work))
        return self._exchange([message] * len(self._ranks), "the call", timeout)

    def stop(self, timeout: float = TEARDOWN_TIMEOUT) -> None:
        timeout = min(timeout, TEARDOWN_TIMEOUT)
        self._exchange([encode(Stop())] * len(self._ranks), "tearing down", timeout)
        self.kill()

    def is_intact(self) -> bool:
        """Whether every rank has survived its idle time."""
        self._drain()
        return all(rank.connected and not (rank.ended or rank.fault) for rank in self._ranks)

    def kill(self) -> None:
        ranks, self._ranks = self._ranks, []
        try:
            for rank in ranks:
                rank.kill()
            # Waiting means that their GPU memory is free before the next ranks want it.
            self._read_until(lambda: all(rank.ended for rank in ranks), _KILL_TIMEOUT)
        finally:
            self._selector = selectors.PollSelector()
            self._reservation.close()
            for rank in ranks:
                rank.close()
                rank.flush_output()

    def _exchange(self, messages: Sequence[bytes], phase: str, timeout: float) -> list[Reply]:
        """Send each rank its message. Return only if every one of them reports success."""
        ranks = self._ranks
        try:
            for rank, message in zip(ranks, messages, strict=True):
                rank.send(message, timeout)
            self._read_until(lambda: self._all_reported() or self._has_fault(), timeout)
            self._drain()
            if self._has_fault():
                self._read_until(
                    lambda: self._all_reported() or self._has_failure(), _GRACE_WITHOUT_FAILURE
                )
                self._read_until(self._all_reported, _GRACE_AFTER_FAILURE)
                raise diagnosis.failure(ranks)
            if not self._all_reported():
                raise self._hang(phase, timeout)
            for rank in ranks:
                rank.flush_output()
        except BaseException:
            self.kill()
            raise
        return [rank.reply for rank in ranks if rank.reply]

    def _hang(self, phase: str, timeout: float) -> BaseException:
        hung = [rank for rank in self._ranks if rank.busy]
        for rank in hung:
            rank.request_dump()
        self._read_until(lambda: all(rank.dump or not rank.busy for rank in hung), _DUMP_TIMEOUT)
        self._read_until(lambda: False, 0.3)  # a dump comes in pieces, with no mark at its end
        for rank in hung:
            rank.reply = rank.fault = None  # too late to count
        return diagnosis.hang(self._ranks, phase, timeout)

    def _all_reported(self) -> bool:
        return not any(rank.busy for rank in self._ranks)

    def _has_fault(self) -> bool:
        return any(rank.fault for rank in self._ranks)

    def _has_failure(self) -> bool:
        faults = [rank.fault for rank in self._ranks if rank.fault]
        return any(not fault.echo and fault.kind not in diagnosis.OUTCOMES for fault in faults)

    def _read_until(self, condition: Callable[[], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while True:
            if any(rank.ended and rank.busy for rank in self._ranks):
                self._drain()
                for rank in self._ranks:
                    rank.blame_silent_exit()
            remaining = deadline - time.monotonic()
            if condition() or remaining <= 0:
                return
            self._read(min(remaining, 3600))

    def _drain(self) -> None:
        """Read what has already arrived, but do not chase a rank that never stops printing."""
        for _ in range(64):
            if not self._read(0):
                return

    def _read(self, timeout: float) -> bool:
        ready = self._selector.select(timeout)
        for key, _ in ready:
            try:
                key.data()
            except EOFError:
                self._selector.unregister(key.fd)
        return bool(ready)
