"""The messages between the parent, a forkserver and a rank."""

import os
import pickle
import socket
import struct
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Literal

from harness.emulated.race import Race
from harness.notes import Note
from harness.ranks.config import Settings
from harness.ranks.flight_recorder import FlightRecord
from harness.ranks.pickling import Parcel
from harness.ranks.rank_warnings import RankWarning


@dataclass
class Context:
    """What a call inherits from the parent."""

    environment: dict[str, str]
    directory: str
    path: list[str]
    argv: list[str]
    settings: Settings
    parent: int
    coverage: dict[str, Any] | None


@dataclass
class Start:
    """The first message to a rank."""

    context: Context
    rank: int
    world_size: int
    port: int
    #: None leaves the process group to the function that is called.
    backend: str | None
    variables: dict[str, str]
    is_bare: bool


@dataclass
class Call:
    context: Context
    #: A function, its positional arguments and its keyword arguments.
    work: Parcel


@dataclass
class Stop:
    """The last message to a rank."""


FaultKind = Literal[
    "raised", "died", "misbehaved", "preload", "unpicklable", "devices", "skip", "xfail"
]


@dataclass
class Fault:
    kind: FaultKind
    text: str
    #: On the wall clock, which is the one that nodes roughly share.
    time: float
    #: It looks like the result of a peer's going away.
    echo: bool = False
    #: The qualified names of the exception's class and of its bases.
    lineage: tuple[str, ...] = ()

    def is_instance_of(self, exception_type: type) -> bool:
        return qualified_name(exception_type) in self.lineage


def qualified_name(exception_type: type) -> str:
    return f"{exception_type.__module__}.{exception_type.__qualname__}"


@dataclass
class Reply:
    #: A pickle, and so left out of a `Report`, which goes to other nodes.
    value: bytes = b""
    fault: Fault | None = None
    reusable: bool = True
    notes: list[Note] = field(default_factory=list)
    warnings: list[RankWarning] = field(default_factory=list)
    races: list[Race] = field(default_factory=list)
    #: How many collectives, sends and receives this call made on gloo's default group.
    operations: int | None = None


@dataclass
class Report:
    """What the parent knows of one rank at the end of an exchange."""

    rank: int
    pid: int
    reply: Reply | None
    fault: Fault | None
    dump: str
    record: FlightRecord
    #: Kept only on nodes whose own output nobody sees.
    output: str

    @property
    def busy(self) -> bool:
        return self.reply is None and self.fault is None


def send(link: socket.socket, message: Any) -> None:
    with Connection(os.dup(link.fileno())) as connection:
        connection.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


def receive(link: socket.socket) -> Any:
    """Reads nothing past its end: what follows may be another reader's, with descriptors.

    Raises ``EOFError`` if the other end is gone, or stops in the middle.
    """
    with Connection(os.dup(link.fileno())) as connection:
        try:
            data = connection.recv_bytes()
        except OSError:
            raise EOFError from None
    return pickle.loads(data)


def limit_stalls(link: socket.socket, seconds: int) -> None:
    """So that a peer that was stopped in the middle of a message cannot hold this process."""
    for direction in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        link.setsockopt(socket.SOL_SOCKET, direction, struct.pack("ll", seconds, 0))
