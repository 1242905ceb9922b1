"""A mixture of experts in which each batch calls only two of the four."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from components_to_test.batches import BATCH_SIZE, LabelledFeatures, train_and_test_loaders
from components_to_test.checkpointing import checkpoint_activations
from components_to_test.registry import Batch, Components, non_distributed_component_funcs

FEATURES = 7
CLASSES = 5
COMMON_EXPERTS = 3
RARE_EXPERT = COMMON_EXPERTS
EXPERTS = COMMON_EXPERTS + 1


class ExpertLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(FEATURES, EXPERTS, bias=False)
        self.experts = nn.ModuleList(
            nn.Linear(FEATURES, FEATURES, bias=False) for _ in range(EXPERTS)
        )

    def forward(self, hidden: Tensor, route: Tensor) -> Tensor:
        gates = 2 * self.gate(hidden).sigmoid()
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(route == number)
            if len(rows):
                update = gates[rows, number, None] * expert(hidden[rows]).tanh()
                hidden = hidden.index_add(0, rows, update.to(hidden.dtype))
        return hidden


class MixtureOfExperts(nn.Module):
    """A sample's first column names its expert, so no rounding or training can reroute it."""

    def __init__(self) -> None:
        super().__init__()
        self.mixture = ExpertLayer()
        self.head = nn.Linear(FEATURES, CLASSES)

    def forward(self, samples: Tensor) -> Tensor:
        return self.head(self.mixture(samples[:, 1:], samples[:, 0].round()))


def experts_of_batch(number: int) -> tuple[int, int]:
    """Two experts, and never the pair of the batch before.

    Always two, so that ranks issue equally many collectives of equal size, and an engine that
    pairs them up wrongly computes a wrong result instead of hanging.
    """
    # The second term keeps a rank of three from meeting the same pair in every step.
    first = (number + number // COMMON_EXPERTS) % COMMON_EXPERTS
    # Early, to give it optimizer state; then a gap longer than a step of 16 micro-batches.
    if number % 40 in (0, 5):
        return first, RARE_EXPERT
    return first, (first + 1) % COMMON_EXPERTS


def draw_routed_batch(number: int, generator: torch.Generator) -> Batch:
    features, labels = LabelledFeatures((FEATURES,), CLASSES)(number, generator)
    route = features.new_tensor(experts_of_batch(number)).repeat(BATCH_SIZE // 2)
    return torch.column_stack([route, features]), labels


def build(checkpoint: bool = False) -> nn.Module:
    model = MixtureOfExperts()
    if checkpoint:
        checkpoint_activations(model.mixture)
    return model


@non_distributed_component_funcs.register(name="moe")
def components() -> Components:
    """Ranks that use different experts: gradients reduced into the wrong one, or a hang."""
    train, test = train_and_test_loaders(draw_routed_batch)
    return build, train, test, torch.optim.AdamW, cross_entropy
