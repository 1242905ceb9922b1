"""Sets the command's gradient beside those of one process: on the whole batch, and on its shares.

A share is what one pass of one rank read. The mean of one process's gradients on the shares is
plain data parallelism, computed without any of the script's distributed code. So if the command
has that gradient, its reduction and its scale are right, however the samples are coupled.

Without coupling, the gradient of the whole batch is a weighted sum of those of its shares. So what
is left of it after the best such sum is what the coupling does. That also holds for a loss that is
summed or weighted by tokens, and for clipping that we have not seen.

All gradients here are from before clipping, and only their sketches' inner products are kept.
"""

import math
import statistics
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness.checkers.gradient_noise import StepPair
from harness.events.recording import Recording
from harness.events.steps import Step
from harness.judge.tensors import Gap

MOST_SHARES = 16  # each is a run
_COMMAND, _WHOLE, _SHARES = 0, 1, slice(2, None)


class Share(NamedTuple):
    rank: int
    micro_batch: int | None  # None for all of the rank's together


class Combination(NamedTuple):
    """The weighted sum of the shares' gradients that is nearest to the whole batch's."""

    rest: float
    total_weight: float  # 1 for a loss that is a mean, and the number of shares for a sum


def shares_of(step: Step) -> list[Share]:
    """Empty if the step is not split, or into too many."""
    passes = [
        Share(rank, index)
        for rank in step.data_ranks
        for index in range(len(step.micro_batches(rank)))
    ]
    ranks = [Share(rank, None) for rank in step.data_ranks]
    return next((shares for shares in (passes, ranks) if 1 < len(shares) <= MOST_SHARES), [])


class SideBySide:
    """Of the steps in which all runs took a step, and the command's and the whole batch's count."""

    def __init__(
        self,
        command: Recording,
        whole: Recording,
        on_shares: Sequence[Recording] = (),
        shares: Sequence[Share] = (),
        left_out: Collection[int] = (),
    ) -> None:
        self.shares = shares
        # By step and by tensor, the inner products of the command's, the whole's and the shares'.
        self._products: dict[int, dict[str, Tensor]] = {}
        self._weightings: dict[int, list[Tensor]] = {}
        for steps in zip(command.steps, whole.steps, *(r.steps for r in on_shares), strict=False):
            ours = steps[0]
            if ours.number in left_out or any(step.skipping_ranks for step in steps):
                continue
            products = _inner_products(ours, steps[1:])
            if products and all(matrix.isfinite().all() for matrix in products.values()):
                self._products[ours.number] = products
                self._weightings[ours.number] = list(_weightings(ours, shares))

    @property
    def steps(self) -> list[int]:
        return list(self._products)

    def from_the_whole(self) -> dict[tuple[int, str], Gap]:
        """The command's gap, by step and tensor."""
        weights = torch.zeros(2 + len(self.shares), dtype=torch.float64)
        weights[_WHOLE] = 1
        return {
            (step, name): _gap(matrix, weights)
            for step, products in self._products.items()
            for name, matrix in products.items()
        }

    def from_the_shares(self) -> dict[tuple[int, str], Gap]:
        """The same, from their mean. A script may weight them by their samples or their tokens."""
        options = []
        for option in range(min(map(len, self._weightings.values()))):
            gaps = {
                (step, name): _gap(matrix, self._weightings[step][option])
                for step, products in self._products.items()
                for name, matrix in products.items()
            }
            options.append(gaps)
        return min(options, key=lambda gaps: Gap.total(gaps.values()).fit().rest)

    def combination(self, places: Collection[tuple[int, str]]) -> Combination:
        """Its weights are fitted to all tensors, and its rest is that of these steps' tensors."""
        squared, totals = 0.0, []
        for step, products in self._products.items():
            summed = torch.stack(list(products.values())).sum(0)
            fitted = torch.linalg.pinv(summed[_SHARES, _SHARES], hermitian=True)
            rest = torch.zeros(len(summed), dtype=torch.float64)
            rest[_WHOLE], rest[_SHARES] = 1, -fitted @ summed[_SHARES, _WHOLE]
            totals.append(-rest[_SHARES].sum().item())
            for name, matrix in products.items():
                if (step, name) in places:
                    squared += abs((rest @ matrix @ rest).item())
        return Combination(math.sqrt(squared), statistics.mean(totals))


def _inner_products(ours: Step, others: Sequence[Step]) -> dict[str, Tensor]:
    pairs = [StepPair(ours, other) for other in others]
    factors = [statistics.mean(step.clip_factors.values() or [1.0]) for step in (ours, *others)]
    products = {}
    for name in pairs[0].names:
        sketches = list(pairs[0].sketches(name))
        for pair in pairs[1:]:
            has_one = name in pair.names  # an expert may have got none of a share's tokens
            sketches.append(pair.sketches(name)[1] if has_one else torch.zeros_like(sketches[0]))
        rows = torch.stack(
            [s.double().flatten() / f for s, f in zip(sketches, factors, strict=True)]
        )
        products[name] = rows @ rows.T
    return products


def _weightings(step: Step, shares: Sequence[Share]) -> Iterator[Tensor]:
    if not shares:
        return
    samples, tokens = [], []
    for rank, index in shares:
        passes = step.micro_batches(rank)[slice(None) if index is None else slice(index, index + 1)]
        read = [forward.samples for forward in passes if forward.samples]
        samples.append(sum(len(batch.digests) for batch in read))
        tokens.append(sum(batch.tokens or 0 for batch in read))
    for counts in ([1] * len(shares), samples, tokens):
        weights = torch.tensor([0, 0, *(counts if any(counts) else [1] * len(shares))])
        yield weights.double() / weights.sum()


def _gap(products: Tensor, weights: Tensor) -> Gap:
    """Of the command's gradient from the others' with these weights."""
    difference = -weights
    difference[_COMMAND] = 1
    return Gap(
        squared=abs((difference @ products @ difference).item()),
        cross=(difference @ products @ weights).item(),
        truth=abs((weights @ products @ weights).item()),
    )
