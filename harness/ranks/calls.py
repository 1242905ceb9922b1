"""The ways to call a function on ranks."""

import atexit
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from harness.emulated import races
from harness.emulated.race import merged
from harness.ranks import diagnosis, pickling, plain_data, rank_main
from harness.ranks.config import settings
from harness.ranks.devices import resolve_backend
from harness.ranks.errors import CannotPickle, NotEnoughDevices, RanksError
from harness.ranks.group import RankGroup
from harness.ranks.nodes import nodes
from harness.ranks.placement import placed
from harness.ranks.pools import GroupKey, Pools
from harness.ranks.source_modules import Preload, SourceModule
from harness.ranks.wire import Reply

__tracebackhide__ = True

T = TypeVar("T")

_MEETING_TIMEOUT = 3.0

_pools = Pools()
atexit.register(_pools.close)

#: Each is called before every call on ranks.
call_listeners: list[Callable[[], None]] = []


def run_on_ranks(
    func: Callable[..., T],
    *args: Any,
    world_size: int,
    pool: str = "default",
    preload: Sequence[str] = (),
    timeout: float | None = None,
    fresh: bool = False,
) -> list[T]:
    """Call ``func(dist_env, *args)`` on every rank of a live group; return the values by rank.

    The ranks have imported ``preload``, and stay warm for the next call with the same ``pool``,
    ``preload`` and ``world_size``. ``fresh`` ones serve this call only.
    """
    _check_request(func, world_size)
    timeout = settings.timeout if timeout is None else timeout
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    fresh = fresh or settings.fresh
    backend = resolve_backend(world_size)
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    key = GroupKey(pool, _module_names(preload), world_size, backend, visible_devices)
    work = _pack(func, args, {})

    with placed(world_size, backend, _pools.warm_on(key)) as placement:
        key = key._replace(leased=placement.devices)
        group = None if fresh else _warm_group(key)
        if group is None:
            group = RankGroup()
            group.start(_pools.server(key.preload, backend), placement, joined=True)
        replies = group.call(work, timeout)
        returned = group.returned()
        _require_in_step(group, replies)
        if not fresh and all(reply.reusable for reply in replies):
            _pools.give_back(key, group)
        else:
            group.stop(timeout)
    _require_no_race(replies)
    return _values(returned)


def spawn(func: Callable[..., T], nprocs: int = 1, **kwargs: Any) -> list[T]:
    """Call ``func(rank, world_size=, port=, **kwargs)`` in new processes; return values by rank.

    ``func`` joins the process group itself, as with ``launch``. The port is held for it.
    """
    _check_request(func, nprocs)
    if taken := {"world_size", "port"} & kwargs.keys():
        raise TypeError(f"spawn passes {' and '.join(sorted(taken))} to the function itself")
    with placed(nprocs, resolve_backend()) as placement:
        group = RankGroup()
        try:
            work = _pack(func, (), {"world_size": nprocs, "port": group.port, **kwargs})
            server = _pools.server(settings.spawn_preload, placement.backend)
            group.start(server, placement, joined=False)
            replies = group.call(work, settings.timeout)
            returned = group.returned()
            group.stop(settings.timeout)
        finally:
            group.kill()
    _require_no_race(replies)
    return _values(returned)


def run_on_bare_ranks(
    func: Callable[..., T],
    *args: Any,
    world_size: int,
    preload: Preload = (),
    pool: str | None = None,
) -> list[T]:
    """Call ``func(rank, port, *args)`` in what stands for another launcher's processes.

    They have no process group and no ``RANK`` or ``MASTER_PORT``, and they see every device. With
    a ``pool``, they serve its next call in the state that this one leaves, until `stop_pool`.
    Their races are logged for the running test, since a caller's own code may catch errors.
    """
    _check_request(func, world_size)
    if nodes.count > 1:
        raise NotEnoughDevices("this test's own launcher runs on one node only")
    backend = resolve_backend()
    key = GroupKey(pool or "", preload, world_size, backend, os.environ.get("CUDA_VISIBLE_DEVICES"))
    with placed(world_size, backend, _pools.warm_on(key)) as placement:
        key = key._replace(leased=placement.devices)
        group = _pools.take(key) if pool else None
        if group is None:
            group = RankGroup()
            server = _pools.server(preload, backend)
            group.start(server, replace(placement, is_bare=True), joined=False)
        try:
            replies = group.call(_pack(func, (group.port, *args), {}), settings.timeout)
        except CannotPickle:
            group.kill()
            raise
        returned = group.returned()
        if pool and not settings.fresh and all(reply.reusable for reply in replies):
            _pools.give_back(key, group)
        else:
            group.stop(settings.timeout)
    for race in merged(race for reply in replies for race in reply.races):
        races.log(race)
    return _values(returned)


