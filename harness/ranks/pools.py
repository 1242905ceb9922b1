"""The forkservers and warm ranks that this process keeps between calls."""

import os
import threading
import warnings
from typing import NamedTuple

from harness.ranks.forkserver import Branch, Forkserver
from harness.ranks.group import RankGroup
from harness.ranks.source_modules import Preload, SourceModule

#: Idle groups cost memory, on a GPU too, and a new one costs a fork and a rendezvous.
MAX_WARM_GROUPS = 4
#: Of the servers that hold a test's file. A suite has hundreds, and runs one after the other.
MAX_FILE_SERVERS = 3


class GroupKey(NamedTuple):
    pool: str
    preload: Preload
    world_size: int
    backend: str
    #: CUDA reads this once, so warm ranks cannot follow a change.
    visible_devices: str | None
    leased: tuple[str, ...] = ()


class Pools:
    def __init__(self) -> None:
        self._forget()
        # A fork of this process must neither use nor stop what belongs to the original.
        os.register_at_fork(after_in_child=self._forget)

    def server(self, preload: Preload, backend: str) -> Forkserver:
        """One for each backend, since libraries look for their devices as they are imported."""
        if _ends_in_a_file(preload):
            self.server(preload[:-1], backend)  # which all files share
        with self._lock:
            for lost in [key for key, server in self._servers.items() if server.lost]:
                self._servers.pop(lost).close()
            if (preload, backend) not in self._servers:
                self._servers[preload, backend] = self._new_server(preload, backend)
                of_files = [key for key in self._servers if _ends_in_a_file(key[0])]
                for oldest in of_files[:-MAX_FILE_SERVERS]:
                    self._servers.pop(oldest).close()
            return self._servers[preload, backend]

    def _new_server(self, preload: Preload, backend: str) -> Forkserver:
        if _ends_in_a_file(preload):
            return Branch(self._servers[preload[:-1], backend], preload[-1:])
        for shared in range(len(preload) - 1, 0, -1):
            if origin := self._servers.get((preload[:shared], backend)):
                return Branch(origin, preload[shared:])
        return Forkserver(preload, backend)

    def warm_on(self, key: GroupKey) -> list[tuple[str, ...]]:
        """The devices of the idle groups that would serve, but for their lease."""
        with self._lock:
            return [idle.leased for idle in self._idle if idle._replace(leased=key.leased) == key]

    def take(self, key: GroupKey) -> RankGroup | None:
        """A warm group, which is the caller's alone until it is given back."""
        with self._lock:
            group = self._idle.pop(key, None)
        if group and not group.is_intact():
            group.kill()
            return None
        return group

    def give_back(self, key: GroupKey, group: RankGroup) -> None:
        with self._lock:
            surplus = [self._idle.pop(key)] if key in self._idle else []
            self._idle[key] = group
            if len(self._idle) > MAX_WARM_GROUPS:
                least_recently_used = next(iter(self._idle))
                surplus.append(self._idle.pop(least_recently_used))
        for each in surplus:
            _retire(each)

    def stop(self, pool: str) -> None:
        with self._lock:
            groups = [self._idle.pop(key) for key in list(self._idle) if key.pool == pool]
        for group in groups:
            _retire(group)

    def close(self) -> None:
        groups, servers = self._idle, self._servers
        self._forget()
        try:
            for group in groups.values():
                _retire(group)
        finally:
            for server in reversed(servers.values()):  # a branch ends before its origin
                server.close()

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._servers: dict[tuple[Preload, str], Forkserver] = {}
        self._idle: dict[GroupKey, RankGroup] = {}


def _ends_in_a_file(preload: Preload) -> bool:
    return bool(preload) and isinstance(preload[-1], SourceModule)


def _retire(group: RankGroup) -> None:
    if not group.is_intact():
        group.kill()
        return
    try:
        group.stop()
    except Exception as error:
        # Many calls shared these ranks, and the one now running is not to blame.
        warnings.warn(f"warm ranks did not stop cleanly: {error}", RuntimeWarning, stacklevel=1)
