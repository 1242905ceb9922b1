"""The models and optimizers of the hand-written loop."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

WIDTH, CLASSES = 16, 12


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.drop(self.down(self.up(self.norm(hidden)).relu()))


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first: nn.Module = nn.Linear(7, WIDTH)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, CLASSES)
        self.register_buffer("gain", torch.linspace(1, 2, WIDTH), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(
            self.blocks(self.first(inputs) * self.get_buffer("gain").to(self.head.weight.dtype))
        )

    @staticmethod
    def data(samples: int) -> TensorDataset:
        return TensorDataset(torch.randn(samples, 7), torch.randint(CLASSES, (samples,)))


class Language(Mlp):
    """With attention, and a head that is tied to the embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.mix = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        nn.init.normal_(self.first.weight, std=0.3)
        self.head.weight = self.first.weight

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.first(inputs)
        heads = self.mix(hidden)[:, None].chunk(3, -1)
        attended = nn.functional.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True)  # type: ignore[misc]
        return self.head(self.blocks(hidden + attended[:, 0]))

    @staticmethod
    def data(samples: int) -> TensorDataset:
        tokens = torch.randint(CLASSES, (samples, 10))
        return TensorDataset(tokens[:, :-1], tokens[:, 1:])


class Convolutional(Mlp):
    """Large enough that rounding now and then takes a value across a ReLU's corner."""

    def __init__(self, norm: Callable[[int], nn.Module] = nn.Identity) -> None:
        super().__init__()
        layers = [nn.Conv2d(3, 24, 3), norm(24), nn.ReLU(), nn.Conv2d(24, 24, 3), nn.ReLU()]
        self.first = nn.Sequential(*layers, nn.MaxPool2d(4), nn.Flatten(), nn.Linear(600, WIDTH))

    @staticmethod
    def data(samples: int) -> TensorDataset:
        return TensorDataset(torch.randn(samples, 3, 24, 24), torch.randint(CLASSES, (samples,)))


class BatchNormed(Convolutional):
    def __init__(self) -> None:
        super().__init__(nn.BatchNorm2d)


class Noisy(Mlp):
    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs + torch.randn_like(inputs))


MODELS: dict[str, type[Mlp]] = {
    "mlp": Mlp,
    "language": Language,
    "convolutional": Convolutional,
    "batch_norm": BatchNormed,
    "noisy": Noisy,
}


def own_optimizer(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    class Normed(torch.optim.Optimizer):
        """Steps by the momentum over its norm, so it needs whole tensors."""

        def __init__(self, groups: Iterable[Any], lr: float = 0.02) -> None:
            super().__init__(groups, {"lr": lr, "weight_decay": 0.0})
            self.beta = 0.9

        @torch.no_grad()
        def step(self, closure: Any = None) -> None:  # type: ignore[override]
            for group in self.param_groups:
                for weight in (w for w in group["params"] if w.grad is not None):
                    momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                    momentum.lerp_(weight.grad, 1 - self.beta)
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(momentum / (momentum.norm() + 1e-3), alpha=group["lr"])

    return Normed(groups)


OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "fused": lambda groups: torch.optim.AdamW(groups, fused=True),
    "sgd": lambda groups: torch.optim.SGD(groups, momentum=0.9),
    "adafactor": torch.optim.Adafactor,
    "muon": torch.optim.AdamW,  # for all but the blocks' matrices
    "own": own_optimizer,
}


def groups_of(model: nn.Module, decay: float) -> list[dict[str, Any]]:
    """By name, since an engine may have flattened the tensors."""
    named = list(model.named_parameters())
    spared = [weight for name, weight in named if name.endswith("bias") or "norm" in name]
    others = [weight for _, weight in named if all(weight is not other for other in spared)]
    groups = [{"params": others, "weight_decay": decay}, {"params": spared, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]
