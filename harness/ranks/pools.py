"""The forkservers and warm ranks that this process keeps between calls."""

import os
import threading
import warnings
from typing import NamedTuple

from harness.ranks.forkserver import Branch, Forkserver
from harness.ranks.group import RankGroup

#: Idle groups cost memory, on a GPU too, and a new one costs a fork and a rendezvous.
MAX_WARM_GROUPS = 4


class GroupKey(NamedTuple):
    pool: str
    preload: tuple[str, ...]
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

    def server(self, preload: tuple[str, ...], backend: str) -> Forkserver:
        """One for each backend, since libraries look for their devices as they are imported."""
        with self._lock:
            for lost in [key for key, server in self._servers.items() if server.lost]:
                self._servers.pop(lost).close()
            if (preload, backend) not in self._servers:
                self._servers[preload, backend] = self._new_server(preload, backend)
            return self._servers[preload, backend]

    def _new_server(self, preload: tuple[str, ...], backend: str) -> Forkserver:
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
        self._servers: dict[tuple[tuple[str, ...], str], Forkserver] = {}
        self._idle: dict[GroupKey, RankGroup] = {}


def _retire(group: RankGroup) -> None:
    if not group.is_intact():
        group.kill()
        return
    try:
        group.stop()
    except Exception as error:
        # Many calls shared these ranks, and the one now running is not to blame.
        warnings.warn(f"warm ranks did not stop cleanly: {error}", RuntimeWarning, stacklevel=1)
