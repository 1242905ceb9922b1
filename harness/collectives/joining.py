"""Whole tensors made of the ranks' slices, a few at a time."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from harness.collectives.messages import exchange
from harness.judge.holders import Holders, Spread
from harness.judge.slices import Region

# Tensors are joined this many elements at a time, or one by one if they are larger.
BATCH_ELEMENTS = 2**22


def join(spread: Spread, wanted: Sequence[Collection[str]]) -> Iterator[tuple[str, Tensor]]:
    """Yields, on the CPU, the tensors that are `wanted` by this rank.

    They are those of its own replica, and zero where a holder has no values. All ranks must run
    this to its end.
    """
    holders = spread.holders
    own = {name: values for name, values in spread.own.items() if name in holders.own}
    names = (name for name in holders.of if any(name in names for names in wanted))
    for batch in _batches(holders, names):
        messages = [
            {n: own[n] for n in batch if n in own and n in names and _serves(holders, n, rank)}
            for rank, names in enumerate(wanted)
        ]
        received = exchange(messages)
        for name in batch:
            parts = [
                (holders.by_rank[sender][name], message.pop(name))
                for sender, message in enumerate(received)
                if name in message
            ]
            if parts:
                yield name, _joined(parts)


def join_on(
    ranks: Collection[int], spread: Spread, names: Collection[str] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """These tensors, or all, on `ranks`. The others get nothing."""
    names = spread.holders.of if names is None else names
    everyone = range(len(spread.holders.by_rank))
    return join(spread, [names if rank in ranks else () for rank in everyone])


def judged_on_rank_0(spread: Spread, names: Collection[str] | None = None) -> dict[str, Tensor]:
    """Of tensors that only the judged holders have."""
    return dict(join_on([0], spread._replace(holders=spread.holders.without_replicas()), names))


def _serves(holders: Holders, name: str, receiver: int) -> bool:
    peers = holders.peers(name)
    if receiver in peers:
        return receiver == holders.rank
    return peers[holders.replica(name, receiver) % len(peers)] == holders.rank


def _batches(holders: Holders, names: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    elements = 0
    for name in names:
        size = sum(region.size for region in holders.of[name])
        if batch and elements + size > BATCH_ELEMENTS:
            yield batch
            batch, elements = [], 0
        batch.append(name)
        elements += size
    if batch:
        yield batch


def _joined(parts: list[tuple[Region, Tensor]]) -> Tensor:
    region, values = parts[0]
    if region.is_whole:
        return values.cpu().view(region.shape)
    whole = torch.zeros(region.shape, dtype=values.dtype)
    while parts:  # so that each is freed as it is put in
        region, values = parts.pop()
        region.put(whole, values.cpu())
    return whole
