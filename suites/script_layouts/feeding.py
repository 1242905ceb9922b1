"""A small language model under DDP, fed in ways that no DataLoader's indices steer.

One process reads other samples than two ranks do, or draws other noise, so as a baseline it must be
given theirs. `--batch` counts the samples of a whole step.
"""

import argparse
import itertools
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

WORDS, WIDTH, LENGTH, FILES, ROWS = 50, 16, 12, 4, 32
SOURCES = ("files", "random-places", "packed", "stream", "padded-stream", "sampler", "time-first")
FAULTS = ("sum", "detached", "same-files", "overlap", "restart", "mean-by-rank")

parser = argparse.ArgumentParser()
parser.add_argument("source", choices=SOURCES)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--first-file", type=int, default=0)
parser.add_argument("--prefetch", action="store_true", help="between forward and backward")
parser.add_argument("--noise", choices=("embeddings", "diffusion"))
parser.add_argument("--recompute", action="store_true")
parser.add_argument("--count-early", action="store_true", help="the tokens, as a Python number")
parser.add_argument("--context", type=int, default=1, help="ranks that share each sequence")
parser.add_argument("--cut", choices=("contiguous", "zigzag"), default="contiguous")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--fault", choices=FAULTS)
args = parser.parse_args()

world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
replicas = world // args.context
replica, part = divmod(rank, args.context)
size = args.batch // replicas // args.accumulate


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.level = nn.Embedding(WORDS, WIDTH), nn.Linear(1, WIDTH)
        self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WORDS)
        unused = self.words if args.noise == "diffusion" else self.level
        unused.requires_grad_(False)

    def layer(self, hidden):
        if args.noise == "embeddings":
            hidden = hidden + torch.zeros_like(hidden).uniform_(-0.5, 0.5)
        return self.body(hidden).tanh()

    def forward(self, input_ids, attention_mask=None, level=None):
        if level is None:
            hidden = self.words(input_ids)
        else:
            hidden = input_ids + self.level(level[:, None, None])
        if args.recompute:
            mixed = checkpoint(self.layer, hidden, use_reentrant=False)
        else:
            mixed = self.layer(hidden)
        if args.fault == "detached":
            mixed = mixed + (mixed.detach() - mixed) * (rank == world - 1) / 2
        return self.head(hidden + mixed)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def collate(rows):
    tokens = pad_sequence(rows, batch_first=True)
    mask = (tokens[:, :-1] != 0).long()
    labels = tokens[:, 1:].masked_fill(tokens[:, 1:] == 0, -100)
    return {"input_ids": tokens[:, :-1], "attention_mask": mask, "labels": labels}


def shifted(tokens):
    return {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]}


def micro_batches(files):
    first = 0 if args.fault == "same-files" else replica
    rows = files.roll(-args.first_file, 0)[first::replicas].flatten(0, 1)
    if args.fault == "overlap":
        rows = files.flatten(0, 1)[2 * replica :]
    if args.fault == "restart":
        rows = rows[: 2 * size * args.accumulate].repeat(ROWS, 1)
    if args.source == "files":
        yield from map(shifted, rows.split(size))
    elif args.source == "time-first":
        for tokens in rows.split(size):
            yield {"input_ids": tokens.T[:-1], "labels": tokens.T[1:].flatten()}
    elif args.source == "random-places":
        text = files.flatten()
        while True:
            starts = torch.randint(len(text) - LENGTH, (size,))
            yield shifted(torch.stack([text[start : start + LENGTH + 1] for start in starts]))
    elif args.source == "packed":
        tokens = itertools.chain.from_iterable(DataLoader(Stream(rows[:, :7]), batch_size=None))
        buffer = torch.empty(size, LENGTH + 1, dtype=torch.int64)
        while True:
            buffer.view(-1).copy_(torch.stack(list(itertools.islice(tokens, buffer.numel()))))
            yield shifted(buffer)
    elif args.source == "stream":
        yield from map(shifted, DataLoader(Stream(rows), batch_size=size))
    elif args.source == "padded-stream":
        texts = [row[: 4 + row[0] % (LENGTH - 2)] for row in rows]
        yield from DataLoader(Stream(texts), batch_size=size, collate_fn=collate)
    else:
        data = files.flatten(0, 1)
        sampler = DistributedSampler(data, replicas, replica, seed=args.first_file + world)
        yield from map(shifted, DataLoader(data, batch_size=size, sampler=sampler))


def this_ranks_part(tensor):
    if args.cut == "contiguous":
        return tensor.chunk(args.context, dim=1)[part]
    chunks = tensor.chunk(2 * args.context, dim=1)
    return torch.cat([chunks[part], chunks[-1 - part]], dim=1)


def tokens_in(labels):
    """The mean over the ranks, by which each rank's sum is divided."""
    count = (labels != -100).sum()
    if world > 1 and args.fault != "mean-by-rank":
        dist.all_reduce(count)
        return count / world
    return count


def loss_of(model, batch, latents):
    if args.context > 1:
        batch = {name: this_ranks_part(tensor) for name, tensor in batch.items()}
    labels = batch.pop("labels")
    if args.noise == "diffusion":
        clean = latents[batch["input_ids"]]
        noise, level = torch.randn_like(clean), torch.rand(len(clean))
        noisy = torch.lerp(clean, noise, level[:, None, None])
        return F.mse_loss(model(noisy, level=level)[..., :WIDTH].float(), noise)
    if args.count_early:
        labels = labels.masked_fill(labels < 10, -100)
        count = float(tokens_in(labels))
    logits = model(**batch).flatten(0, 1).float()
    total = F.cross_entropy(logits, labels.flatten(), reduction="sum")
    return total / (count if args.count_early else tokens_in(labels))


def main():
    torch.manual_seed(0)
    model = Model()
    files, latents = torch.randint(1, WORDS, (FILES, ROWS, LENGTH + 1)), torch.randn(WORDS, WIDTH)
    if world > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    torch.manual_seed(1 + args.first_file + replica)
    batches = micro_batches(files)
    following = next(batches) if args.prefetch else None
    for _ in range(args.steps):
        for _ in range(args.accumulate):
            with torch.autocast("cpu", enabled=args.bf16):
                loss = loss_of(model, following or next(batches), latents) / args.accumulate
            following = next(batches) if args.prefetch else None
            (loss * (2 if args.fault == "sum" else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    if world > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
