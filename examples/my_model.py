"""A model as people write one: dropout, batch norm, a dict for a batch, and two outputs.

shardcheck check examples/my_model.py:ratings --engine fsdp2
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader

WORDS, FEATURES, STARS = 50, 6, 5


class Ratings(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, 10)
        self.body = nn.Sequential(
            nn.Linear(10 + FEATURES, 14, bias=False), nn.BatchNorm1d(14), nn.ReLU(), nn.Dropout(0.2)
        )
        self.stars = nn.Linear(14, STARS)
        self.price = nn.Linear(14, 1)

    def forward(self, words: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.body(torch.cat([self.words(words).mean(1), features], 1))
        return self.stars(hidden), self.price(hidden)


def loss(output: tuple[Tensor, Tensor], batch: dict[str, Tensor]) -> Tensor:
    stars, price = output
    price_error = functional.mse_loss(price, batch["price"])
    return functional.cross_entropy(stars, batch["stars"]) + price_error


def ratings() -> tuple:
    """Returns (model_builder, train_dataloader, test_dataloader, optimizer_class, criterion)."""
    samples = [
        {
            "words": torch.randint(WORDS, (7,)),
            "features": torch.randn(FEATURES),
            "stars": torch.randint(STARS, ()),
            "price": torch.rand(1),
        }
        for _ in range(512)
    ]
    loader = DataLoader(samples, batch_size=8, shuffle=True)
    return Ratings, loader, loader, torch.optim.AdamW, loss
