"""The processes that torchrun starts, one on each node, which make every call together."""

from __future__ import annotations

import atexit
import enum
import itertools
import os
import threading
import time
from contextlib import suppress
from typing import Any, TypeVar

from harness.ranks import plain_data
from harness.ranks.errors import NodesParted, RanksError
from harness.ranks.ports import LOOPBACK

T = TypeVar("T")

#: A node that gives no sign of life for so long is taken for dead.
SILENCE_SECONDS = 60.0
_HEARTBEAT_SECONDS = 1.0


class Meeting(enum.IntEnum):
    """What nodes meet for. One that has come to a later kind has given up on the earlier ones."""

    IN_A_CALL = 0
    AFTER_A_TEST = 1
    AFTER_THE_RUN = 2


class Nodes:
    """One node alone, until `join` finds more."""

    def __init__(self) -> None:
        self.index, self.count = 0, 1
        self.first_address = LOOPBACK
        self._store: Any = None
        self._round = 0
        self._failure = ""

    def join(self) -> None:
        """Does nothing unless torchrun started this process on one of several nodes."""
        variables = os.environ
        if "TORCHELASTIC_RUN_ID" not in variables or variables.get("GROUP_WORLD_SIZE", "1") == "1":
            return
        if variables.get("LOCAL_WORLD_SIZE") != "1":
            raise RanksError("give torchrun --nproc-per-node=1: each node starts its own ranks")
        import torch.distributed as dist

        # Whatever this process starts is no node.
        run = f"{variables.pop('TORCHELASTIC_RUN_ID')}/{variables['TORCHELASTIC_RESTART_COUNT']}"
        store, self.index, self.count = next(dist.rendezvous("env://"))
        self._store = dist.PrefixStore(f"shardcheck/{run}", store)
        address = variables["MASTER_ADDR"]
        self.first_address = LOOPBACK if address == "localhost" else address
        ending = threading.Event()
        heartbeat = threading.Thread(target=self._beat, args=[ending], daemon=True)
        heartbeat.start()
        # A thread that is inside torch when Python ends aborts the process. The last runs first.
        atexit.register(heartbeat.join, SILENCE_SECONDS)
        atexit.register(ending.set)

    def share_out(self, world_size: int) -> list[range]:
        """Each node's ranks. The first nodes take what is left over, and the last may get none."""
        share, left_over = divmod(world_size, self.count)
        firsts = [node * share + min(node, left_over) for node in range(self.count + 1)]
        return [range(*bounds) for bounds in itertools.pairwise(firsts)]

    def gather(self, value: T, meeting: Meeting = Meeting.IN_A_CALL) -> list[T]:
        """Every node's value, by node. It must be plain data: anyone can write to the store."""
        while self.count > 1:
            if meeting > Meeting.IN_A_CALL:
                self.sound_alarm()  # another node may be waiting for ranks that were never started
            meetings, values = zip(*self._exchange((meeting, value)), strict=True)
            if max(meetings) > meeting:
                raise NodesParted(f"node {meetings.index(max(meetings))} stopped before this point")
            if min(meetings) == meeting:
                return list(values)
        return [value]

    def sound_alarm(self) -> None:
        """Tells the others that the next `gather` need not wait for their ranks."""
        if self.count > 1:
            self._ask("set", f"alarm/{self._round}", "")

    def is_alarmed(self) -> bool:
        return self.count > 1 and bool(self._ask("check", [f"alarm/{self._round}"]))

    def leave(self, status: int) -> int:
        """The worst exit status of all nodes."""
        try:
            status = max(self.gather(status, Meeting.AFTER_THE_RUN))
        except RanksError:
            return status or 1
        if self.count > 1:
            # The store ends with the first node, which must not go while others still read.
            deadline = time.monotonic() + SILENCE_SECONDS
            with suppress(RanksError):
                left = self._ask("add", "left", 1)
                while self.index == 0 and left < self.count and time.monotonic() < deadline:
                    time.sleep(0.01)
                    left = self._ask("add", "left", 0)
        return status

    def _exchange(self, message: Any) -> list[Any]:
        data = plain_data.dumps(message)
        number, self._round = self._round, self._round + 1
        self._ask("set", f"{number}/{self.index}", data)
        messages = [self._await(f"{number}/{node}", node) for node in range(self.count)]
        for read_by_all in (f"{number - 1}/{self.index}", f"alarm/{number - 1}"):
            self._ask("delete_key", read_by_all)
        return [_read(data, node) for node, data in enumerate(messages)]

    def _await(self, key: str, node: int) -> bytes:
        beats, heard, pause = None, time.monotonic(), 0.0005
        while not self._ask("check", [key]):
            if (latest := self._ask("add", f"beats/{node}", 0)) != beats:
                beats, heard = latest, time.monotonic()
            elif time.monotonic() - heard > SILENCE_SECONDS:
                self._failure = f"node {node} gave no sign of life for {SILENCE_SECONDS:g} s"
            time.sleep(pause := min(2 * pause, 0.02))
        return self._ask("get", key)

    def _ask(self, method: str, *arguments: Any) -> Any:
        if not self._failure:
            try:
                return getattr(self._store, method)(*arguments)
            except RuntimeError as error:
                self._failure = f"torchrun's rendezvous is gone: {error}"
        raise NodesParted(self._failure)

    def _beat(self, ending: threading.Event) -> None:
        with suppress(NodesParted):
            while not ending.wait(_HEARTBEAT_SECONDS):
                self._ask("add", f"beats/{self.index}", 1)


def _read(data: bytes, node: int) -> Any:
    try:
        return plain_data.loads(data)
    except Exception as error:
        raise NodesParted(f"cannot read what came in the name of node {node}: {error}") from None


nodes = Nodes()
