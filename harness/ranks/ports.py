"""Ports for the rendezvous."""

import socket

LOOPBACK = "127.0.0.1"


def reserve_port(host: str = LOOPBACK) -> socket.socket:
    """Hold a port until the returned socket is closed.

    The socket is bound but never listens. The kernel then gives its port to nobody who asks for
    any free one, while a server that names it and sets SO_REUSEADDR, as torch's does, may listen.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((host, 0))
    return reservation


def free_port() -> int:
    """A port that is free now. Another process may take it; the one from ``spawn`` is held."""
    with reserve_port() as reservation:
        return int(reservation.getsockname()[1])
