"""Takes whole tensors, as ranks make them, to the ranks that judge their slices."""

from collections.abc import Callable, Mapping

from torch import Tensor

from harness.collectives.messages import exchange
from harness.judge.holders import Holders

Receiver = Callable[[str, Tensor], None]  # of a tensor's name, and of its slice on the CPU

# An eager delivery starts a round as soon as this many elements wait.
WAITING_ELEMENTS = 2**22


class Delivery:
    """In a round each rank sends what it has, so ranks may make any tensors in any order."""

    def __init__(self, holders: Holders, receivers: Mapping[str, Receiver], eager: bool) -> None:
        """An `eager` one must not be given tensors while other collectives are under way."""
        self._holders, self._receivers, self._eager = holders, receivers, eager
        self._waiting: list[tuple[str, str, Tensor]] = []

    def put(self, receiver: str, name: str, whole: Tensor) -> None:
        """The tensor must stay as it is until it has gone."""
        self._waiting.append((receiver, name, whole))
        if self._eager and sum(t.numel() for *_, t in self._waiting) >= WAITING_ELEMENTS:
            self._round(done=False)

    def settle(self) -> None:
        """Returns when all ranks have called this, and all that they put has arrived."""
        while not self._round(done=True):
            pass

    def _round(self, done: bool) -> bool:
        parcels: list[list[tuple[str, str, Tensor]]] = [[] for _ in self._holders.by_rank]
        for receiver, name, whole in self._waiting:
            for region, (judge, *_) in self._holders.of.get(name, {}).items():
                parcels[judge].append((receiver, name, region.of(whole)))
        self._waiting.clear()
        received = exchange([(done, parcel) for parcel in parcels])
        for _, parcel in received:
            for receiver, name, values in parcel:
                self._receivers[receiver](name, values.cpu())
        return all(sender_is_done for sender_is_done, _ in received)
