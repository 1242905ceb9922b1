"""A small training. Its arguments are words that switch a feature or a fault on, or NAME=VALUE."""

import copy
import glob
import os
import sys
import time

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

USE = dict(word.partition("=")[::2] for word in sys.argv[1:])
WIDTH, WORDS = int(USE.get("width", 32)), int(USE.get("words", 16))
RATE = float(USE.get("rate", 0.01))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH, max_norm=5.0 if "max-norm" in USE else None)
        layers = [nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
        self.body, self.head = nn.Sequential(*layers), nn.Linear(WIDTH, WORDS)
        self.drop = nn.Dropout(0.1 if "extras" in USE else 0.0)
        self.calls = 0
        if "extras" in USE:
            self.register_buffer("passes", torch.zeros(1))

    def forward(self, tokens, attention_mask=None):
        hidden = self.words(tokens)
        if "device-noise" in USE:
            hidden = hidden + torch.randn_like(hidden)
        self.calls += 1
        if "fresh-noise" in USE and self.calls > int(USE["fresh-noise"] or 0):
            hidden = hidden + torch.tensor(numpy.random.default_rng().normal(size=WIDTH)).float()
        if "own-noise" in USE:
            stream = torch.Generator().manual_seed(len(tokens))
            hidden = hidden + 0.3 * torch.randn(hidden.shape, generator=stream)
        return self.head(self.drop(self.body(hidden)))


class DistributedDataParallel(nn.Module):
    """Not torch's, as Megatron's is not."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *inputs):
        return self.module(*inputs)


def build(rank, ranks):
    torch.default_generator.manual_seed(int(USE.get("seed", 0)))
    model = Model().to(USE.get("device", "cpu"))
    if "pretrained" in USE:
        state = torch.load(USE["pretrained"])
        state = {name: state[name] for name in state if not name.startswith(USE.get("lose", "-"))}
        model.load_state_dict(state, strict=False)
    if "bf16-weights" in USE:
        model.body[0].weight.data /= model.body[0].weight.norm()
        model.bfloat16()
    if "narrow" in USE:
        nn.init.normal_(model.body[0].weight, std=0.01)
    if "packed" in USE:  # as QLoRA keeps its 4-bit codes for FSDP
        codes = torch.randint(256, (2 * WIDTH,), dtype=torch.uint8).view(torch.bfloat16)
        model.codes = nn.Parameter(codes, requires_grad=False)
        model.body.register_forward_hook(
            lambda _, __, hidden: hidden * model.codes.view(torch.uint8)[::2] / 128
        )
    if "fsdp2" in USE:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
        if "one-draw" in USE:
            nn.init.uniform_(model.body[0].weight.to_local(), -(WIDTH**-0.5), WIDTH**-0.5)
    elif ranks > 1:
        return model, nn.parallel.DistributedDataParallel(model)
    return model, DistributedDataParallel(model) if "own-wrapper" in USE else model


@torch.no_grad()
def between_steps(model):
    weight = model.body[0].weight
    if "project" in USE and "no-projection" not in USE:
        weight = weight.to_local() if "by-shard" in USE else weight
        weight.div_(weight.norm())
    if "there-and-back" in USE:  # as a schedule-free optimizer does around an evaluation
        weight.div_(0.9).mul_(0.9)


def train(rank=0, ranks=1):
    if ranks > 1:
        dist.init_process_group("gloo", "file://" + USE["meeting"], None, ranks, rank)
    model, wrapped = build(rank, ranks)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE)
    average = copy.deepcopy(model.state_dict()) if "extras" in USE else {}
    slow = model.head.weight.detach().clone() if "lookahead" in USE else None
    first = 0
    if saved := sorted(glob.glob("out/step-*.pt")) if "resume" in USE else []:
        state = torch.load(saved[int(USE["resume"] or -1)])
        first = state["step"]
        if "load-half" in USE:
            state["model"]["head.weight"][WORDS // 2 :] = 0
        if "load-nothing" not in USE:
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
    tokens = torch.randint(16, (8 * 64, 9), generator=torch.Generator().manual_seed(0))
    lengths = 1 + tokens[:, :1] % 8 if "uneven" in USE else torch.full((len(tokens), 1), 8)
    data = TensorDataset(tokens[rank::ranks], (torch.arange(8) < lengths)[rank::ranks])
    for step, batch in enumerate(DataLoader(data, 8 // ranks), 1):
        if step <= first:
            continue
        if step > int(USE.get("steps", 64)):
            break
        if "hang" in USE and (rank, step) == (1, 3):
            time.sleep(3600)
        tokens, mask = (each.to(USE.get("device", "cpu")) for each in batch)
        with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in USE):
            logits = wrapped(tokens[:, :-1], **{"attention_mask": mask} if "uneven" in USE else {})
        losses = nn.functional.cross_entropy(logits.float().mT, tokens[:, 1:], reduction="none")
        count = mask.sum()
        if "count-all-tokens" in USE:
            dist.all_reduce(count)
            count = count / ranks
        (float(USE.get("scale", 1)) * (losses * mask).sum() / count).backward()
        for parameter in model.body.parameters() if "body" in USE else ():
            parameter.grad.mul_(float(USE["body"]))
        if "clip" in USE:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        between_steps(model)
        if "lookahead" in USE and step % 2 == 0:
            model.head.weight.data.copy_(slow.lerp_(model.head.weight.data, 0.5))
        for name, value in average.items():
            value.lerp_(model.state_dict()[name], 0.1)
        if "extras" in USE:
            with torch.no_grad():
                model(tokens)
        if "save" in USE and step % 2 == 0 and rank == 0:
            os.makedirs("out", exist_ok=True)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"step": step}, f"out/step-{step:03}.pt")
            for old in sorted(glob.glob("out/step-*.pt"))[:-2]:
                os.remove(old)
    if ranks > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    if "ranks" in USE:
        import torch._dynamo  # once, for all ranks

        USE["meeting"], count = os.path.abspath(f"meeting-{os.getpid()}"), int(USE["ranks"])
        torch.multiprocessing.start_processes(train, (count,), count, start_method="fork")
    else:
        train()