def stop_pool(pool: str) -> None:
    """End the idle ranks of this pool."""
    _pools.stop(pool)


def prestart(preload: Sequence[str | SourceModule] = ()) -> None:
    """Begin the imports for ranks with this ``preload``, without waiting for them."""
    _pools.server(_module_names(preload), resolve_backend())


def shut_down() -> None:
    """End all warm ranks and forkservers now, not at exit. A later call starts new ones."""
    _pools.close()


def _require_no_race(replies: Sequence[Reply]) -> None:
    races.raise_unless_waived(merged(race for reply in replies for race in reply.races))


def _require_in_step(group: RankGroup, replies: Sequence[Reply]) -> None:
    """A collective that some rank never joined would meet the next test's."""
    counts = {reply.operations for reply in replies}
    if len(counts) > 1 and None not in counts:  # which sends and receives can explain too
        try:
            group.call(_pack(_meet, (), {}), _MEETING_TIMEOUT)
        except Exception:
            raise diagnosis.out_of_step(replies) from None


def _meet(_: object) -> None:
    import torch.distributed as dist

    dist.barrier()


def _warm_group(key: GroupKey) -> RankGroup | None:
    group = _pools.take(key)
    warm_everywhere = False
    try:
        warm_everywhere = all(nodes.gather(group is not None))
    finally:
        if group and not warm_everywhere:
            group.kill()
    return group if warm_everywhere else None


def _check_request(func: object, world_size: int) -> None:
    if rank_main.on_a_rank:
        raise RanksError(
            "a rank cannot start ranks. In a script, put the call under"
            ' `if __name__ == "__main__":`; in a test that calls spawn, use a bare dist marker.'
        )
    if not callable(func):
        raise TypeError(f"ranks need a function to call, not {func!r}")
    if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"the number of ranks must be a positive integer, not {world_size!r}")
    for listener in call_listeners:
        listener()


def _module_names(preload: Sequence[str | SourceModule]) -> Preload:
    return (preload,) if isinstance(preload, str) else tuple(preload)


def _pack(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> pickling.Parcel:
    parts = {
        f"the function {getattr(func, '__qualname__', type(func).__name__)}": func,
        **{f"argument {position}": value for position, value in enumerate(args, start=1)},
        **{f"argument {name!r}": value for name, value in kwargs.items()},
    }
    return pickling.pack((func, args, kwargs), parts)


def _values(returned: dict[int, bytes]) -> list[Any]:
    """Each node unpickles what its own ranks returned, and all nodes raise alike."""
    own: list[Any] | CannotPickle
    try:
        own = [_value(rank, pickled) for rank, pickled in returned.items()]
    except CannotPickle as error:
        own = error
    values = []
    for of_a_node in nodes.gather(own):
        if isinstance(of_a_node, CannotPickle):
            raise of_a_node
        values += of_a_node
    return values


def _value(rank: int, pickled: bytes) -> Any:
    try:
        value = pickling.load_result(pickled)
    except Exception as error:
        raise CannotPickle(f"rank {rank} returned what cannot be unpickled: {error}") from error
    try:
        return plain_data.loads(plain_data.dumps(value)) if nodes.count > 1 else value
    except Exception as error:
        raise CannotPickle(f"rank {rank} returned what cannot go to other nodes: {error}") from None
