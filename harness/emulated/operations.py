"""One of NCCL's operations, and how its ranks make sure that they all mean the same one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from harness.emulated import transport
from harness.emulated.deadlocks import Meeting
from harness.emulated.library import ops
from harness.emulated.tasks import Mismatch
from harness.emulated.transport import Parts

# So that a header fits its fixed size, whatever a path's characters are.
LONGEST_CALL = 240
_OPPOSITES = {"send": "recv", "recv": "send", "connect": "connect"}


class Header(NamedTuple):
    """What a rank tells its peers before any data moves."""

    terms: str
    call: str
    sent: Sequence[int]  # the bytes for each rank, where they may differ
    expected: Sequence[int]
    card: str


@dataclass(frozen=True)
class Operation:
    name: str
    terms: str = ""  # what its ranks must agree on, beside the name
    inputs: Parts = ()
    outputs: Parts = ()
    # It gets gloo's group, and the inputs and outputs as they lie on the host.
    carry: Callable[[Any, Parts, Parts], object] = lambda *_: None
    by_peer: bool = False  # each input goes to one rank, and each output comes from one
    peer: int | None = None  # of a send or a receive
    card: str = ""  # the GPU of a rank that connects

    def on_host(self) -> "Operation":
        """It keeps the memory, and lets the program free its tensors."""
        inputs, outputs = (
            [None if part is None else ops.on_host(part) for part in parts]
            for parts in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs)

    def carry_out(self, gloo: Any, ranks: Sequence[int], meeting: Meeting, call: str) -> None:
        """`ranks` are the group's global ones, and `call` is this rank's in words."""
        if len(call) > LONGEST_CALL:
            call = f"{call[: LONGEST_CALL // 2]}...{call[-LONGEST_CALL // 2 :]}"
        sent, expected = (_sizes(self.inputs), _sizes(self.outputs)) if self.by_peer else ((), ())
        if self.peer is None:
            own = Header(f"{self.name} {self.terms}", call, sent, expected, self.card)
            headers = [Header(*each) for each in transport.gather_headers(gloo, own)]
            require_agreement([*zip(ranks, headers, strict=True)])
            self.carry(gloo, self.inputs, self.outputs)
        else:
            own = Header(self.terms, call, sent, expected, self.card)
            self._transfer(gloo, ranks, f"{meeting.channel}, number {meeting.number}", own)

    def _transfer(self, gloo: Any, ranks: Sequence[int], label: str, own: Header) -> None:
        assert self.peer is not None
        data = [transport.as_bytes(part).clone() for part in self.inputs]
        ours, theirs = f"{label}, {self.name}", f"{label}, {_OPPOSITES[self.name]}"
        answer = Header(*transport.swap_headers(gloo, own, self.peer, ours, theirs))
        require_agreement(sorted([(ranks[gloo.rank()], own), (ranks[self.peer], answer)]))
        for part in data:
            transport.send(gloo, part, self.peer, label)()
        for output, size in zip(self.outputs, _sizes(self.outputs), strict=True):
            transport.fill(output, transport.receive(gloo, size, self.peer, label))


def amount(tensor: Tensor) -> str:
    return f"{tensor.numel()} {str(tensor.dtype).removeprefix('torch.')}"


def _sizes(parts: Parts) -> list[int]:
    return [0 if part is None else part.nbytes for part in parts]


def require_agreement(headers: Sequence[tuple[int, Header]]) -> None:
    """Each has its global rank. Where they disagree, NCCL hangs or corrupts the data."""
    if fault := _disagreement(headers):
        calls = (f"  rank {rank} called {header.call}" for rank, header in sorted(headers))
        raise Mismatch("\n".join([f"mismatched collectives: {fault}", *calls]))
    owners: dict[str, int] = {}
    for rank, header in headers:
        if header.card and (first := owners.setdefault(header.card, rank)) != rank:
            raise Mismatch(
                f"Duplicate GPU detected: rank {first} and rank {rank} are on one CUDA device"
            )


def _disagreement(headers: Sequence[tuple[int, Header]]) -> str:
    if len({header.terms for _, header in headers}) > 1:
        return "the ranks disagree on the call"
    for position, (sender, header) in enumerate(headers):
        for sent, (receiver, theirs) in zip(header.sent, headers, strict=False):
            if sent != (expected := theirs.expected[position]):
                return (
                    f"rank {sender} sends rank {receiver} {sent} bytes, where it expects {expected}"
                )
    return ""
