"""Seeded synthetic data, made one batch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from components_to_test.registry import Batch

BATCH_SIZE = 4
BATCHES_PER_LOADER = 1024
SEQUENCE_LENGTH = 8
IGNORED = -100  # the label that cross entropy passes over

DrawBatch = Callable[[int, torch.Generator], Batch]
"""Makes the batch of the given number, with no randomness but the given generator's."""


@dataclass(frozen=True)
class SeededBatches:
    """A loader whose batches depend on their number alone."""

    draw: DrawBatch
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Batch:
        number = self.numbers[index]
        return self.draw(number, torch.Generator().manual_seed(number))

    def __iter__(self) -> Iterator[Batch]:
        return (self[index] for index in range(len(self)))


def train_and_test_loaders(draw: DrawBatch) -> tuple[SeededBatches, SeededBatches]:
    return (
        SeededBatches(draw, range(BATCHES_PER_LOADER)),
        SeededBatches(draw, range(BATCHES_PER_LOADER, 2 * BATCHES_PER_LOADER)),
    )


@dataclass(frozen=True)
class LabelledFeatures:
    """Float samples of one shape, each with a random class."""

    shape: tuple[int, ...]
    classes: int

    def __call__(self, number: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        # Multiples of 1/32 up to 2 are exact in bf16, so every precision sees the same input.
        steps = torch.randint(-64, 65, (BATCH_SIZE, *self.shape), generator=generator)
        return steps.to(torch.float32) / 32, _draw_labels(self.classes, generator)


@dataclass(frozen=True)
class LabelledTokens:
    """Token sequences, each with a random class."""

    vocabulary: int
    classes: int

    def __call__(self, number: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        tokens = torch.randint(self.vocabulary, (BATCH_SIZE, SEQUENCE_LENGTH), generator=generator)
        return tokens, _draw_labels(self.classes, generator)


@dataclass(frozen=True)
class NextTokens:
    """Token sequences, labelled at each position with the token that follows."""

    vocabulary: int

    def __call__(self, number: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        text = torch.randint(
            self.vocabulary, (BATCH_SIZE, SEQUENCE_LENGTH + 1), generator=generator
        )
        return text[:, :-1].contiguous(), text[:, 1:].contiguous()


def _draw_labels(classes: int, generator: torch.Generator) -> Tensor:
    return torch.randint(classes, (BATCH_SIZE,), generator=generator)
