"""The flags, the padded text and the small model that the scripts share."""

import argparse
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

VOCABULARY, WIDTH, BATCH, EPOCHS = 40, 16, 8, 2
IGNORED = -100


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    add = parser.add_argument
    add("--strategy", default="ddp", help="or fsdp, fsdp2, deepspeed1, deepspeed2, deepspeed3")
    add("--precision", choices=("fp32", "bf16", "fp16"), default="fp32")
    add("--accumulate", type=int, default=1)
    add("--seed", type=int, default=0)
    add("--out", required=True, metavar="FOLDER")
    add("--short-last-step", action="store_true", help="an epoch ends with half a step's samples")
    add("--tokens-by-rank", action="store_true", help="the Trainer counts each rank's tokens apart")
    add("--save", action="store_true", help="stop after the first epoch, and save")
    add("--resume", action="store_true", help="go on from there")
    args = parser.parse_args()
    args.ranks = int(os.environ.get("WORLD_SIZE", 1))
    args.micro_batch = BATCH // args.ranks // args.accumulate
    args.stage = int(args.strategy[-1]) if args.strategy.startswith("deepspeed") else 0
    if args.ranks == 1:  # or the Trainer would spread the batch over all GPUs
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.partition(",")[0]
    torch.manual_seed(args.seed)
    return args


def texts(args: argparse.Namespace) -> Any:
    lengths = torch.randint(3, 17, (3 * BATCH - BATCH // 2 * args.short_last_step,))
    return [torch.randint(1, VOCABULARY, (length,)) for length in lengths.tolist()]


def padded(batch: list[Tensor]) -> dict[str, Tensor]:
    """To the longest of the batch."""
    tokens = pad_sequence(batch, batch_first=True)
    labels = tokens.masked_fill(tokens == 0, IGNORED)
    labels[:, 0] = IGNORED  # nothing predicts the first token
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def zero_config(stage: int) -> dict[str, Any]:
    """The usual buckets take gigabytes."""
    sizes = {"reduce_bucket_size": 2000, "allgather_bucket_size": 2000}
    return {"zero_optimization": {"stage": stage, **sizes}, "zero_allow_untested_optimizer": True}


def schedule(step: int) -> float:
    return 0.8**step


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.mix(self.norm(hidden)).chunk(3, -1)
        return hidden + nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True
        )


class TextModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids: Tensor, labels: Tensor, **_: Tensor) -> Tensor:
        """Each text counts the same, so that the mean does not depend on how a batch is cut."""
        logits, targets = self.head(self.blocks(self.embedding(input_ids))).float(), labels[:, 1:]
        losses = nn.functional.cross_entropy(logits[:, :-1].mT, targets, reduction="none")
        return (losses.sum(1) / (targets != IGNORED).sum(1)).mean()
