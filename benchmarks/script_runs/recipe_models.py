"""The models of the recipes, each with a data set that it can learn something from."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

LENGTH = 8  # tokens in a sample
CLASSES = 10
IMAGE = (3, 8, 8)
LANGUAGE_MODELS = ("gpt", "lora", "lstm")
IMAGE_MODELS = ("vit", "convnet")
MODELS = (*LANGUAGE_MODELS, *IMAGE_MODELS, "mlp", "regression")


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)


class DecoderLayer(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm, self.feed_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.qkv: nn.Module = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate = nn.Linear(width, 2 * width, bias=False)
        self.up = nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, 4, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        normed = self.feed_norm(x)
        return x + self.dropout(self.down(functional.silu(self.gate(normed)) * self.up(normed)))


class Gpt(nn.Module):
    def __init__(self, vocabulary: int, width: int, dropout: float, is_tied: bool) -> None:
        super().__init__()
        self.tokens, self.positions = Embedding(vocabulary, width), Embedding(LENGTH, width)
        self.layers = nn.ModuleList(DecoderLayer(width, dropout) for _ in range(2))
        self.norm = nn.RMSNorm(width, 1e-5)
        self.head = nn.Linear(width, vocabulary, bias=False)
        if is_tied:
            self.head.weight = self.tokens.weight

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


class Adapted(nn.Module):
    """A frozen layer with a trained correction of low rank."""

    def __init__(self, base: nn.Linear, rank: int = 4) -> None:
        super().__init__()
        self.base = base
        self.lora_a = nn.Linear(base.in_features, rank, bias=False)
        self.lora_b = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + 2 * self.lora_b(self.lora_a(x))


class Lstm(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(tokens))[0])


class Vit(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 4, stride=4)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(5, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 2 * width, dropout, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(len(x), -1, -1), x], dim=1) + self.positions
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x[:, 0]))


class Stack(nn.Module):
    def __init__(self, layers: list[nn.Module], head: nn.Module) -> None:
        super().__init__()
        self.layers, self.head = nn.ModuleList(layers), head

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def _convnet(width: int) -> nn.Module:
    layers: list[nn.Module] = [
        nn.Sequential(
            nn.Conv2d(channels, width, 3, padding=1, bias=False),
            nn.GroupNorm(4, width),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        for channels in (3, width)
    ]
    return Stack(layers, nn.Sequential(nn.Flatten(), nn.Linear(4 * width, CLASSES)))


def _mlp(inputs: int, width: int, depth: int, activation: type[nn.Module], outputs: int) -> Stack:
    sizes = [inputs] + [width] * (depth - 1)
    layers: list[nn.Module] = [nn.Sequential(nn.Linear(n, width), activation()) for n in sizes]
    return Stack(layers, nn.Linear(width, outputs))


def build_model(args: argparse.Namespace) -> nn.Module:
    if args.model == "lstm":
        return Lstm(args.inputs, args.width)
    if args.model == "vit":
        return Vit(args.width, args.dropout)
    if args.model == "convnet":
        return _convnet(args.width)
    if args.model == "mlp":
        return _mlp(args.inputs, args.width, 6, nn.ReLU, CLASSES)
    if args.model == "regression":
        return _mlp(args.inputs, args.width, 2, nn.Tanh, 1)
    model = Gpt(args.inputs, args.width, args.dropout, args.tied)
    if args.model == "lora":
        model.load_state_dict(torch.load(args.pretrained))
        model.requires_grad_(False)
        for layer in model.layers:
            assert isinstance(layer.qkv, nn.Linear)
            layer.qkv = Adapted(layer.qkv)
    return model


def write_pretrained(path: Path, vocabulary: int, width: int, seed: int) -> None:
    """Random weights with a spread of their own stand in for a trained body with a tied head."""
    model = Gpt(vocabulary, width, dropout=0.0, is_tied=True).requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        weight.normal_(1.0 if "norm" in name else 0.0, 0.05, generator=generator)
    torch.save(model.state_dict(), path)


def make_data(args: argparse.Namespace, samples: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(args.data_seed)
    if args.model in LANGUAGE_MODELS:
        # As in text, a few tokens are common and most are rare.
        skewed = torch.rand(samples, LENGTH + 1, generator=generator) ** 3
        tokens = (skewed * args.inputs).long()
        return tokens[:, :-1], tokens[:, 1:]
    shape = IMAGE if args.model in IMAGE_MODELS else (args.inputs,)
    inputs = torch.randn(samples, *shape, generator=generator)
    if args.model == "regression":
        return inputs, inputs[:, :1].sin() + inputs[:, 1:2] * inputs[:, 2:3]
    return inputs, inputs.flatten(1)[:, :CLASSES].argmax(1)


def loss_of(outputs: Tensor, targets: Tensor) -> Tensor:
    if targets.is_floating_point():
        return functional.mse_loss(outputs.float(), targets)
    return functional.cross_entropy(outputs.float().flatten(0, -2), targets.flatten())
