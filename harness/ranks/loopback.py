"""Keeps a rendezvous that names a loopback address there. torch would listen on every interface."""

import errno
import functools
import ipaddress
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from harness.ranks.ports import LOOPBACK

_PARAMETERS = (
    "host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers",
    "multi_tenant", "master_listen_fd", "use_libuv",
)  # fmt: skip


@contextmanager
def stores_on_loopback() -> Iterator[None]:
    """Every way to a rendezvous over TCP, in whatever library, ends in this constructor."""
    from torch.distributed import TCPStore

    construct = TCPStore.__init__

    def confined(store: TCPStore, *args: Any, **kwargs: Any) -> None:
        construct(store, **_confined(dict(zip(_PARAMETERS, args, strict=False), **kwargs)))

    TCPStore.__init__ = confined  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        TCPStore.__init__ = construct  # type: ignore[method-assign]


def _confined(arguments: dict[str, Any]) -> dict[str, Any]:
    host = _loopback_address(arguments.get("host_name", ""))
    if host is None or arguments.get("master_listen_fd") is not None:
        return arguments
    arguments = arguments | {"host_name": host}
    address, family = (host, arguments["port"]), socket.AF_INET6 if ":" in host else socket.AF_INET
    if not arguments.get("is_master"):
        _wait_for_listener(address, family)
        return arguments
    try:
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return arguments  # torch shares its earlier server on this port, or raises its own error
    return arguments | {
        "port": listener.getsockname()[1],
        "use_libuv": arguments.get("use_libuv", True) and _libuv_takes_a_socket(),
        "master_listen_fd": listener.detach(),
    }


def _loopback_address(host: str) -> str | None:
    """Other names are not resolved: a machine's own may be loopback to it, and not to its peers."""
    try:
        return host if ipaddress.ip_address(host).is_loopback else None
    except ValueError:
        return LOOPBACK if host == "localhost" else None


@functools.cache
def _libuv_takes_a_socket() -> bool:
    """In torch 2.5.1 only the store's older server does, and the newer one logs its refusal."""
    from torch.distributed import TCPStore

    listener = socket.create_server((LOOPBACK, 0))
    port, stderr = listener.getsockname()[1], os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        TCPStore(LOOPBACK, port, 1, is_master=True, master_listen_fd=listener.fileno())
    except NotImplementedError:
        listener.close()
        return False
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        listener.detach()  # a store closes the socket that it took
    return True


def _wait_for_listener(address: tuple[str, int], family: int) -> None:
    """Spare the first connection torch's own retry, which sleeps for up to a second."""
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        with socket.socket(family) as probe:
            if probe.connect_ex(address) == 0:
                return
        time.sleep(0.002)
