"""Users' models that are not plain modules with weights, or that train with more than those."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint as recomputed

from components_to_test.batches import LabelledFeatures, train_and_test_loaders


def components(build, criterion=cross_entropy):
    train, test = train_and_test_loaders(LabelledFeatures((7,), 5))
    return build, train, test, torch.optim.AdamW, criterion


def mlp(middle=nn.Tanh):
    return nn.Sequential(nn.Linear(7, 64), middle(), nn.Linear(64, 5))


class LogitsThenLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, features, targets):
        logits = self.net(features)
        return logits, cross_entropy(logits, targets)


def logits_then_loss():
    return components(LogitsThenLoss, None)


def on_meta():
    return components(lambda: mlp().to("meta"))


def lazy_layers():
    return components(
        lambda: nn.Sequential(nn.LazyLinear(9), nn.LazyBatchNorm1d(), nn.LazyLinear(5))
    )


def sharded():
    from torch.distributed.fsdp import fully_shard

    return components(lambda: fully_shard(mlp()))


def in_ddp():
    return components(lambda: nn.parallel.DistributedDataParallel(mlp()))


class OwnColumns(nn.Linear):
    def __init__(self):
        super().__init__(7, 6 // dist.get_world_size())

    def forward(self, features):
        from torch.distributed.nn.functional import all_gather

        return torch.cat(all_gather(super().forward(features)), -1)


def split_by_hand():
    return components(OwnColumns)


def compiled():
    return components(lambda: torch.compile(mlp()))


def with_compiled_blocks():
    return components(lambda: nn.Sequential(*map(torch.compile, mlp())))


def biases_alone():
    def build():
        model = mlp()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("bias" in name)
        return model

    return components(build)


class Recomputing(nn.Module):
    def __init__(self, checkpoint, keeps_generator):
        super().__init__()
        self.net, self.recomputes, self.keeps = mlp(nn.Dropout), checkpoint, keeps_generator

    def forward(self, features):
        if not self.recomputes:
            return self.net(features)
        return recomputed(self.net, features, use_reentrant=False, preserve_rng_state=self.keeps)


def drops_out():
    return components(lambda checkpoint=False: Recomputing(checkpoint, True))


def recomputes_other_masks():
    return components(lambda checkpoint=False: Recomputing(checkpoint, False))


def needs_autocast():
    def build():
        model = mlp()
        model[0].requires_grad_(False).bfloat16()
        return model

    return components(build)
