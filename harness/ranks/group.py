"""A set of ranks that start, answer and end together."""

import selectors
import time
from collections.abc import Callable, Sequence

from harness import notes
from harness.ranks import diagnosis, flight_recorder
from harness.ranks.config import TIME_TO_DEBUG, settings
from harness.ranks.forkserver import START_TIMEOUT, Forkserver
from harness.ranks.nodes import Nodes, nodes
from harness.ranks.pickling import Parcel
from harness.ranks.placement import Placement
from harness.ranks.ports import LOOPBACK, reserve_port
from harness.ranks.rank_process import RankProcess
from harness.ranks.rank_state import current_context
from harness.ranks.rank_warnings import warn_again
from harness.ranks.wire import Call, Reply, Report, Start, Stop

__tracebackhide__ = True

TEARDOWN_TIMEOUT = 15.0
# How long the other ranks get to report after one has failed. After a skip they get longer,
# since a failure that came too late would be lost, and after an echo its cause is yet to come.
_GRACE_AFTER_FAILURE = 1.0
_GRACE_WITHOUT_FAILURE = 10.0
_DUMP_TIMEOUT = 3.0
_KILL_TIMEOUT = 10.0
_ALARM_POLL = 0.2


class RankGroup:
    """Any error, Ctrl-C included, kills the ranks before it leaves a method."""

    def __init__(self) -> None:
        self._reservation = reserve_port(LOOPBACK if nodes.first_address == LOOPBACK else "")
        self.port: int = nodes.gather(self._reservation.getsockname()[1])[0]
        self._selector = selectors.PollSelector()
        self._ranks: list[RankProcess] = []
        self._on_gpus = False

    def start(self, server: Forkserver, placement: Placement, joined: bool) -> None:
        """``joined`` ranks are in a process group before their first call."""
        try:
            for rank in placement.ranks:
                self._ranks.append(RankProcess(rank, server, self._selector))
            context = current_context()
        except BaseException:
            self.kill()
            raise
        self._on_gpus = placement.backend != "gloo"
        common = placement.world_size, self.port, placement.backend if joined else None
        starts = [
            Start(context, rank, *common, placement.variables(rank, self.port), placement.is_bare)
            for rank in placement.ranks
        ]
        self._exchange(starts, "starting", START_TIMEOUT)

    def call(self, work: Parcel, timeout: float) -> list[Reply]:
        """The replies of all nodes' ranks."""
        message = Call(current_context(), work)
        timeout = timeout if settings.debug_rank is None else TIME_TO_DEBUG
        return self._exchange([message] * len(self._ranks), "the call", timeout)

    def returned(self) -> dict[int, bytes]:
        """The pickled values of the last call, of this node's ranks."""
        return {rank.rank: rank.reply.value for rank in self._ranks if rank.reply}

    def stop(self, timeout: float = TEARDOWN_TIMEOUT) -> None:
        """Each node does this alone, since they need not let go of idle ranks at the same time."""
        timeout = min(timeout, TEARDOWN_TIMEOUT)
        self._exchange([Stop()] * len(self._ranks), "tearing down", timeout, Nodes())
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

    def _exchange(
        self, messages: Sequence[object], phase: str, timeout: float, peers: Nodes = nodes
    ) -> list[Reply]:
        """Send each rank its message. Return only if every one of them reports success."""
        try:
            for rank, message in zip(self._ranks, messages, strict=True):
                rank.send(message, timeout)
            self._await_replies(timeout, peers)
            by_node = peers.gather([rank.report() for rank in self._ranks])
            reports = [report for own in by_node for report in own]
            _pass_on(reports)
            if any(report.fault for report in reports):
                raise diagnosis.failure(reports)
            if any(report.busy for report in reports):
                raise diagnosis.hang(reports, phase, timeout)
            replies = [report.reply for report in reports if report.reply]
            warn_again((report.rank, report.reply.warnings) for report in reports if report.reply)
        except BaseException:
            self.kill()
            raise
        return replies

    def _await_replies(self, timeout: float, peers: Nodes) -> None:
        self._read_until(
            lambda: self._all_reported() or self._has_fault() or peers.is_alarmed(), timeout
        )
        self._drain()
        if self._has_fault() or peers.is_alarmed():
            self._read_until(
                lambda: self._all_reported() or self._has_failure() or peers.is_alarmed(),
                _GRACE_WITHOUT_FAILURE,
            )
            self._read_until(self._all_reported, _GRACE_AFTER_FAILURE)
            debugged = [rank for rank in self._ranks if rank.rank == settings.debug_rank]
            self._read_until(lambda: not any(rank.busy for rank in debugged), TIME_TO_DEBUG)
            peers.sound_alarm()
        elif not self._all_reported():
            self._examine_hang()

    def _examine_hang(self) -> None:
        hung = [rank for rank in self._ranks if rank.busy]
        for rank in hung:
            rank.request_dump()
        self._read_until(lambda: all(rank.dump or not rank.busy for rank in hung), _DUMP_TIMEOUT)
        self._read_until(lambda: False, 0.3)  # a dump comes in pieces, with no mark at its end
        requests = {rank.rank: rank.request_record for rank in self._ranks}
        records = flight_recorder.fetch(requests, _DUMP_TIMEOUT, keep=self._on_gpus)
        for rank in self._ranks:
            rank.record = records[rank.rank]
        for rank in hung:
            rank.reply = rank.fault = None  # too late to count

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
            self._read(min(remaining, 3600 if nodes.count == 1 else _ALARM_POLL))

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


def _pass_on(reports: Sequence[Report]) -> None:
    for report in reports:
        if nodes.index == 0:
            print(report.output, end="")
        for kind, text in report.reply.notes if report.reply else ():
            notes.add(kind, text)
