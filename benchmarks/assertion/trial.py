"""One run of one piece of sharded code, and the collectives that such code is written with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Trial:
    dtype: torch.dtype
    seed: int
    fault: str = ""

    def has(self, fault: str) -> bool:
        return self.fault == fault

    def size(self, least: int, most: int) -> int:
        """Drawn alike on every rank, as all is after the seed is set."""
        return int(torch.randint(least, most + 1, ()))


Result = tuple[Any, Callable[[torch.dtype], Any]]  # the sharded result, and its reference


class Subject(NamedTuple):
    run: Callable[[Trial], Result]
    faults: tuple[str, ...]


SUBJECTS: dict[str, Subject] = {}


def subject(*faults: str) -> Callable[[Callable[[Trial], Result]], Callable[[Trial], Result]]:
    def register(run: Callable[[Trial], Result]) -> Callable[[Trial], Result]:
        SUBJECTS[run.__name__] = Subject(run, faults)
        return run

    return register


def ranks() -> int:
    return dist.get_world_size()


def own(whole: Tensor, dimension: int = 0) -> Tensor:
    return whole.tensor_split(ranks(), dimension)[dist.get_rank()]


def summed(part: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
    dist.all_reduce(total := part.detach().clone(memory_format=torch.contiguous_format), op)
    return total


def gathered(part: Tensor) -> list[Tensor]:
    parts = [torch.empty(part.shape, dtype=part.dtype) for _ in range(ranks())]
    dist.all_gather(parts, part.detach().contiguous())
    return parts


def leaf(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to(dtype, copy=True).requires_grad_()
